"""The losses and the optimiser against their definitions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.training.losses import (
    SIGMA_RANGE,
    TaskWeights,
    compute_class_weights,
    compute_cross_entropy,
    compute_lovasz_loss,
    compute_partial_label_loss,
)
from models.training.optimisers import compute_whitening_matrices
from tests.models.training.runs import create_run, load_batch


def test_the_completion_loss_reaches_the_segmentation_network(dataset, voxel_root, tmp_path):
    training_run = create_run(
        dataset, tmp_path, voxel_root=voxel_root, completion=True, completion_crop=32
    )
    model, engine = training_run.trainer.model, training_run.trainer.engine
    batch = load_batch(training_run, 0)
    output, point_rows = model.segment_inputs(engine, batch.split_inputs())
    model.compute_completion_loss(engine, batch, output, point_rows).backward()
    assert model.segmentation.stem.weight.grad.abs().max() > 0


@given(st.lists(st.tuples(st.integers(-1, 2), st.integers(0, 2)), min_size=1))
def test_lovasz_of_one_hot_predictions_is_one_minus_iou(pairs):
    truth, predicted = torch.tensor(pairs).T
    valid_pairs = [pair for pair in pairs if pair[0] >= 0]
    class_losses = [
        1 - valid_pairs.count((c, c)) / sum(c in pair for pair in valid_pairs)
        for c in dict(valid_pairs)
    ]
    actual = compute_lovasz_loss(
        99 * torch.eye(3)[predicted], truth, torch.eye(3, dtype=torch.bool)
    )
    assert float(actual) == pytest.approx(sum(class_losses) / max(len(class_losses), 1), abs=1e-5)


def test_cross_entropy_is_the_weighted_mean_and_is_zero_without_labels():
    weights = compute_class_weights(np.array([8000, 1000, 8]), 1 / 3)
    assert weights.tolist() == pytest.approx([1, 2, 10])
    logits, labels = torch.arange(12.0).view(4, 3).sin(), torch.tensor([0, 2, -1, 1])
    expected = torch.nn.functional.cross_entropy(logits, labels, weights, ignore_index=-1)
    torch.testing.assert_close(compute_cross_entropy(logits, labels, weights), expected)
    assert compute_cross_entropy(logits, torch.full((4,), -1), weights) == 0


def test_task_weights_stay_bounded():
    weights = TaskWeights()
    assert weights(torch.tensor([1.0, 2.0])).item() == pytest.approx(3, abs=1e-5)
    weights.raw.data = torch.tensor([-1e4, 1e4])
    assert weights.compute_sigmas().tolist() == pytest.approx(SIGMA_RANGE)


def test_muon_equalises_singular_values():
    torch.manual_seed(0)
    matrices = [torch.randn(rows, 16) * torch.logspace(-1.5, 0, 16) * rows for rows in (200, 900)]
    for matrix, whitening in zip(matrices, compute_whitening_matrices(matrices), strict=True):
        values = torch.linalg.svdvals(matrix @ whitening)
        assert values.min() > 0.6 and values.max() < 1.25


def test_a_class_set_is_penalised_only_for_probability_outside_it():
    membership = torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 1, 1]]).bool()
    logits, weights = torch.arange(12.0).view(4, 3).sin(), torch.tensor([1.0, 2, 3, 4])
    labels = torch.tensor([0, 2, -1, 1])
    actual = compute_partial_label_loss(logits, labels, weights, membership)
    torch.testing.assert_close(actual, compute_cross_entropy(logits, labels, weights[:3]))
    actual = compute_partial_label_loss(logits[:1], torch.tensor([3]), weights, membership)
    torch.testing.assert_close(actual, -logits[0].softmax(0)[:2].sum().log())

    labels = torch.tensor([0, 2, 3])
    for predicted, expected in (([0, 2, 0], 0), ([0, 2, 1], 0), ([0, 2, 2], 0.25)):
        loss = compute_lovasz_loss(99 * torch.eye(3)[predicted], labels, membership)
        assert float(loss) == pytest.approx(expected, abs=1e-5)
