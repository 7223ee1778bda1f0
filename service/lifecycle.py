"""Startup, readiness and graceful shutdown of `echosweep serve` and `echosweep worker`."""

import asyncio
import gc
import os
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

import uvloop

from models.errors import EchosweepError, InputError
from service.api.app import build_api_app, build_probe_app
from service.api.dependencies import Backend, HealthState, ReadinessCheck
from service.api.middleware.auth import is_loopback
from service.api.server import HttpServer, get_listener_url, open_listener
from service.settings import Settings
from workers.broker.queue import Queue, QueueName, translate_url_errors
from workers.errors import UnavailableError
from workers.jobs.repository import JobRepository
from workers.logs import log_event, log_warning
from workers.model_registry import ModelRegistry
from workers.reconstruction.rendering import RenderWorker
from workers.reconstruction.worker import ReconstructionWorker
from workers.segmentation.worker import SegmentationWorker
from workers.storage.object_store import ObjectStore
from workers.tracing import export_traces

_CLEANUP_TIMEOUT_S = 5  # after the drain, for requeueing work and closing connections


def run_api(settings: Settings) -> None:
    """Run the API and, unless `redis_url` is set, both workers."""
    if not settings.keys and not is_loopback(settings.host):
        raise InputError(
            f"host={settings.host!r} is reachable from other machines: set ECHOSWEEP_API_KEYS to "
            "tenant:secret pairs, or listen on 127.0.0.1"
        )
    with open_listener(settings.host, settings.port) as listener, export_traces("echosweep-api"):
        _run_event_loop(settings, partial(_serve_api, settings, listener))


def run_worker(settings: Settings, queue_name: QueueName) -> None:
    """Run one worker of a cluster."""
    if settings.embedded:
        raise InputError(
            "a standalone worker requires Redis: set ECHOSWEEP_REDIS_URL, or run "
            "`echosweep serve`, which has embedded workers"
        )
    with export_traces(f"echosweep-{queue_name}"):
        _run_event_loop(settings, partial(_serve_queue, settings, queue_name))


async def _serve_api(
    settings: Settings, listener: socket.socket, shutdown_event: asyncio.Event
) -> None:
    registry = ModelRegistry(settings.models, settings.default_model)
    repository = JobRepository(ObjectStore(settings.store))
    with suppress(UnavailableError):  # S3 may start later than this process
        await registry.get_model(None)
    async with (
        Queue(settings.queue_url, "segment") as segment_queue,
        Queue(settings.queue_url, "reconstruct") as job_queue,
        Queue(settings.queue_url, "render") as render_queue,
        asyncio.TaskGroup() as tasks,
    ):
        backend = Backend(settings, segment_queue, job_queue, render_queue, repository, registry)
        server_stopped = asyncio.Event()  # in-flight requests need their worker until then
        checks: list[ReadinessCheck] = [segment_queue.get_depth, repository.store.check_health]
        if settings.embedded:
            worker = SegmentationWorker(settings, segment_queue, registry, backend.dispatcher)
            checks = [worker.check_readiness]
            tasks.create_task(worker.process_queue(server_stopped))
            job_worker = ReconstructionWorker(settings, job_queue, repository)
            tasks.create_task(job_worker.process_queue(shutdown_event))
            render_worker = RenderWorker(settings, render_queue, repository.store)
            tasks.create_task(render_worker.process_queue(server_stopped))
        health = HealthState(checks, [segment_queue, job_queue], shutdown_event)
        server = HttpServer(build_api_app(backend, health), settings, settings.lame_duck_seconds)
        async with _serve_probes(settings, health):
            url = get_listener_url(listener)
            log_event("listening", url=url)
            coroutines = [*backend.create_background_coroutines(), _log_when_ready(health, url)]
            background_tasks = [tasks.create_task(coroutine) for coroutine in coroutines]
            server_task = tasks.create_task(server.serve([listener]))
            await shutdown_event.wait()
            server.should_exit = True
            await server_task
            server_stopped.set()
            for task in background_tasks:
                task.cancel()


