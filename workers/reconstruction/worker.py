"""The reconstruction worker, which runs one job at a time, each in a new compute process."""

import asyncio
import os
import secrets
import socket
import time
from contextlib import suppress
from dataclasses import fields

from opentelemetry.trace import SpanKind

from models.errors import EchosweepError, EngineError
from models.spl.job import Progress, ReconstructionResult
from models.spl.settings import ReconstructionSettings
from workers import metrics
from workers.broker.queue import Message, Queue, RequeueMessage
from workers.errors import StorageFullError, UnavailableError, WriteRejectedError
from workers.ipc.parent import ChildCrashError, ChildProcess, spawn_child
from workers.jobs.eta import EtaEstimator
from workers.jobs.records import (
    OUT_OF_MEMORY_HINT,
    CorruptRecordError,
    JobAttempt,
    JobOutcome,
    get_utc_now,
)
from workers.jobs.repository import Job, JobKey, JobRepository
from workers.jobs.scheduling import JobScheduler
from workers.logs import log_event, log_warning, request_id
from workers.reconstruction.compute import (
    CHECKPOINT_SAVED,
    PAUSE_REQUESTED,
    PAUSED,
    ReconstructionTask,
)
from workers.reconstruction.precompile import precompile_kernels
from workers.settings import WorkerSettings
from workers.storage.object_store import STORAGE_FULL_MESSAGE, is_storage_full
from workers.storage.temporary_directory import create_temporary_directory
from workers.tracing import open_span, record_stage_spans

_MAX_CRASHES = 3
_LOCAL_HEARTBEAT_INTERVAL_S = 0.5
_S3_HEARTBEATS_PER_LEASE = 4  # each heartbeat is two billed requests
_SUPPORTED_OPTIONS = frozenset(field.name for field in fields(ReconstructionSettings))


class AttemptSupersededError(Exception):
    """The job was cancelled or deleted, or another worker has started a later attempt."""


