"""The API side of segmentation: enqueues a point cloud and waits for the reply."""

import asyncio
import secrets
from contextlib import suppress

from models.errors import EchosweepError
from models.segmentation.options import SegmentOptions
from models.segmentation.results import SegmentationResult
from workers.broker.admission import Slot
from workers.broker.fair_scheduling import TicketScheduler
from workers.broker.queue import Queue
from workers.errors import DeadlineError, UnavailableError
from workers.model_registry import ServedModel
from workers.segmentation.messages import SegmentationOutcome, decode_reply
from workers.tracing import get_trace_headers


def get_payload_key(queue: Queue, request_key: str) -> str:
    return queue.make_key(f"payload:{request_key}")


def create_scheduler(queue: Queue) -> TicketScheduler:
    return TicketScheduler(queue, payload_prefix=get_payload_key(queue, ""))


class Dispatcher:
    """Receives all replies through one Redis list, since each blocking read holds a connection."""

    def __init__(self, queue: Queue, lease_s: int, is_multi_tenant: bool = False) -> None:
        self.queue, self.lease_s = queue, lease_s
        # An embedded worker consumes all requests at once, and its batcher orders them.
        needs_scheduler = is_multi_tenant and not queue.is_in_process
        self._scheduler = create_scheduler(queue) if needs_scheduler else None
        self.local_payloads: dict[str, bytes] = {}  # read without a copy by an embedded worker
        self._reply_list_key = queue.make_key(f"replies:{secrets.token_hex(8)}")
        self._pending_replies: dict[str, asyncio.Future[SegmentationOutcome]] = {}

    async def segment_cloud(
        self,
        slot: Slot,
        data: bytes,
        filename: str | None,
        options: SegmentOptions,
        model: ServedModel,
        timeout_s: float,
    ) -> SegmentationResult:
        """Return a worker's result. Cancellation or a timeout also cancels the worker's task."""
        request_key, queue = slot.id, self.queue
        message = {
            "key": request_key,
            "tenant": slot.tenant,
            "reply_to": self._reply_list_key,
            "seconds": timeout_s,
            "filename": filename,
            "options": options.to_query(),
            "model": model.name,
            "digest": model.digest,
            "pinned": model.is_pinned,
            "trace_headers": get_trace_headers(),
        }
        reply = self._pending_replies[request_key] = asyncio.get_running_loop().create_future()
        try:
            if queue.is_in_process:
                self.local_payloads[request_key] = data
            else:
                async with queue.borrow_client(len(data)) as redis:
                    await redis.set(get_payload_key(queue, request_key), data, ex=self.lease_s)
            if self._scheduler:
                await self._scheduler.submit_request(message)
            else:
                await queue.put_message(request_key, message)
            await asyncio.wait(
                [reply, slot.lease_lost], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            del self._pending_replies[request_key]
            self.local_payloads.pop(request_key, None)
            if not reply.done():
                await self._cancel_request(request_key)
        if reply.done():
            outcome: SegmentationOutcome = reply.result()
            if isinstance(outcome, EchosweepError):
                raise outcome
            return outcome
        if slot.lease_lost.done():
            raise UnavailableError("the queue lost this request: retry the request")
        raise DeadlineError(
            f"no worker replied within {timeout_s:g} s (ECHOSWEEP_DEADLINE_SECONDS): retry, with "
            "fewer votes or points if the point cloud is large"
        )

    async def receive_replies(self) -> None:
        """Deliver replies from Redis to the waiting requests, until cancelled."""
        while True:
            try:
                async with self.queue.borrow_client(timeout_s=60) as redis:
                    entry = await redis.blpop([self._reply_list_key], timeout=5)
            except UnavailableError:
                await asyncio.sleep(0.5)
                continue
            if entry:
                self.deliver_reply(*decode_reply(entry[1]))
            del entry  # frees the body before the next blocking read

    async def renew_payloads(self) -> None:
        """Extend the expiry of pending payloads, so that they expire only if this process dies."""
        while True:
            await asyncio.sleep(1)
            if self.queue.is_in_process or not self._pending_replies:
                continue
            with suppress(UnavailableError):
                async with self.queue.borrow_client() as redis, redis.pipeline() as pipeline:
                    for request_key in self._pending_replies:
                        pipeline.expire(get_payload_key(self.queue, request_key), self.lease_s)
                    await pipeline.execute()

    def deliver_reply(self, request_key: str, outcome: SegmentationOutcome) -> None:
        if (reply := self._pending_replies.get(request_key)) and not reply.done():
            reply.set_result(outcome)

    async def _cancel_request(self, request_key: str) -> None:
        with suppress(UnavailableError):
            if self._scheduler:
                await self._scheduler.cancel_request(request_key)
            else:
                await self.queue.cancel_message(request_key)
            async with self.queue.borrow_client(timeout_s=2) as redis:
                await redis.delete(get_payload_key(self.queue, request_key))