async def _serve_queue(
    settings: Settings, queue_name: QueueName, shutdown_event: asyncio.Event
) -> None:
    async with Queue(settings.queue_url, queue_name) as queue, AsyncExitStack() as stack:
        worker: SegmentationWorker | ReconstructionWorker
        if queue_name == "segment":
            registry = ModelRegistry(settings.models, settings.default_model)
            worker = SegmentationWorker(settings, queue, registry)
        else:
            repository = JobRepository(ObjectStore(settings.store))
            worker = ReconstructionWorker(settings, queue, repository)
            render_queue = await stack.enter_async_context(Queue(settings.queue_url, "render"))
            render_worker = RenderWorker(settings, render_queue, repository.store)
            tasks = await stack.enter_async_context(asyncio.TaskGroup())
            tasks.create_task(render_worker.process_queue(shutdown_event))
        health = HealthState([worker.check_readiness], [queue], shutdown_event)
        async with _serve_probes(settings, health):
            readiness_task = asyncio.create_task(_log_when_ready(health, None))
            await worker.process_queue(shutdown_event)
            readiness_task.cancel()


@asynccontextmanager
async def _serve_probes(settings: Settings, health: HealthState) -> AsyncIterator[None]:
    """Serve health and metrics without authentication on `metrics_port`, if it is set."""
    if settings.metrics_port is None:
        yield
        return
    with open_listener(settings.host, settings.metrics_port) as listener:
        server = HttpServer(build_probe_app(health), settings)
        server_task = asyncio.create_task(server.serve([listener]))
        log_event("probes listening", url=get_listener_url(listener))
        try:
            yield
        finally:
            server.should_exit = True
            await server_task


async def _log_when_ready(health: HealthState, url: str | None) -> None:
    poll_interval_s = 0.05
    while True:
        with suppress(UnavailableError):
            await health.check_readiness()
            break
        await asyncio.sleep(poll_interval_s := min(1.02 * poll_interval_s, 5))
    gc.freeze()  # excludes the permanent objects created at startup from later collections
    log_event("ready", url=url)


def _run_event_loop(settings: Settings, serve: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Run `serve`, passing it an event that SIGINT or SIGTERM sets."""

    async def run_until_shutdown() -> None:
        loop, shutdown_event = asyncio.get_running_loop(), asyncio.Event()

        def handle_signal() -> None:
            if shutdown_event.is_set():
                _force_exit("received a second signal")
            log_event("draining")
            shutdown_event.set()
            timeout_s = settings.lame_duck_seconds + settings.drain_seconds + _CLEANUP_TIMEOUT_S
            loop.call_later(timeout_s, _force_exit, f"shutdown exceeded {timeout_s:g} s")

        for signal_number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(signal_number, handle_signal)
        await serve(shutdown_event)
        log_event("stopped")

    _require_redis_password(settings)
    settings.configure_logging()
    # Freeing one large block raises glibc's dynamic mmap threshold to that size. Otherwise each
    # copy of a scan gets a new mapping, whose page faults take longer than the copy.
    bytes(16 * 2**20)
    try:
        uvloop.run(run_until_shutdown())
    except* EchosweepError as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None


def _require_redis_password(settings: Settings) -> None:
    """Reject a remote Redis without a password, because pydocket unpickles its contents."""
    with translate_url_errors():
        url = urlsplit(settings.queue_url)
    if not (settings.embedded or url.password or is_loopback(url.hostname or "localhost")):
        raise InputError(
            "a non-loopback Redis requires a password, because write access to it allows code "
            "execution in the workers: set ECHOSWEEP_REDIS_URL to redis://:PASSWORD@HOST:PORT/0"
        )


def _force_exit(cause: str) -> None:
    """Exit immediately. Compute processes exit too, and jobs are redelivered after the lease."""
    log_warning("forced exit", cause=cause)
    os._exit(1)
