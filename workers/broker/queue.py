"""The message queue. This is the only module that imports pydocket.

A message is a small versioned JSON object. Payloads are stored under separate Redis keys.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import timedelta
from typing import Any, Literal, Self

from docket import CurrentExecution, Docket, Execution, Worker
from docket.dependencies import AdmissionBlocked
from redis.exceptions import OutOfMemoryError, RedisError

from models.errors import InputError
from workers.errors import UnavailableError
from workers.logs import log_warning, request_id

MESSAGE_VERSION = 1
IN_PROCESS_URL = "memory://"
QueueName = Literal["segment", "reconstruct", "render"]
type Message = dict[str, Any]
type MessageHandler = Callable[[Message], Awaitable[None]]

# Maps each queue to its Redis key prefix and task name. Queued messages contain both, and
# autoscalers watch the prefix, so neither may change.
_WIRE_NAMES: dict[QueueName, tuple[str, str]] = {
    "segment": ("echosweep-segment", "run"),
    "reconstruct": ("echosweep-reconstruct", "run"),
    "render": ("echosweep-render", "run"),
}
# pydocket's pool holds 100 connections, and raises instead of blocking when it is exhausted.
_MAX_CONNECTIONS = 64
_MIN_TRANSFER_BYTES_PER_S = 5e6
_CURRENT_EXECUTION = CurrentExecution()


class RequeueMessage(Exception):
    """Raised by a handler to return its message to the queue after `delay_s`."""

    def __init__(self, delay_s: float = 0) -> None:
        self.delay_s = delay_s


class Queue:
    def __init__(self, url: str, name: QueueName) -> None:
        self.name, self.is_in_process = name, url.startswith(IN_PROCESS_URL)
        key_prefix, self._task_name = _WIRE_NAMES[name]
        with translate_url_errors():
            self._docket = Docket(key_prefix, url, execution_ttl=timedelta(0))
        self._docket.tasks.clear()  # removes pydocket's built-in demonstration tasks
        self._docket.register(self._run_task, names=[self._task_name])
        self._connection_semaphore = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._handler: MessageHandler

    async def __aenter__(self) -> Self:
        with translate_url_errors():
            await self._docket.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._docket.__aexit__(None, None, None)

    @property
    def message_key_prefix(self) -> str:
        """This prefix and a message's key form a Redis key that exists until it is handled."""
        return self.make_key("runs:")

    def make_key(self, suffix: str) -> str:
        """Return a Redis key in this queue's namespace."""
        return self._docket.key(suffix)

    @asynccontextmanager
    async def borrow_client(
        self, transfer_bytes: int = 0, timeout_s: float = 10
    ) -> AsyncIterator[Any]:
        """Yield a Redis client, and raise `UnavailableError` on a Redis error or a timeout.

        `timeout_s` is extended by the time allowed for moving `transfer_bytes`.
        """
        try:
            async with (
                asyncio.timeout(timeout_s + transfer_bytes / _MIN_TRANSFER_BYTES_PER_S),
                self._connection_semaphore,
                self._docket.redis() as client,
            ):
                yield client
        except OutOfMemoryError as error:
            log_warning("Redis is out of memory")
            raise UnavailableError("the queue is out of memory: retry shortly") from error
        except (RedisError, OSError) as error:
            log_warning("Redis failed", error=error)
            raise UnavailableError("the queue is unreachable: retry shortly") from error

    async def put_message(self, key: str, message: Message) -> None:
        """Enqueue `message`, unless a message with the same `key` is waiting or running."""
        text = json.dumps({"version": MESSAGE_VERSION, "request_id": request_id.get(), **message})
        async with self.borrow_client():
            await self._docket.add(self._task_name, key=key)(text)

    async def cancel_message(self, key: str) -> None:
        """Remove a waiting message, or cancel the handler of a running one."""
        async with self.borrow_client(timeout_s=2):
            await self._docket.cancel(key)

    async def get_depth(self) -> int:
        """Return the number of waiting and running messages."""
        async with self.borrow_client(timeout_s=3) as redis:
            return int(await redis.xlen(self._docket.stream_key))

    async def consume_messages(
        self,
        handler: MessageHandler,
        *,
        concurrency: int,
        lease_s: float,
        stop_event: asyncio.Event,
        pause_event: asyncio.Event | None = None,
    ) -> None:
        """Handle messages until either event is set, then wait for the running handlers."""
        self._handler = handler
        async with Worker(
            self._docket,
            concurrency=concurrency,
            redelivery_timeout=timedelta(seconds=lease_s),
            reconnection_delay=timedelta(seconds=1),
            schedule_automatic_tasks=False,
        ) as worker:
            worker_task = asyncio.create_task(worker.run_forever())
            stop_task = asyncio.create_task(wait_for_any(stop_event, pause_event or stop_event))
            try:
                await asyncio.wait([worker_task, stop_task], return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                stop_event.set()  # notifies long-running handlers
                raise
            finally:
                stop_task.cancel()
                # The first cancellation drains the worker. A second one interrupts its handlers.
                worker_task.cancel()
                with suppress(asyncio.CancelledError):
                    await worker_task

    async def _run_task(self, text: str, execution: Execution = _CURRENT_EXECUTION) -> None:
        message = json.loads(text)
        request_id.set(message.get("request_id"))
        try:
            if message["version"] > MESSAGE_VERSION:
                log_warning("message deferred to a newer worker", version=message["version"])
                raise RequeueMessage(delay_s=1)
            await self._handler(message)
        except RequeueMessage as requeue:
            # pydocket replaces a zero delay with its default delay.
            delay = timedelta(seconds=requeue.delay_s) or timedelta.resolution
            raise AdmissionBlocked(execution, retry_delay=delay) from None


async def wait_for_any(*events: asyncio.Event) -> None:
    """Return as soon as one of `events` is set."""
    tasks = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()


@contextmanager
def translate_url_errors() -> Iterator[None]:
    """Replace a URL parser's `ValueError`, whose message may contain part of the password."""
    try:
        yield
    except ValueError:
        raise InputError(
            "ECHOSWEEP_REDIS_URL is invalid: use redis://:PASSWORD@HOST:PORT/0, "
            "with the password percent-encoded"
        ) from None
