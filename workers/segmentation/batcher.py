"""Batches requests for one long-lived compute process, and restarts it after a crash."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from models.errors import EchosweepError, EngineError
from models.segmentation.options import SegmentOptions
from models.segmentation.results import SegmentationResult
from workers import metrics
from workers.errors import UnavailableError
from workers.ipc.parent import ChildCrashError, ChildProcess, spawn_child
from workers.logs import log_event, log_warning
from workers.model_registry import ModelRegistry, ServedModel
from workers.segmentation.compute import CANCEL_BATCH, BatchRequest, BatchResponse, ComputeConfig
from workers.segmentation.messages import SegmentationOutcome

_MAX_BATCH_BYTES = 64 * 2**20
_MAX_FAILED_RESTARTS = 5
# A process that does not acknowledge a cancellation in this time is hung, and is restarted.
_CANCELLED_BATCH_TIMEOUT_S = 5
# Applies instead while the process loads a model, because a restart would repeat the load.
_MODEL_LOAD_TIMEOUT_S = 120


@dataclass(eq=False)
class _PendingRequest:
    tenant: str
    model: ServedModel
    options: SegmentOptions
    filename: str | None
    data: bytes
    outcome: asyncio.Future[SegmentationOutcome] = field(default_factory=asyncio.Future)
    requires_isolation: bool = False  # set after a batch that contained it crashed

    def set_outcome(self, outcome: SegmentationOutcome) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)


class _CancelledBatchTimeoutError(Exception):
    """Every request of the running batch was cancelled, and the batch did not finish in time."""


class InferenceBatcher:
    def __init__(self, registry: ModelRegistry, config: ComputeConfig) -> None:
        self.registry, self.config = registry, config
        self.ready_event = asyncio.Event()  # set while the process has its models loaded
        self.stopped_event = asyncio.Event()  # set from its exit until its replacement is ready
        self.batch_size = 1
        self._loaded_digests: set[str] = set()  # since the current process started
        self._pending_requests: list[_PendingRequest] = []
        self._last_scheduled: dict[str, float] = {}  # by tenant
        self._request_arrived: asyncio.Future[None] = asyncio.Future()

    async def segment_cloud(
        self,
        tenant: str,
        model: ServedModel,
        options: SegmentOptions,
        filename: str | None,
        data: bytes,
    ) -> SegmentationOutcome:
        request = _PendingRequest(tenant, model, options, filename, data)
        self._pending_requests.append(request)
        if not self._request_arrived.done():
            self._request_arrived.set_result(None)
        return await request.outcome

    async def supervise_process(self) -> None:
        """Keep a compute process running. Raise `EngineError` if it cannot be started."""
        remaining_attempts = 1  # a failure of the first start indicates a configuration error
        while True:
            try:
                async with spawn_child("workers.segmentation.compute:serve_batches") as child:
                    await self._preload_models(child)
                    remaining_attempts = _MAX_FAILED_RESTARTS + 1
                    self.ready_event.set()
                    self.stopped_event.clear()
                    try:
                        await self._process_batches(child)
                    finally:
                        self.ready_event.clear()
                        self.stopped_event.set()
            except _CancelledBatchTimeoutError:
                log_warning("restarting the compute process", cause="a cancelled batch timed out")
            except UnavailableError as error:
                log_warning("waiting for the models", error=error)
                await asyncio.sleep(2)
            except (ChildCrashError, EchosweepError) as error:
                metrics.COMPUTE_CRASHES.labels("segment").inc()
                remaining_attempts -= 1
                if not remaining_attempts:
                    for request in self._pending_requests:
                        request.set_outcome(
                            UnavailableError("the worker failed: retry the request")
                        )
                    raise EngineError(f"cannot start the segmentation process: {error}") from None
                log_warning("restarting the compute process", cause=error)

    async def _preload_models(self, child: ChildProcess) -> None:
        """Load the models before any request. Only a failure of the default model is fatal."""
        child.send_message(self.config)
        default_model = await self.registry.get_model(None)
        self._loaded_digests, other_models = set(), []
        with suppress(UnavailableError):
            all_models = await self.registry.list_models()
            other_models = [model for model in all_models if model.name != default_model.name]
        for model in [default_model, *other_models][: self.config.max_loaded_models]:
            try:
                await self.registry.download_model(model)
                child.send_message(BatchRequest(model.name, model.directory, model.digest))
                response: BatchResponse = (await child.receive_message())[0]
                if response.error:
                    raise response.error
            except EchosweepError as error:
                if model is default_model:
                    raise
                log_warning("model skipped", model=model.name, error=error)
                continue
            self._loaded_digests.add(model.digest)
            self.batch_size = response.batch_size
            runtime = {"engine": response.engine, "precision": response.precision}
            log_event("model loaded", model=model.name, digest=model.digest, **runtime)

    async def _process_batches(self, child: ChildProcess) -> None:
        while True:
            # Reading before a batch is sent detects a process that dies while idle.
            response_task = asyncio.create_task(child.receive_message())
            try:
                while not (batch := self._pop_batch()):
                    self._request_arrived = asyncio.Future()
                    futures: list[asyncio.Future[Any]] = [response_task, self._request_arrived]
                    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
                    if response_task.done():
                        response_task.result()
                await self._run_batch(child, batch, response_task)
                del batch  # frees the payloads while idle
            finally:
                response_task.cancel()

    def _pop_batch(self) -> list[_PendingRequest]:
        """Pop the oldest compatible requests of the least recently scheduled tenant."""
        requests = [request for request in self._pending_requests if not request.outcome.done()]
        tenants = (request.tenant for request in requests)
        tenant = min(tenants, key=lambda name: self._last_scheduled.get(name, 0), default="")
        candidates = [request for request in requests if request.tenant == tenant]
        if batch := candidates[:1]:
            self._last_scheduled[tenant] = time.monotonic()
        for request in candidates[1:]:
            total_bytes = sum(len(member.data) for member in [*batch, request])
            has_capacity = len(batch) < self.batch_size and total_bytes <= _MAX_BATCH_BYTES
            is_isolated = request.requires_isolation or batch[0].requires_isolation
            if has_capacity and request.model == batch[0].model and not is_isolated:
                batch.append(request)
        self._pending_requests = [request for request in requests if request not in batch]
        return batch

    async def _run_batch(
        self,
        child: ChildProcess,
        batch: list[_PendingRequest],
        response_task: asyncio.Task[tuple[BatchResponse, list[bytes]]],
    ) -> None:
        model = batch[0].model
        items = tuple((request.options, request.filename) for request in batch)
        child.send_message(
            BatchRequest(model.name, model.directory, model.digest, items),
            [request.data for request in batch],
        )
        is_loaded = model.digest in self._loaded_digests
        timeout_s = _CANCELLED_BATCH_TIMEOUT_S if is_loaded else _MODEL_LOAD_TIMEOUT_S
        self._loaded_digests.add(model.digest)
        all_cancelled = asyncio.gather(*(item.outcome for item in batch), return_exceptions=True)
        futures: list[asyncio.Future[Any]] = [response_task, all_cancelled]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if not response_task.done():
            child.send_message(CANCEL_BATCH)
            await asyncio.wait([response_task], timeout=timeout_s)
            if not response_task.done():
                raise _CancelledBatchTimeoutError
        try:
            response, bodies = response_task.result()
        except (ChildCrashError, EchosweepError) as error:
            self._handle_batch_crash(batch, error)
            raise
        if response.traceback:
            log_event("segmentation failed", logging.ERROR, traceback=response.traceback)
        for index, request in enumerate(batch):
            outcome = response.error or response.outcomes[index]
            if isinstance(outcome, SegmentationResult):
                outcome = replace(outcome, body=bodies[index])
            request.set_outcome(outcome)

    def _handle_batch_crash(self, batch: list[_PendingRequest], error: Exception) -> None:
        """Fail a single request. Retry those of a larger batch one by one, to find the cause."""
        if len(batch) == 1:
            batch[0].set_outcome(
                UnavailableError(
                    f"the compute process crashed on this request ({error}): retry the request, "
                    "and split the point cloud into tiles if it fails again"
                )
            )
        for request in batch:
            request.requires_isolation = True
        self._pending_requests[:0] = batch
