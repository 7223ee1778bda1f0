"""Training labels: a model's classes, followed by the class sets that its label maps use."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from models.array_types import Array
from models.clouds.class_schemes import ClassScheme
from models.datasets.label_maps import LabelMap

IGNORE_INDEX = -1


@dataclass(frozen=True)
class LabelSpace:
    """Label k is class k if k is below the class count, and otherwise an entry of `class_sets`."""

    scheme: ClassScheme
    class_sets: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def from_label_maps(cls, scheme: ClassScheme, label_maps: Iterable[LabelMap | None]) -> Self:
        targets = (t for item in label_maps if item for t in item.resolve_targets(scheme))
        return cls(scheme, tuple(sorted({target for target in targets if len(target) > 1})))

    @cached_property
    def members(self) -> list[tuple[int, ...]]:
        """The class indices of each label."""
        return [*((index,) for index in range(len(self.scheme.categories))), *self.class_sets]

    @cached_property
    def membership(self) -> Array:
        """(labels + 1, classes) bool. The last row, for `IGNORE_INDEX`, permits every class."""
        matrix = np.zeros((len(self.members) + 1, len(self.scheme.categories)), bool)
        for label, classes in enumerate(self.members):
            matrix[label, list(classes)] = True
        matrix[IGNORE_INDEX] = True
        return matrix

    def convert_source_classes(self, source_classes: Array, label_map: LabelMap) -> Array:
        """Convert indices into `label_map.source_scheme` to labels."""
        labels = [self.members.index(target) for target in label_map.resolve_targets(self.scheme)]
        return np.asarray(np.array([*labels, IGNORE_INDEX], np.int16)[source_classes])

    def resolve_truth(self, labels: Array, predicted: Array) -> Array:
        """Return the predicted class where the label permits it, else the label's first class."""
        first_classes = np.array([*(classes[0] for classes in self.members), IGNORE_INDEX])
        is_permitted = self.membership[labels, predicted] & (labels != IGNORE_INDEX)
        return np.where(is_permitted, predicted, first_classes[labels])

    def estimate_counts(self, label_counts: Array) -> Array:
        """Return each label's effective count: a class's total, or that of a set's largest class.

        The count of a set is divided among its classes in proportion to their own counts.
        """
        class_count = len(self.scheme.categories)
        proportions = self.membership[class_count:-1] * (label_counts[:class_count] + 1.0)
        proportions /= proportions.sum(axis=1, keepdims=True)
        totals = label_counts[:class_count] + label_counts[class_count:] @ proportions
        return np.asarray((self.membership[:-1] * totals).max(axis=1))
