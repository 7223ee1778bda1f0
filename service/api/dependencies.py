"""The state that routes share: queues, the job repository, the model registry and health."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from starlette.requests import Request

from service.api.job_schemas import build_job_response
from service.settings import Settings
from workers.broker.admission import AdmissionController
from workers.broker.queue import Queue
from workers.errors import TooManyStreamsError, UnavailableError
from workers.jobs.maintenance import delete_expired_jobs, requeue_unfinished_jobs, run_periodically
from workers.jobs.repository import Job, JobRepository
from workers.jobs.webhooks import WebhookSender
from workers.model_registry import ModelRegistry
from workers.segmentation.dispatcher import Dispatcher

type ReadinessCheck = Callable[[], Awaitable[object]]  # raises `UnavailableError` if not ready

_MAX_CONCURRENT_CAPTURE_CHECKS = 2  # each check runs in a child process
_MAX_EXPIRY_INTERVAL_S = 600
_WEBHOOK_POLL_INTERVAL_S = 2


@dataclass(frozen=True)
class HealthState:
    checks: Sequence[ReadinessCheck]  # one per kind of work; the API lists segmentation first
    queues: Sequence[Queue]
    shutdown_event: asyncio.Event

    async def check_segmentation_readiness(self) -> None:
        await replace(self, checks=self.checks[:1]).check_readiness()

    async def check_readiness(self) -> None:
        """Raise `UnavailableError` during a shutdown, or if every check fails."""
        if self.shutdown_event.is_set():
            raise UnavailableError("this process is shutting down")
        tasks = [asyncio.ensure_future(check()) for check in self.checks]
        causes = []
        try:
            for next_result in asyncio.as_completed(tasks):
                try:
                    await next_result
                    return
                except UnavailableError as error:
                    causes.append(str(error))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        raise UnavailableError("; ".join(causes))


class Backend:
    def __init__(
        self,
        settings: Settings,
        segment_queue: Queue,
        job_queue: Queue,
        render_queue: Queue,
        repository: JobRepository,
        registry: ModelRegistry,
    ) -> None:
        self.settings, self.repository, self.registry = settings, repository, registry
        self.job_queue, self.render_queue = job_queue, render_queue
        self.webhook_policy = settings.webhook_policy
        lease_s = settings.lease_seconds
        self.dispatcher = Dispatcher(segment_queue, lease_s, is_multi_tenant=bool(settings.keys))
        self.segment_admission = AdmissionController(
            segment_queue, settings.segment_admission_limits, lease_s
        )
        self.job_admission = AdmissionController(job_queue, settings.job_admission_limits, lease_s)
        self.capture_check_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_CAPTURE_CHECKS)
        self.open_stream_counts: Counter[str] = Counter()  # by tenant

    def create_background_coroutines(self) -> list[Coroutine[Any, Any, None]]:
        """Return the loops that must run for as long as the API serves requests."""
        ttls_s = self.settings.job_ttl_seconds, self.settings.upload_ttl_seconds
        coroutines = [
            self.dispatcher.receive_replies(),
            self.dispatcher.renew_payloads(),
            self.segment_admission.renew_leases(),
            self.job_admission.renew_leases(),
            run_periodically(
                self.settings.lease_seconds,
                partial(requeue_unfinished_jobs, self.repository, self.job_queue),
            ),
            run_periodically(
                min(_MAX_EXPIRY_INTERVAL_S, min(ttls_s) / 4),
                partial(delete_expired_jobs, self.repository, *ttls_s),
            ),
        ]
        if (policy := self.webhook_policy).allowed_hosts:
            sender = WebhookSender(self.repository, self.job_queue, policy, self._describe_job)
            coroutines.append(run_periodically(_WEBHOOK_POLL_INTERVAL_S, sender.send_due_webhooks))
        return coroutines

    def _describe_job(self, job: Job) -> dict[str, Any]:
        return build_job_response(job, self.settings).model_dump(mode="json")


def get_backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


def get_health_state(request: Request) -> HealthState:
    health_state: HealthState = request.app.state.health
    return health_state


def get_tenant_id(request: Request) -> str:
    return str(request.scope["tenant"].id)


async def limit_open_streams(request: Request) -> AsyncIterator[None]:
    """Count a response against its tenant's stream limit until it has been sent.

    The count is per process, so that downloads do not depend on Redis.
    """
    backend, tenant = get_backend(request), get_tenant_id(request)
    max_streams, counts = backend.settings.tenant_streams, backend.open_stream_counts
    if backend.settings.api_keys and counts[tenant] >= max_streams:
        raise TooManyStreamsError(
            f"the tenant already has {max_streams} open event streams and downloads "
            "(ECHOSWEEP_TENANT_STREAMS): close one, and retry"
        )
    counts[tenant] += 1
    try:
        yield
    finally:
        counts[tenant] -= 1
