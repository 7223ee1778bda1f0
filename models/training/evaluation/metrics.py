"""Intersection over union, computed as SemanticKITTI's official scorers compute it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from models.array_types import Array
from models.datasets.label_space import IGNORE_INDEX

MIN_CLASS_POINTS = 500  # Ground-truth points that a class needs to count in `miou_well_measured`.


class ConfusionMatrix:
    """Accumulates counts over all scans. Points whose ground truth is ignored are skipped."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self.class_names = list(class_names)
        # Rows are ground truth, and columns predictions. The last column is "no prediction".
        self.counts = np.zeros((len(class_names), len(class_names) + 1), np.int64)

    def add_labels(self, truth: Array, predicted: Array) -> None:
        valid_mask, column_count = truth != IGNORE_INDEX, self.counts.shape[1]
        rows, columns = truth[valid_mask].astype(np.int64), predicted[valid_mask] % column_count
        counts = np.bincount(rows * column_count + columns, minlength=self.counts.size)
        self.counts += counts.reshape(self.counts.shape)

    def compute_iou(self) -> Array:
        intersection = self.counts.diagonal()
        union = self.counts.sum(1) + self.counts.sum(0)[:-1] - intersection
        return np.asarray(intersection / union.clip(1))

    def compute_segmentation_scores(self) -> dict[str, Any]:
        """Return the scores. `miou` is the official mean, in which an absent class scores 0."""
        iou, point_counts = self.compute_iou(), self.counts.sum(1)
        frequent_mask = point_counts >= MIN_CLASS_POINTS
        return {
            "accuracy": float(self.counts.trace() / max(point_counts.sum(), 1)),
            "miou": float(iou.mean()),
            "miou_well_measured": float(iou[frequent_mask].mean()) if frequent_mask.any() else None,
            "classes": self._list_class_scores(0),
        }

    def compute_completion_scores(self) -> dict[str, Any]:
        """Return the scores if class 0 is empty. `iou` measures occupancy, regardless of class."""
        true_positives = int(self.counts[1:, 1:].sum())
        false_positives, false_negatives = (
            int(self.counts[0, 1:].sum()),
            int(self.counts[1:, 0].sum()),
        )
        return {
            "iou": true_positives / max(true_positives + false_positives + false_negatives, 1),
            "precision": true_positives / max(true_positives + false_positives, 1),
            "recall": true_positives / max(true_positives + false_negatives, 1),
            "miou": float(self.compute_iou()[1:].mean()),
            "classes": self._list_class_scores(1),
        }

    def _list_class_scores(self, first_class: int) -> dict[str, Any]:
        iou, counts = self.compute_iou().tolist(), self.counts.sum(1).tolist()
        return {
            self.class_names[index]: {"iou": iou[index], "count": counts[index]}
            for index in range(first_class, len(counts))
        }
