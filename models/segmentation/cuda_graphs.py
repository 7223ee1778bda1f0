"""Replay of a whole request as one CUDA graph: upload, voxelisation, network and download.

Python's launch overhead is several times the GPU's own time for a sweep, and a graph removes it.
A graph has fixed shapes, so clouds are padded to a few capacities.
"""

import logging
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models.errors import EngineError
from models.js3c.features import NetworkInput
from models.js3c.voxelisation import voxelise_batch
from models.segmentation.runner import Runner
from models.segmentation.static_pass import StaticOutput, run_static_pass
from models.segmentation.tta import PointScores
from models.sparse.self_check import make_check_cloud, require_engine_close

MIN_CAPACITY = 2**14
MAX_GRAPH_COUNT = 16
# The limit on capacity × votes. Above it, launch overhead is a small part of the time.
MAX_ROW_COUNT = 2**21
# A pass needs up to about 4 KiB a row, and graphs may keep a quarter of the device's memory.
_DEVICE_BYTES_PER_ROW = 4 * 4096

_logger = logging.getLogger(__name__)


class _Bucket(NamedTuple):
    capacity: int
    vote_count: int
    has_intensity: bool


def choose_capacity(point_count: int) -> int:
    """Return the smallest capacity, 2ⁿ or 1.5 · 2ⁿ, that holds `point_count` points."""
    power = max(1 << (point_count - 1).bit_length(), MIN_CAPACITY)
    return power * 3 // 4 if MIN_CAPACITY <= power * 3 // 4 >= point_count else power


class CudaGraphCache:
    """The most recently used graphs of one model. They share a memory pool and run in turn."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._device = runner, runner.engine.device
        self._graphs: OrderedDict[_Bucket, _CapturedPass] = OrderedDict()
        self._stream = torch.cuda.Stream(self._device)
        total_bytes = torch.cuda.get_device_properties(self._device).total_memory
        self._max_row_count = min(MAX_ROW_COUNT, total_bytes // _DEVICE_BYTES_PER_ROW)

    def predict(
        self, position: Tensor, intensity: NDArray[np.float32] | None, vote_count: int
    ) -> PointScores | None:
        """Classify `position` (3, N > 0), or return None if the cloud needs the eager path.

        The inputs, labels and confidence are on the host. The logits stay on the device, and are
        valid until the next call.
        """
        bucket = _Bucket(choose_capacity(position.shape[1]), vote_count, intensity is not None)
        if bucket.capacity * vote_count > self._max_row_count:
            return None
        with torch.cuda.device(self._device):
            if bucket not in self._graphs and not self._capture_graph(bucket):
                return None
            self._graphs.move_to_end(bucket)
            return self._graphs[bucket].predict(position, intensity)

    def release_memory(self) -> bool:
        """Delete every graph, and return whether there was one."""
        had_graphs = bool(self._graphs)
        self._graphs.clear()
        return had_graphs

    def _capture_graph(self, bucket: _Bucket) -> bool:
        """Add the graph for `bucket`, and return False if the capture fails."""
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        try:
            self._graphs[bucket] = _CapturedPass(self._runner, bucket, self._stream, pool)
        except Exception as error:  # Drivers raise their own exception types.
            _logger.warning("capturing a CUDA graph for %s failed: %s", bucket, error)
            return False
        if len(self._graphs) > MAX_GRAPH_COUNT:
            self._graphs.popitem(last=False)
        return True


@torch.no_grad()
def create_graph_cache(runner: Runner) -> CudaGraphCache | None:
    """Return a cache if the engine supports graphs and a replay matches the eager path."""
    if not runner.engine.supports_graph_capture:
        return None
    position = make_check_cloud()
    intensity = position[0] % 1
    inputs = [NetworkInput(position.to(runner.engine.device), intensity.to(runner.engine.device))]
    features, plan = voxelise_batch(inputs, runner.manifest.architecture, runner.engine)
    expected = runner.compute_logits(features, plan)[plan.point_to_voxel]
    try:
        cache = CudaGraphCache(runner)
        if (scores := cache.predict(position, intensity.numpy(), 1)) is not None:
            require_engine_close(runner.engine, "a graph replay", scores.gather_logits(), expected)
            return cache
    except (EngineError, RuntimeError) as error:
        _logger.warning("%s; using the eager path instead of CUDA graphs", error)
    return None


class _CapturedPass:
    """The graph of one bucket, with the pinned host buffers that it reads and writes."""

    def __init__(
        self, runner: Runner, bucket: _Bucket, stream: torch.cuda.Stream, pool: Any
    ) -> None:
        self._points = torch.zeros(3 + bucket.has_intensity, bucket.capacity, pin_memory=True)
        self._labels = torch.empty(bucket.capacity, dtype=torch.int32, pin_memory=True)
        self._confidence = torch.empty(bucket.capacity, pin_memory=True)
        self._out_of_range = torch.empty((), dtype=torch.bool, pin_memory=True)
        # An ordinary pass comes first, because a capture cannot compile or load kernels.
        with torch.cuda.stream(stream):
            self._enqueue_pass(runner, bucket)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local"):
            self._scores = self._enqueue_pass(runner, bucket).scores

    def predict(
        self, position: Tensor, intensity: NDArray[np.float32] | None
    ) -> PointScores | None:
        point_count, points = position.shape[1], self._points.numpy()
        points[:3, :point_count], points[0, point_count:] = position.numpy(), np.nan
        if intensity is not None:
            points[3, :point_count] = intensity
        self.graph.replay()
        torch.cuda.current_stream().synchronize()
        if self._out_of_range:
            return None
        # NumPy copies, because a clone would also be pinned.
        labels, confidence = (
            torch.from_numpy(buffer.numpy()[:point_count].copy())
            for buffer in (self._labels, self._confidence)
        )
        logits, point_to_row = self._scores.logits, self._scores.point_to_row
        if point_to_row is None:
            return PointScores(labels, confidence, logits[:point_count], None)
        return PointScores(labels, confidence, logits, point_to_row[:point_count])

    def _enqueue_pass(self, runner: Runner, bucket: _Bucket) -> StaticOutput:
        points = self._points.to(runner.engine.device, non_blocking=True)
        intensity = points[3] if bucket.has_intensity else None
        output = run_static_pass(runner, points[:3], intensity, bucket.vote_count)
        self._labels.copy_(output.scores.labels, non_blocking=True)
        self._confidence.copy_(output.scores.confidence, non_blocking=True)
        self._out_of_range.copy_(output.out_of_range, non_blocking=True)
        return output
