"""The joint network together with its training loss."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from models.datasets.label_space import IGNORE_INDEX, LabelSpace
from models.js3c.joint_network import CompletionConfig, CropInput, JointNetwork
from models.js3c.network import NetworkOutput
from models.sparse.engine import Engine
from models.training.data.batch import Batch
from models.training.losses import (
    FIXED_TASK_WEIGHTS,
    LOVASZ_ROWS_PER_SAMPLE,
    MAX_LOVASZ_ROWS,
    TaskWeights,
    compute_cross_entropy,
    compute_lovasz_loss,
    compute_partial_label_loss,
)
from models.training.recipe import Recipe


class TrainingModel(JointNetwork):
    membership: Tensor  # From the run's `LabelSpace`.
    segmentation_weights: Tensor  # (labels,) loss weights
    completion_weights: Tensor  # (classes + 1,) loss weights

    def __init__(self, recipe: Recipe, label_space: LabelSpace) -> None:
        class_count, label_count = len(label_space.scheme.categories), len(label_space.members)
        super().__init__(recipe.architecture, class_count, get_completion_config(recipe))
        self.recipe, self._has_class_sets = recipe, bool(label_space.class_sets)
        self.task_weights = TaskWeights() if recipe.completion and recipe.uncertainty else None
        self.register_buffer("membership", torch.tensor(label_space.membership), persistent=False)
        self.register_buffer("segmentation_weights", torch.ones(label_count), persistent=False)
        self.register_buffer("completion_weights", torch.ones(class_count + 1), persistent=False)

    def forward(self, engine: Engine[Any], batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the total loss, and the detached (2,) segmentation and completion losses."""
        per_point = self.recipe.loss_on == "points"
        output, point_rows = self.segment_inputs(engine, batch.split_inputs(), per_point)
        labels = batch.labels.long()
        if not per_point:
            labels = _reduce_to_voxel_labels(labels, point_rows, len(output.logits))
        loss = self._compute_segmentation_loss(output.logits, labels)
        if self.completion is None:
            return loss, torch.stack([loss, loss * 0]).detach()
        completion_loss = self.compute_completion_loss(engine, batch, output, point_rows)
        task_losses = torch.stack([loss, completion_loss])
        if self.task_weights is None:
            return task_losses @ task_losses.new_tensor(FIXED_TASK_WEIGHTS), task_losses.detach()
        return self.task_weights(task_losses), task_losses.detach()

    @torch.no_grad()
    def assign_pseudo_labels(self, engine: Engine[Any], batch: Batch) -> Batch:
        """Act as the teacher: label the unlabelled points of `batch` where it is confident."""
        if batch.teacher_batch is None or batch.pseudo_label_indices is None:
            return batch
        output, point_rows = self.segment_inputs(engine, batch.teacher_batch.split_inputs())
        confidence, classes = output.logits.softmax(1).max(1)
        classes = classes.where(confidence >= self.recipe.pseudo_label_threshold, IGNORE_INDEX)
        student_indices, teacher_indices = batch.pseudo_label_indices
        pseudo_labels = classes[point_rows[teacher_indices]].to(batch.labels.dtype)
        return replace(batch, labels=batch.labels.scatter(0, student_indices, pseudo_labels))

    def _compute_segmentation_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self._has_class_sets:
            weights = self.segmentation_weights
            loss = compute_partial_label_loss(logits, labels, weights, self.membership)
        else:
            loss = compute_cross_entropy(logits, labels, self.segmentation_weights)
        if not self.recipe.lovasz:
            return loss
        max_rows = max(MAX_LOVASZ_ROWS, LOVASZ_ROWS_PER_SAMPLE * self.recipe.batch)
        return loss + self.recipe.lovasz * compute_lovasz_loss(
            logits, labels, self.membership, max_rows
        )

    def compute_completion_loss(
        self,
        engine: Engine[Any],
        batch: Batch,
        output: NetworkOutput,
        point_rows: Tensor,
    ) -> Tensor:
        device, crop_inputs, targets = engine.device, [], []
        for crop, rows in zip(batch.crops, point_rows.split(batch.point_counts), strict=True):
            if crop:
                crop_rows = rows[crop.point_indices.to(device)]
                crop_inputs.append(CropInput(crop.corner, crop_rows, crop.voxel_indices.to(device)))
                targets.append(crop.target)
        logits = self.complete_crops(engine, output, crop_inputs, targets[0].shape).flatten(0, 3)
        target = torch.stack(targets).to(device).flatten()
        valid_rows = (target != IGNORE_INDEX).nonzero()[:, 0]
        logits, target = logits.index_select(0, valid_rows).float(), target[valid_rows].long()
        return compute_cross_entropy(logits, target, self.completion_weights)


def get_completion_config(recipe: Recipe) -> CompletionConfig | None:
    if not recipe.completion:
        return None
    return CompletionConfig(recipe.completion_crop, recipe.interaction)


def _reduce_to_voxel_labels(labels: Tensor, point_to_voxel: Tensor, voxel_count: int) -> Tensor:
    """Return the label of each voxel's last labelled point."""
    ranks = torch.arange(len(labels), device=labels.device) * (labels != IGNORE_INDEX) << 16
    maxima = ranks.new_zeros(voxel_count)
    maxima.scatter_reduce_(0, point_to_voxel, ranks + labels + 1, "amax")
    return (maxima & 0xFFFF) - 1