class ReconstructionWorker:
    def __init__(self, settings: WorkerSettings, queue: Queue, repository: JobRepository) -> None:
        self.settings, self.queue, self.repository = settings, queue, repository
        self._scheduler = JobScheduler(
            repository, queue, settings.lease_seconds, _SUPPORTED_OPTIONS
        )
        self._stop_event: asyncio.Event
        self._fatal_error: EngineError | None = None

    async def check_readiness(self) -> None:
        await asyncio.gather(self.queue.get_depth(), self.repository.store.check_health())

    async def process_queue(self, stop_event: asyncio.Event) -> None:
        """Run jobs until `stop_event` is set, then checkpoint and requeue the current one."""
        self._stop_event = stop_event
        coroutines = [precompile_kernels(self.settings.runtime)] if self.settings.precompile else []
        background_tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        try:
            await self.queue.consume_messages(
                self._handle_message,
                concurrency=1,
                lease_s=self.settings.lease_seconds,
                stop_event=stop_event,
            )
        finally:
            for task in background_tasks:
                task.cancel()
            await asyncio.gather(*background_tasks, return_exceptions=True)
        if self._fatal_error:
            raise self._fatal_error

    async def _handle_message(self, message: Message) -> None:
        job_key = JobKey(message["tenant"], message["id"])
        try:
            job = await self.repository.get_job(job_key)
            if job is None:
                cause = "it was deleted, or the API uses a different ECHOSWEEP_STORE"
                log_warning("job not found", job=job_key.id, cause=cause)
                return
            request_id.set(job.spec.request_id)
            if job.outcome:
                await self.repository.clean_up_job(job_key)
            elif unsupported := sorted(job.spec.options.keys() - _SUPPORTED_OPTIONS):
                log_warning("job deferred to a newer worker", job=job_key.id, options=unsupported)
                raise RequeueMessage(delay_s=2)
            elif attempt := await self._claim_job(job):
                with open_span("reconstruct", SpanKind.CONSUMER, job.spec.trace_headers):
                    await self._run_attempt(job, attempt)
        except asyncio.CancelledError:  # the job may have been deleted while it was being claimed
            with suppress(EchosweepError):
                await self.repository.clean_up_job(job_key)
            raise
        except CorruptRecordError:
            log_warning("corrupt job dropped", job=job_key.id)
            await self.repository.store.delete_objects([job_key.marker_key])
        except UnavailableError as error:
            log_warning("job deferred", job=job_key.id, error=error)
            raise RequeueMessage(delay_s=2) from None

    async def _claim_job(self, job: Job) -> JobAttempt | None:
        """Create the job's next attempt. If it may not be retried, fail it and return None."""
        previous = job.attempt
        if previous.is_active(self.settings.lease_seconds):
            # Either Redis lost the record of a running job, or its worker died within the lease.
            raise RequeueMessage(delay_s=1)
        crash_count = previous.crashes + (previous.state != "released")
        if crash_count >= _MAX_CRASHES:
            message = f"the job crashed {crash_count} times without progress: {previous.cause}"
            await self._fail_job(job.key, previous, message)
            return None
        if await self._scheduler.should_defer(job.key):
            raise RequeueMessage(delay_s=0.1)
        await self._scheduler.record_scheduling(job.key.tenant)
        attempt = JobAttempt(
            number=previous.number + 1,
            worker=f"{socket.gethostname()}/{os.getpid()}/{secrets.token_hex(4)}",
            state="running",
            crashes=crash_count,
            started_at=previous.started_at or get_utc_now(),
            stage="starting",
            **previous.model_dump(include={"progress", "step", "steps", "warnings"}),
        )
        try:
            if not await self.repository.create_attempt(job.key, attempt):
                raise RequeueMessage(delay_s=1)
        except StorageFullError as error:
            await self._fail_job(job.key, previous, str(error))
            return None
        return attempt

    async def _run_attempt(self, job: Job, attempt: JobAttempt) -> None:
        """Run `attempt`, then either finish the job or raise `RequeueMessage`."""
        log_event("job started", job=job.key.id, run=attempt.number)
        try:
            with metrics.TASK_SECONDS.labels("reconstruct").time():
                result = await self._run_compute_process(job, attempt)
        except (AttemptSupersededError, asyncio.CancelledError):
            log_event("job stopped", job=job.key.id)
            metrics.TASKS.labels("reconstruct", "dropped").inc()
            return await self.repository.clean_up_job(job.key)
        except ChildCrashError as error:
            log_warning("job crashed", job=job.key.id, cause=error)
            metrics.COMPUTE_CRASHES.labels("reconstruct").inc()
            attempt.state, attempt.cause = "crashed", f"{error}; {OUT_OF_MEMORY_HINT}"
        except WriteRejectedError as error:  # counted as a crash, to bound the number of retries
            attempt.state, attempt.cause = "crashed", str(error)
        except UnavailableError:
            attempt.state = "released"  # a store outage does not count as a crash
        except (EchosweepError, OSError) as error:
            if self.settings.embedded or not isinstance(error, EngineError):
                message = STORAGE_FULL_MESSAGE if is_storage_full(error) else str(error)
                return await self._fail_job(job.key, attempt, message)
            # A worker with a faulty device exits, instead of failing jobs that others could run.
            attempt.state, self._fatal_error = "released", error
            self._stop_event.set()
        else:
            if result:
                attempt.progress, attempt.step = 1, attempt.steps
                attempt.warnings = list(result.warnings)
                attempt.resumed_from_step = result.resumed_from_step
                outcome = JobOutcome(status="succeeded", files=list(result.files), run=attempt)
                return await self._finish_job(job.key, outcome)
            attempt.state = "released"
        await self._save_attempt_with_retry(job.key, attempt)
        log_event("job requeued", job=job.key.id, step=attempt.step)
        metrics.TASKS.labels("reconstruct", "handed_back").inc()
        raise RequeueMessage

    async def _run_compute_process(
        self, job: Job, attempt: JobAttempt
    ) -> ReconstructionResult | None:
        """Return the result, or None if the job was paused for a shutdown or preempted."""
        settings = self.settings
        with create_temporary_directory() as temporary_directory:
            task = ReconstructionTask(
                store_location=self.repository.store.location,
                capture_key=job.key.capture_key,
                checkpoints_prefix=job.key.checkpoints_prefix,
                results_prefix=job.key.get_results_prefix(attempt.number),
                temporary_directory=temporary_directory,
                options=job.spec.options,
                runtime=settings.runtime,
                limits=settings.capture_limits,
                # In embedded mode, segmentation requests have CPU priority over jobs.
                niceness=5 if settings.embedded else 0,
            )
            async with spawn_child("workers.reconstruction.compute:run_job") as child:
                child.send_message(task)
                checkpoint_event, timeout_s = asyncio.Event(), settings.job_stall_seconds
                monitors = [
                    asyncio.create_task(
                        _monitor_child(child, attempt, checkpoint_event, timeout_s)
                    ),
                    asyncio.create_task(self._yield_when_due(child, job.key, checkpoint_event)),
                    asyncio.create_task(self._send_heartbeats(job.key, attempt)),
                    asyncio.create_task(self._pause_on_shutdown(child)),
                ]
                try:
                    await asyncio.wait(monitors, return_when=asyncio.FIRST_COMPLETED)
                    return next(monitor for monitor in monitors if monitor.done()).result()
                finally:
                    for monitor in monitors:
                        monitor.cancel()
                    await asyncio.gather(*monitors, return_exceptions=True)

    async def _send_heartbeats(self, job_key: JobKey, attempt: JobAttempt) -> None:
        """Publish progress to the store, and detect a cancellation even if Redis is down."""
        interval_s = _LOCAL_HEARTBEAT_INTERVAL_S
        if not self.repository.store.directory:
            interval_s = self.settings.lease_seconds / _S3_HEARTBEATS_PER_LEASE
        while True:
            await asyncio.sleep(interval_s)
            with suppress(UnavailableError):
                if not await self.repository.is_current_attempt(job_key, attempt):
                    raise AttemptSupersededError
                attempt.heartbeat = get_utc_now()
                await self.repository.update_attempt(job_key, attempt)

    async def _pause_on_shutdown(self, child: ChildProcess) -> None:
        """At shutdown, request a checkpoint and wait at most `drain_seconds` for it."""
        await self._stop_event.wait()
        child.send_message(PAUSE_REQUESTED)
        await asyncio.sleep(self.settings.drain_seconds)

    async def _yield_when_due(
        self, child: ChildProcess, job_key: JobKey, checkpoint_event: asyncio.Event
    ) -> None:
        """After each checkpoint, request a pause if another tenant should get this worker."""
        time_slice_end = time.monotonic() + self.settings.job_time_slice_seconds
        while True:
            await checkpoint_event.wait()
            checkpoint_event.clear()
            with suppress(UnavailableError):
                is_time_slice_over = time.monotonic() > time_slice_end
                if await self._scheduler.should_yield(job_key.tenant, is_time_slice_over):
                    await self._scheduler.record_scheduling(job_key.tenant)
                    log_event("job preempted", job=job_key.id)
                    child.send_message(PAUSE_REQUESTED)
                    await asyncio.Future()  # the attempt ends when the child reports the pause

    async def _save_attempt_with_retry(self, job_key: JobKey, attempt: JobAttempt) -> None:
        """Retry until shutdown, because an attempt that remains `running` counts as a crash."""
        while True:
            try:
                return await self.repository.update_attempt(job_key, attempt)
            except UnavailableError:
                if self._stop_event.is_set():
                    raise
                await asyncio.sleep(1)

    async def _fail_job(self, job_key: JobKey, attempt: JobAttempt, message: str) -> None:
        await self._finish_job(job_key, JobOutcome(status="failed", error=message, run=attempt))

    async def _finish_job(self, job_key: JobKey, outcome: JobOutcome) -> None:
        if await self.repository.finish_job(job_key, outcome):
            log_event("job ended", job=job_key.id, status=outcome.status, error=outcome.error)
            metrics.TASKS.labels("reconstruct", outcome.status).inc()


