"""Training samples, and their collation into the few tensors that are copied to the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from models.js3c.features import NetworkInput


@dataclass(frozen=True)
class CompletionCrop:
    """A crop of the completion grid. Its indices precede the geometric augmentation."""

    corner: tuple[int, int]  # The crop's first x and y index in the grid.
    point_indices: Tensor  # (M,) the sample's points that lie in the crop.
    voxel_indices: Tensor  # (M, 3), relative to `corner`.
    target: Tensor  # (X, Y, Z) int16


@dataclass(frozen=True)
class TeacherView:
    """The unaugmented points from which the teacher labels a sample's unlabelled points."""

    sample: "Sample"
    student_indices: Tensor  # (M,) the student's points that take a pseudo-label.
    teacher_indices: Tensor  # (M,) the same points in `sample`.


@dataclass(frozen=True)
class Sample:
    position: Tensor  # (3, N), in voxel units.
    intensity: Tensor | None
    labels: Tensor  # (N,) integers in the run's `LabelSpace`.
    crop: CompletionCrop | None = None
    teacher_view: TeacherView | None = None


@dataclass(frozen=True)
class Batch:
    """Concatenated samples. Those with intensity come first, so features need only two passes."""

    points: Tensor  # (4, N): the position, and the intensity or 0.
    labels: Tensor  # (N,) int16
    point_counts: list[int]
    intensity_count: int  # The number of samples that have intensity.
    crops: list[CompletionCrop | None]
    teacher_batch: "Batch | None" = None
    pseudo_label_indices: Tensor | None = None  # (2, M): into this batch, and the teacher's.

    def pin_memory(self) -> "Batch":
        return self._map_tensors(Tensor.pin_memory)

    def to_device(self, device: torch.device) -> "Batch":
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def split_inputs(self) -> list[NetworkInput]:
        return [
            NetworkInput(points[:3], points[3] if index < self.intensity_count else None)
            for index, points in enumerate(self.points.split(self.point_counts, dim=1))
        ]

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        indices = self.pseudo_label_indices
        return replace(
            self,
            points=function(self.points),
            labels=function(self.labels),
            teacher_batch=self.teacher_batch and self.teacher_batch._map_tensors(function),
            pseudo_label_indices=None if indices is None else function(indices),
        )


def collate_samples(samples: Sequence[Sample]) -> Batch:
    samples = sorted(samples, key=lambda sample: sample.intensity is None)
    point_counts = [len(sample.labels) for sample in samples]
    points = torch.empty(4, sum(point_counts))
    views, start = [], 0
    for sample, chunk in zip(samples, points.split(point_counts, dim=1), strict=True):
        chunk[:3], chunk[3] = sample.position, 0 if sample.intensity is None else sample.intensity
        if sample.teacher_view:
            views.append((start, sample.teacher_view))
        start += len(sample.labels)
    return Batch(
        points,
        torch.cat([sample.labels.short() for sample in samples]),
        point_counts,
        sum(sample.intensity is not None for sample in samples),
        [sample.crop for sample in samples],
        *(_collate_teacher_views(views) if views else (None, None)),
    )


def _collate_teacher_views(views: Sequence[tuple[int, TeacherView]]) -> tuple[Batch, Tensor]:
    """Collate views, each paired with the index of its student's first point in the batch."""
    views = sorted(views, key=lambda item: item[1].sample.intensity is None)
    chunks, teacher_start = [], 0
    for student_start, view in views:
        indices = view.student_indices + student_start, view.teacher_indices + teacher_start
        chunks.append(torch.stack(indices))
        teacher_start += len(view.sample.labels)
    return collate_samples([view.sample for _, view in views]), torch.cat(chunks, dim=1)
