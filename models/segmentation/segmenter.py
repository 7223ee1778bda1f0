"""Per-point class prediction, with test-time augmentation, batching and out-of-memory retries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models.errors import EchosweepError, InputError, LimitError
from models.js3c.features import NetworkInput
from models.js3c.serialisation.manifest import MAX_VOTES
from models.js3c.voxelisation import convert_to_voxel_units, voxelise_batch
from models.runtime.cancellation import raise_if_cancelled
from models.runtime.options import RuntimeOptions
from models.runtime.threads import configure_threads
from models.segmentation.cuda_graphs import create_graph_cache
from models.segmentation.runner import ModelSource, create_runner
from models.segmentation.tta import PointScores, apply_vote_transform, combine_votes


@dataclass(frozen=True)
class PredictionRequest:
    """One preprocessed point cloud to classify."""

    xyz: NDArray[np.floating[Any]]  # (N, 3): finite, in metres, z up, with any origin
    intensity: NDArray[np.float32] | None  # (N,), on the scale of the model's training data
    votes: int | None = None  # None selects the model's default.
    logits: bool = False  # whether the prediction includes the logits


@dataclass(frozen=True)
class Prediction:
    """The predicted class of each point of a request."""

    labels: NDArray[np.int32]  # (N,)
    confidence: NDArray[np.float32]  # (N,): the softmax probability of the label
    logits: NDArray[np.float32] | None  # (N, classes), averaged over the votes


class Segmenter:
    """A model that is loaded on an engine and predicts a class for each point."""

    def __init__(
        self,
        model: ModelSource,
        runtime: RuntimeOptions = RuntimeOptions(),
        *,
        use_cuda_graphs: bool = True,
    ) -> None:
        self._thread_count = configure_threads(runtime.threads)
        self._runner = create_runner(model, runtime)
        self.manifest, self.engine = self._runner.manifest, self._runner.engine
        self._graphs = create_graph_cache(self._runner) if use_cuda_graphs else None
        self.batch_size = self.engine.batch_size  # the maximum number of requests in one batch

    def warm_up(self) -> None:
        """Compile and load every kernel that a request needs."""
        xyz = np.random.default_rng(0).random((2000, 3), dtype=np.float32)
        for votes in (1, 2):
            self.predict(xyz, xyz[:, 0], votes)

    def predict(
        self,
        xyz: NDArray[np.floating[Any]],
        intensity: NDArray[np.float32] | None,
        votes: int | None = None,
        logits: bool = False,
    ) -> Prediction:
        """Classify one cloud. The parameters are the fields of `PredictionRequest`."""
        (outcome,) = self.predict_batch([PredictionRequest(xyz, intensity, votes, logits)])
        if isinstance(outcome, EchosweepError):
            raise outcome
        return outcome

    @torch.no_grad()
    def predict_batch(
        self, requests: Sequence[PredictionRequest]
    ) -> list[Prediction | EchosweepError]:
        """Classify several clouds. A cloud that is too large gets a `LimitError` as its result."""
        configure_threads(self._thread_count)
        vote_counts = [
            self.manifest.votes if request.votes is None else request.votes for request in requests
        ]
        for vote_count in vote_counts:
            if not 1 <= vote_count <= MAX_VOTES:
                raise InputError(f"votes must be from 1 to {MAX_VOTES}, not {vote_count}")
        outcomes: list[Prediction | EchosweepError | None] = list(
            map(self._predict_with_graph, requests, vote_counts)
        )
        remaining = [index for index, outcome in enumerate(outcomes) if outcome is None]
        for batch in batched(remaining, self.batch_size):
            results = self._predict_with_retries(
                [requests[index] for index in batch],
                [vote_counts[index] for index in batch],
                self.engine.max_batch_points,
            )
            for index, result in zip(batch, results, strict=True):
                outcomes[index] = result
        return cast(list[Prediction | EchosweepError], outcomes)

    def _predict_with_graph(self, request: PredictionRequest, vote_count: int) -> Prediction | None:
        """Replay a CUDA graph, or return None if the request needs the eager path."""
        if self._graphs is None or len(request.xyz) == 0:
            return None
        raise_if_cancelled()
        position = convert_to_voxel_units(request.xyz, self.manifest.architecture.voxels_per_metre)
        scores = self._graphs.predict(position, request.intensity, vote_count)
        return None if scores is None else _download_prediction(scores, request.logits)

    def _predict_with_retries(
        self,
        requests: Sequence[PredictionRequest],
        vote_counts: Sequence[int],
        max_batch_points: int,
    ) -> Sequence[Prediction | EchosweepError]:
        """If the batch is too large, retry each request alone, then halve the votes per pass."""
        # The retries are outside the handlers, because the traceback keeps the batch's tensors.
        try:
            return self._predict_requests(requests, vote_counts, max_batch_points)
        except torch.OutOfMemoryError:
            reason = (
                f"it does not fit in the free memory of {self.engine.device}: split it into tiles, "
                "or use a device with more memory"
            )
        except LimitError as error:
            reason = str(error)
        if self._graphs is not None and self._graphs.release_memory():
            return self._predict_with_retries(requests, vote_counts, max_batch_points)
        if len(requests) > 1:
            return [
                self._predict_with_retries([request], [vote_count], max_batch_points)[0]
                for request, vote_count in zip(requests, vote_counts, strict=True)
            ]
        point_count = len(requests[0].xyz)
        votes_per_pass = min(max_batch_points // max(point_count, 1), vote_counts[0]) // 2
        if votes_per_pass > 0:
            return self._predict_with_retries(requests, vote_counts, votes_per_pass * point_count)
        return [LimitError(f"a cloud of {point_count:,} points cannot be labelled, as {reason}")]

    def _predict_requests(
        self,
        requests: Sequence[PredictionRequest],
        vote_counts: Sequence[int],
        max_batch_points: int,
    ) -> list[Prediction]:
        vote_inputs = self._generate_vote_inputs(requests, vote_counts)
        vote_outputs = self._generate_vote_logits(vote_inputs, max_batch_points)
        predictions = []
        for request, vote_count in zip(requests, vote_counts, strict=True):
            if len(request.xyz) == 0:
                logits = torch.empty(0, len(self.manifest.scheme.categories))
                scores = PointScores(
                    torch.empty(0, dtype=torch.int32), torch.empty(0), logits, None
                )
            else:
                scores = combine_votes(vote_outputs, vote_count)
            predictions.append(_download_prediction(scores, request.logits))
        return predictions

    def _generate_vote_inputs(
        self, requests: Sequence[PredictionRequest], vote_counts: Sequence[int]
    ) -> Iterator[NetworkInput]:
        """Yield the transformed cloud of each vote of each non-empty request, on the device."""
        device, voxels_per_metre = self.engine.device, self.manifest.architecture.voxels_per_metre
        for request, vote_count in zip(requests, vote_counts, strict=True):
            if len(request.xyz) == 0:
                continue
            position = convert_to_voxel_units(request.xyz, voxels_per_metre).to(device)
            intensity = None
            if request.intensity is not None:
                intensity = torch.from_numpy(request.intensity.astype(np.float32)).to(device)
            for vote_index in range(vote_count):
                yield NetworkInput(apply_vote_transform(position, vote_index), intensity)

    def _generate_vote_logits(
        self, vote_inputs: Iterator[NetworkInput], max_batch_points: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each input, yield its batch's voxel logits and the row of each of its points."""
        batch: list[NetworkInput] = []
        for vote_input in vote_inputs:
            point_count = sum(cloud.position.shape[1] for cloud in [*batch, vote_input])
            if batch and point_count > max_batch_points:
                yield from self._run_network(batch)
                batch = []
            batch.append(vote_input)
        yield from self._run_network(batch)

    def _run_network(self, batch: Sequence[NetworkInput]) -> list[tuple[Tensor, Tensor]]:
        raise_if_cancelled()
        features, plan = voxelise_batch(batch, self.manifest.architecture, self.engine)
        logits = self._runner.compute_logits(features, plan)
        point_counts = [cloud.position.shape[1] for cloud in batch]
        return [(logits, rows) for rows in plan.point_to_voxel.split(point_counts)]


def _download_prediction(scores: PointScores, include_logits: bool) -> Prediction:
    return Prediction(
        scores.labels.cpu().numpy(),
        scores.confidence.cpu().numpy(),
        scores.gather_logits().cpu().numpy() if include_logits else None,
    )