async def _monitor_child(
    child: ChildProcess, attempt: JobAttempt, checkpoint_event: asyncio.Event, timeout_s: float
) -> ReconstructionResult | None:
    """Copy the child's progress to `attempt`. Return its result, or None if it paused."""
    estimator, stage_start_time = EtaEstimator(), time.monotonic()
    while True:
        try:
            message, _ = await asyncio.wait_for(child.receive_message(), timeout_s)
        except TimeoutError:
            raise ChildCrashError(
                f"no message from the compute process within {timeout_s:g} s "
                "(ECHOSWEEP_JOB_STALL_SECONDS)"
            ) from None
        if message != CHECKPOINT_SAVED and getattr(message, "stage", None) != attempt.stage:
            record_stage_spans({attempt.stage: time.monotonic() - stage_start_time})
            stage_start_time = time.monotonic()
        if isinstance(message, ReconstructionResult):
            return message
        if message == PAUSED:
            return None
        if message == CHECKPOINT_SAVED:
            attempt.crashes = 0
            checkpoint_event.set()
            continue
        assert isinstance(message, Progress)
        attempt.seconds_left = estimator.estimate_remaining_seconds(message, time.monotonic())
        attempt.stage, attempt.step, attempt.steps = message.stage, message.step, message.steps
        attempt.progress = max(attempt.progress, message.fraction)
        attempt.resumed_from_step = message.resumed_from_step
        attempt.warnings = list(message.warnings)
