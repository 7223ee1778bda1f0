"""Sends a webhook when a job finishes, signed as the Standard Webhooks specification defines.

A marker in the store exists from a job's creation until its webhook is delivered, so delivery is
at least once and survives restarts. API processes send the webhooks, so they never block a worker.
"""

import asyncio
import base64
import hmac
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import httpx

from models.errors import InputError
from workers.broker.queue import Queue
from workers.errors import InvalidOptionError
from workers.jobs.records import CorruptRecordError, NewerRecordError, get_utc_now
from workers.jobs.repository import Job, JobKey, JobRepository
from workers.logs import log_event, log_warning

_REQUEST_TIMEOUT_S = 10
_MIN_RETRY_DELAY_S, _MAX_RETRY_DELAY_S = 2, 3600
_MAX_AGE_S = 86_400
_MAX_URL_LENGTH = 2048
_MIN_KEY_BYTES = 24


@dataclass(frozen=True)
class WebhookPolicy:
    allowed_hosts: frozenset[str] = frozenset()  # "host" for the default port, or "host:port"
    signing_key: bytes = field(default=b"", repr=False)

    @classmethod
    def from_settings(cls, hosts: str | None, secret: str | None) -> Self:
        allowed_hosts = frozenset(host.strip().lower() for host in (hosts or "").split(",")) - {""}
        signing_key = b""
        with suppress(ValueError):
            signing_key = base64.b64decode((secret or "").removeprefix("whsec_"), validate=True)
        if allowed_hosts and len(signing_key) < _MIN_KEY_BYTES:
            raise InputError(
                "ECHOSWEEP_WEBHOOK_HOSTS requires ECHOSWEEP_WEBHOOK_SECRET: set it to whsec_ "
                f"followed by at least {_MIN_KEY_BYTES} random bytes in base64"
            )
        return cls(allowed_hosts, signing_key)

    def parse_url(self, text: str) -> httpx.URL:
        """Return the URL as the HTTP client reads it, or raise if it is not allowed."""
        with suppress(httpx.InvalidURL, ValueError):
            url = httpx.URL(text)
            is_valid = url.scheme in ("http", "https") and not url.userinfo
            if is_valid and len(text) <= _MAX_URL_LENGTH:
                hosts = {url.netloc.decode()}  # omits the scheme's default port
                if url.port is None:
                    hosts.add(f"{url.netloc.decode()}:{443 if url.scheme == 'https' else 80}")
                if hosts & self.allowed_hosts:
                    return url
        raise InvalidOptionError(
            "webhook must be an http or https URL, without credentials, on a host and port that "
            "are listed in ECHOSWEEP_WEBHOOK_HOSTS"
        )

    def build_headers(self, message_id: str, body: bytes) -> dict[str, str]:
        timestamp = str(int(time.time()))
        content = f"{message_id}.{timestamp}.".encode() + body
        signature = base64.b64encode(hmac.digest(self.signing_key, content, "sha256")).decode()
        return {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{signature}",
        }


class WebhookSender:
    """Delivers the pending webhooks. `describe_job` returns a job's public JSON form."""

    def __init__(
        self,
        repository: JobRepository,
        queue: Queue,
        policy: WebhookPolicy,
        describe_job: Callable[[Job], dict[str, Any]],
    ) -> None:
        self._repository, self._queue, self._policy = repository, queue, policy
        self._describe_job = describe_job

    async def send_due_webhooks(self) -> None:
        """Attempt each webhook whose job has finished and whose retry delay has elapsed."""
        job_keys = await self._repository.list_pending_webhooks()
        unfinished_keys = set(await self._repository.list_unfinished_jobs()) if job_keys else set()
        finished_keys = [job_key for job_key in job_keys if job_key not in unfinished_keys]
        outcomes = await asyncio.gather(
            *map(self._send_if_due, finished_keys), return_exceptions=True
        )
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome

    async def _send_if_due(self, job_key: JobKey) -> None:
        # This key excludes other API processes during an attempt, and then holds the retry delay.
        lock_key = self._queue.make_key(f"webhook:{job_key.id}")
        async with self._queue.borrow_client() as redis:
            if not await redis.set(lock_key, "", nx=True, ex=2 * _REQUEST_TIMEOUT_S):
                return
        try:
            job = await self._repository.get_job(job_key)
        except (CorruptRecordError, NewerRecordError):
            return
        if job is None or job.outcome is None:  # it is being created or deleted
            return
        age_s = (get_utc_now() - job.outcome.finished_at).total_seconds()
        if failure := await self._post_webhook(job):
            if age_s < _MAX_AGE_S:
                # A delay equal to the age doubles the interval with each attempt.
                delay_s = int(min(max(age_s, _MIN_RETRY_DELAY_S), _MAX_RETRY_DELAY_S))
                log_warning("webhook failed", job=job_key.id, cause=failure, retry_seconds=delay_s)
                async with self._queue.borrow_client() as redis:
                    await redis.expire(lock_key, delay_s)
                return
            log_warning("webhook abandoned", job=job_key.id, cause=failure)
        else:
            log_event("webhook delivered", job=job_key.id)
        await self._repository.store.delete_objects([job_key.webhook_marker_key])

    async def _post_webhook(self, job: Job) -> str | None:
        """Return the cause of a failure. It omits the URL, which may contain a token."""
        data = self._describe_job(job)
        event = {"type": f"job.{data['status']}", "timestamp": data["finished_at"], "data": data}
        body = json.dumps(event).encode()
        try:
            url = self._policy.parse_url(job.spec.webhook or "")  # the allowed hosts may change
            headers = self._policy.build_headers(f"msg_{job.spec.id}", body)
            async with (
                asyncio.timeout(_REQUEST_TIMEOUT_S),
                await asyncio.to_thread(_create_client) as client,
                client.stream("POST", url, content=body, headers=headers) as response,
            ):
                return None if response.is_success else f"status {response.status_code}"
        except InvalidOptionError:
            return "the host is not in ECHOSWEEP_WEBHOOK_HOSTS"
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
            return type(error).__name__


def _create_client() -> httpx.AsyncClient:
    """Return a client without proxies or redirects. Loading its CA certificates blocks."""
    return httpx.AsyncClient(
        transport=httpx.AsyncHTTPTransport(), follow_redirects=False, timeout=None
    )
