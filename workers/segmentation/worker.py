"""The segmentation worker: consumes point clouds from the queue and sends back the results."""

import asyncio
import time
from contextlib import suppress

from opentelemetry.trace import SpanKind, StatusCode

from models.errors import EchosweepError, InputError, LimitError
from models.segmentation.options import SegmentOptions
from workers import metrics
from workers.broker.queue import Message, Queue, RequeueMessage, wait_for_any
from workers.errors import DeadlineError, NotFoundError, UnavailableError
from workers.logs import log_event, log_exception
from workers.model_registry import ModelRegistry, ServedModel
from workers.segmentation.batcher import InferenceBatcher
from workers.segmentation.compute import ComputeConfig
from workers.segmentation.dispatcher import Dispatcher, create_scheduler, get_payload_key
from workers.segmentation.messages import UPGRADE_IN_PROGRESS, SegmentationOutcome, encode_reply
from workers.settings import WorkerSettings
from workers.tracing import open_span, record_stage_spans

_MAX_REPLY_BYTES = 500 * 2**20  # Redis rejects a value over 512 MiB
_EMBEDDED_CONCURRENCY = 1024
_REPLY_TTL_S = 30  # removes replies to an API process that has died


class SegmentationWorker:
    def __init__(
        self,
        settings: WorkerSettings,
        queue: Queue,
        registry: ModelRegistry,
        local_dispatcher: Dispatcher | None = None,
    ) -> None:
        """`local_dispatcher` is the API's dispatcher, if the API runs in this process."""
        self.settings, self.queue, self.registry = settings, queue, registry
        self.local_dispatcher = local_dispatcher
        self._scheduler = create_scheduler(queue)
        config = ComputeConfig(settings.runtime, settings.cloud_limits, settings.loaded_models)
        self.batcher = InferenceBatcher(registry, config)

    async def check_readiness(self) -> None:
        if not self.batcher.ready_event.is_set():
            raise UnavailableError("the model is warming up: retry shortly")
        await self.queue.get_depth()

    async def process_queue(self, stop_event: asyncio.Event) -> None:
        """Consume messages while the batcher is ready. At `stop_event`, finish those in flight."""
        batcher = self.batcher
        async with asyncio.TaskGroup() as tasks:
            supervisor_task = tasks.create_task(batcher.supervise_process())
            await wait_for_any(batcher.ready_event, stop_event)
            while not stop_event.is_set():
                await self.queue.consume_messages(
                    self._handle_message,
                    concurrency=self._get_concurrency(),
                    lease_s=self.settings.lease_seconds,
                    stop_event=stop_event,
                    pause_event=batcher.stopped_event,
                )
                await wait_for_any(batcher.ready_event, stop_event)
            supervisor_task.cancel()

    def _get_concurrency(self) -> int:
        if self.settings.embedded:  # the batcher must see every request to order them fairly
            return _EMBEDDED_CONCURRENCY
        # Prefetching a second batch hides queue latency, but withholds those messages from other
        # workers that may be idle.
        return 2 * self.batcher.batch_size if self.batcher.batch_size > 1 else 1

    async def _handle_message(self, message: Message) -> None:
        if not message.get("is_ticket"):
            return await self._serve_request(message)
        try:
            request = await self._scheduler.claim_request(message["key"])
        except UnavailableError:
            raise RequeueMessage(delay_s=0.5) from None
        if request:
            await self._serve_request(request)
            with suppress(UnavailableError):  # the scheduler also removes stale assignments
                await self._scheduler.release_ticket(message["key"])
        return None

    async def _serve_request(self, message: Message) -> None:
        start_time = time.perf_counter()
        outcome: SegmentationOutcome
        try:
            async with asyncio.timeout(message["seconds"]):
                outcome = await self._segment_with_trace(message)
        except TimeoutError:
            outcome = DeadlineError(
                f"segmentation did not finish within {message['seconds']:g} s "
                "(ECHOSWEEP_DEADLINE_SECONDS): use fewer votes or points"
            )
        except EchosweepError as error:
            outcome = error
        except Exception:  # without a reply, the client would wait until the deadline
            log_exception("segmentation failed")
            outcome = EchosweepError("internal worker error: see the worker's log")
        except asyncio.CancelledError:
            log_event("request dropped")
            metrics.TASKS.labels("segment", "dropped").inc()
            raise
        elapsed_s = time.perf_counter() - start_time
        await self._send_reply(message, outcome)
        error_text = str(outcome) if isinstance(outcome, EchosweepError) else None
        metrics.TASKS.labels("segment", "failed" if error_text else "succeeded").inc()
        metrics.TASK_SECONDS.labels("segment").observe(elapsed_s)
        log_event(
            "segmented", model=message["model"], seconds=round(elapsed_s, 4), error=error_text
        )

    async def _send_reply(self, message: Message, outcome: SegmentationOutcome) -> None:
        if self.local_dispatcher:
            self.local_dispatcher.deliver_reply(message["key"], outcome)
            await asyncio.sleep(0.002)  # lets the HTTP response precede the acknowledgement
            return
        reply = encode_reply(message["key"], outcome)
        if len(reply) > _MAX_REPLY_BYTES:
            error = LimitError(
                f"the result of {len(reply):,} bytes exceeds the limit of {_MAX_REPLY_BYTES:,}: "
                "request a more compact `output` format"
            )
            reply = encode_reply(message["key"], error)
        try:
            async with self.queue.borrow_client(len(reply)) as redis, redis.pipeline() as pipeline:
                pipeline.rpush(message["reply_to"], reply)
                pipeline.expire(message["reply_to"], _REPLY_TTL_S)
                await pipeline.execute()
        except UnavailableError:
            # The next consumer finds no payload, and replies with a retryable error.
            raise RequeueMessage(delay_s=0.5) from None

    async def _segment_with_trace(self, message: Message) -> SegmentationOutcome:
        with open_span("segment", SpanKind.CONSUMER, message.get("trace_headers", {})) as span:
            span.set_status(StatusCode.ERROR)  # remains unless there is a result
            outcome = await self._segment_payload(message)
            if not isinstance(outcome, EchosweepError):
                span.set_status(StatusCode.OK)
                record_stage_spans(outcome.stage_seconds)
            return outcome

    async def _segment_payload(self, message: Message) -> SegmentationOutcome:
        data = await self._pop_payload(message["key"])
        if data is None:
            raise UnavailableError("the worker processing this request failed: retry the request")
        try:
            options = SegmentOptions.from_query(message["options"])
        except InputError:  # the API accepted these options, so it runs a different release
            raise UnavailableError(UPGRADE_IN_PROGRESS) from None
        model = await self._fetch_model(message["model"], message["digest"], message["pinned"])
        tenant = message.get("tenant", "")  # absent from the messages of older releases
        return await self.batcher.segment_cloud(tenant, model, options, message["filename"], data)

    async def _pop_payload(self, request_key: str) -> bytes | None:
        """Read and delete a payload, so that one that crashes a worker cannot crash the next."""
        if self.local_dispatcher:
            return self.local_dispatcher.local_payloads.pop(request_key, None)
        payload_key = get_payload_key(self.queue, request_key)
        async with self.queue.borrow_client(self.settings.max_cloud_bytes) as redis:
            data: bytes | None = await redis.get(payload_key)
            await redis.delete(payload_key)
        return data

    async def _fetch_model(self, name: str, digest: str, is_pinned: bool) -> ServedModel:
        """Prefer `digest`. Unless `is_pinned`, accept another version, as during a model update."""
        model = None
        with suppress(NotFoundError):
            model = await self.registry.get_model(f"{name}@{digest}")
        if model is None and not is_pinned:
            with suppress(NotFoundError):
                model = await self.registry.get_model(name)
        if model is None:
            raise UnavailableError(f"the worker does not have model {name}@{digest}: retry shortly")
        await self.registry.download_model(model)
        return model
