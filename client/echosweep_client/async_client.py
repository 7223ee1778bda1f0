"""`AsyncClient`, which runs the methods of `Client` in threads for asyncio programs."""

import contextvars
import functools
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from echosweep_client.cancellation import cancel_event
from echosweep_client.client import Client
from echosweep_client.results import Job

P = ParamSpec("P")
T = TypeVar("T")

_MAX_CONCURRENT_CALLS = 100  # the size of the connection pool of httpx


def _make_async(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    async def call_method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run_in_thread(lambda: method(self._client, *args, **kwargs))

    functools.update_wrapper(call_method, method)
    return call_method


class AsyncClient:
    """The asyncio counterpart of `Client`, with the same parameters, results and errors.

    Reading files, encoding arrays and network I/O all run outside the event loop. Cancelling a task
    stops its call before the next retry, poll, file or chunk.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float = 600,
        retry_seconds: float = 300,
    ) -> None:
        self._client = Client(url, api_key, timeout=timeout, retry_seconds=retry_seconds)
        self._executor = ThreadPoolExecutor(_MAX_CONCURRENT_CALLS, "echosweep_client")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    models = _make_async(Client.models)
    segment = _make_async(Client.segment)
    segment_to = _make_async(Client.segment_to)
    segment_folder = _make_async(Client.segment_folder)
    submit = _make_async(Client.submit)
    job = _make_async(Client.job)
    wait = _make_async(Client.wait)
    cancel = _make_async(Client.cancel)
    delete = _make_async(Client.delete)
    download = _make_async(Client.download)
    depth = _make_async(Client.depth)

    async def jobs(self) -> AsyncIterator[Job]:
        """Yield all jobs of this API key's tenant, newest first."""
        iterator = self._client.jobs()
        while job := await self._run_in_thread(lambda: next(iterator, None)):
            yield job

    async def _run_in_thread(self, function: Callable[[], T]) -> T:
        import asyncio  # Synchronous programs do not pay for this import.

        context, event = contextvars.copy_context(), threading.Event()
        context.run(cancel_event.set, event)
        try:
            return await asyncio.wrap_future(self._executor.submit(context.run, function))
        finally:
            event.set()
