"""The loss functions, and the weighting of the segmentation and completion tasks."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.array_types import Array
from models.datasets.label_space import IGNORE_INDEX

MAX_CLASS_WEIGHT = 50.0
MAX_LOVASZ_ROWS = 8192  # Sorting every row would cost more than one level of the U-Net.
LOVASZ_ROWS_PER_SAMPLE = 2048  # Raises that limit for a large batch.
SIGMA_RANGE = (0.2, 5.0)
FIXED_TASK_WEIGHTS = (1.0, 0.8)


def compute_class_weights(class_counts: Array, power: float) -> Tensor:
    weights = (class_counts.max() / class_counts.clip(1)) ** power
    return torch.tensor(weights, dtype=torch.float32).clamp_(max=MAX_CLASS_WEIGHT)


def compute_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the class-weighted mean cross-entropy, or 0 if no row is labelled."""
    total = functional.cross_entropy(
        logits, labels, weights, ignore_index=IGNORE_INDEX, reduction="sum"
    )
    return total / (weights[labels] * (labels != IGNORE_INDEX)).sum().clamp(min=1)


def compute_partial_label_loss(
    logits: Tensor, labels: Tensor, weights: Tensor, membership: Tensor
) -> Tensor:
    """Return the weighted mean of −ln Σ p, with each sum over the classes that a label permits.

    `membership` is that of a `LabelSpace`. For single classes this equals the cross-entropy.
    """
    permitted_logits = logits.masked_fill(~membership[labels], -torch.inf)
    row_losses = logits.logsumexp(1) - permitted_logits.logsumexp(1)
    row_weights = weights[labels] * (labels != IGNORE_INDEX)
    return (row_losses * row_weights).sum() / row_weights.sum().clamp(min=1)


def compute_lovasz_loss(
    logits: Tensor, labels: Tensor, membership: Tensor, max_rows: int = MAX_LOVASZ_ROWS
) -> Tensor:
    """Return the Lovász extension of 1 − IoU (Berman et al.), averaged over present classes.

    A row whose label is a class set counts only as a negative of the classes outside that set.
    """
    rows = (labels != IGNORE_INDEX).nonzero()[:, 0]
    rows = rows[:: len(rows) // max_rows + 1]
    labels = labels[rows]
    class_indices = torch.arange(logits.shape[1], device=labels.device)
    present_classes = (labels == class_indices[:, None]).any(1).nonzero()[:, 0]
    truth = (labels == present_classes[:, None]).float()
    is_negative = ~membership[labels].T.index_select(0, present_classes)
    probabilities = logits.index_select(0, rows).softmax(1).T.index_select(0, present_classes)
    errors = (truth - probabilities).abs() * (truth + is_negative)
    with torch.no_grad():
        order = errors.contiguous().argsort(dim=1, descending=True, stable=True)
        positives, total = truth.gather(1, order), truth.sum(1, keepdim=True)
        jaccard = 1 - (total - positives.cumsum(1)) / (total + (1 - positives).cumsum(1))
        slopes = jaccard.diff(prepend=torch.zeros_like(total))
        weights = torch.empty_like(slopes).scatter_(1, order, slopes)
    return torch.sum(errors * weights) / max(len(present_classes), 1)


class TaskWeights(nn.Module):
    """Computes Σ loss / σ² + 2 ln σ (Kendall et al.), with each σ bounded by `SIGMA_RANGE`."""

    def __init__(self) -> None:
        super().__init__()
        self.raw = nn.Parameter(torch.zeros(2))

    def compute_sigmas(self) -> Tensor:
        low, high = map(math.log, SIGMA_RANGE)
        return (low + (high - low) * self.raw.sigmoid()).exp()

    def forward(self, losses: Tensor) -> Tensor:
        sigmas = self.compute_sigmas()
        return (losses / sigmas**2 + 2 * sigmas.log()).sum()
