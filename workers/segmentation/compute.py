"""The segmentation compute process, which keeps models loaded and runs batches.

The parent imports this module for its message types, so numerical imports are local.
"""

import gc
import traceback
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from models.clouds.options import CloudLimits
from models.errors import EchosweepError, LimitError
from models.runtime.cancellation import ComputationCancelledError, cancel_when
from models.runtime.options import RuntimeOptions
from models.segmentation.options import SegmentOptions
from models.segmentation.results import SegmentationResult
from workers.errors import UnavailableError
from workers.ipc.child import ParentChannel

if TYPE_CHECKING:
    from models.segmentation.segmenter import Segmenter

CANCEL_BATCH = "cancel_batch"  # the only message that the parent sends while a batch is running


@dataclass(frozen=True)
class ComputeConfig:
    runtime: RuntimeOptions
    limits: CloudLimits
    max_loaded_models: int


@dataclass(frozen=True)
class BatchRequest:
    """Requests for one model, with one blob per item. An empty batch only loads the model."""

    model_name: str
    model_directory: Path
    model_digest: str
    items: tuple[tuple[SegmentOptions, str | None], ...] = ()  # options and filename


@dataclass(frozen=True)
class BatchResponse:
    """The outcomes of a batch. Each result's body is sent separately, as a blob."""

    outcomes: tuple[SegmentationResult | EchosweepError, ...] = ()
    error: EchosweepError | None = None  # if set, it applies to every item
    traceback: str | None = None
    engine: str = ""
    precision: str = ""
    batch_size: int = 1  # the engine's preferred number of requests per batch


def serve_batches(parent: ParentChannel) -> None:
    """Receive a `ComputeConfig`, then respond to each `BatchRequest`."""
    import numpy as np

    from models.segmentation.pipeline import warm_up_pipeline
    from models.segmentation.segmenter import Segmenter

    config: ComputeConfig = parent.receive_message()[0]
    # This has the size of a typical sweep, so the first request causes few page faults.
    rng = np.random.default_rng(0)
    warm_up_points = rng.uniform(0, (25, 25, 0.1), (130_000, 3)).astype(np.float32)

    @lru_cache(config.max_loaded_models)
    def load_segmenter(directory: Path, digest: str) -> Segmenter:
        segmenter = Segmenter(directory, config.runtime)
        if segmenter.manifest.digest != digest:
            raise UnavailableError(
                f"the model's digest changed from {digest} to {segmenter.manifest.digest} "
                "while it was loading: retry the request"
            )
        warm_up_pipeline(segmenter)
        segmenter.predict(warm_up_points, None, votes=1)
        gc.collect()
        gc.freeze()  # a full collection over torch's objects would stall a request
        return segmenter

    while True:
        batch, blobs = parent.receive_message()
        if batch == CANCEL_BATCH:
            continue
        try:
            segmenter = load_segmenter(batch.model_directory, batch.model_digest)
        except EchosweepError as error:
            parent.send_message(BatchResponse(error=error))
        else:
            with cancel_when(parent.has_pending_message):
                parent.send_message(*_segment_batch(batch, blobs, segmenter, config.limits))
        del blobs  # frees the payloads while idle


def _segment_batch(
    batch: BatchRequest, blobs: list[bytes], segmenter: "Segmenter", limits: CloudLimits
) -> tuple[BatchResponse, list[bytes]]:
    from models.segmentation.pipeline import SegmentationRequest, segment_files

    engine = segmenter.engine
    requests = [
        SegmentationRequest(data, options, filename, batch.model_name)
        for data, (options, filename) in zip(blobs, batch.items, strict=True)
    ]
    try:
        outcomes = segment_files(requests, segmenter, limits)
    except ComputationCancelledError:
        return BatchResponse(error=UnavailableError("the request was cancelled")), []
    except Exception as exception:
        if engine.device.type != "cpu":
            raise  # a GPU error can leave the device context unusable, so the process exits
        error = EchosweepError("internal error on this point cloud: see the worker's log")
        if isinstance(exception, MemoryError):
            error = LimitError("the point cloud exceeds the worker's memory: split it into tiles")
        return BatchResponse(error=error, traceback=traceback.format_exc()), []
    bodies = [item.body if isinstance(item, SegmentationResult) else b"" for item in outcomes]
    response = BatchResponse(
        tuple(
            replace(item, body=b"") if isinstance(item, SegmentationResult) else item
            for item in outcomes
        ),
        engine=engine.name,
        precision=engine.precision,
        batch_size=segmenter.batch_size,
    )
    return response, bodies
