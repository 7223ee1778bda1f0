"""The CPU's reduction of logits, compared with torch in float64."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from models.segmentation.tta import combine_votes


def classify_logits(logits):
    scores = combine_votes(iter([(logits, torch.arange(len(logits)))]), 1)
    return scores.labels, scores.confidence


@given(
    row_count=st.sampled_from([1, 7, 256, 700]),
    class_count=st.sampled_from([1, 2, 19, 200]),
    scale=st.sampled_from([0.0, 0.1, 3.0, 100.0, 1e30]),
)
def test_labels_and_confidence_match_softmax(row_count, class_count, scale):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(row_count, class_count, generator=generator) * scale
    labels, confidence = classify_logits(logits)
    assert torch.equal(labels.long(), logits.argmax(1))
    expected = logits.double().softmax(1).amax(1).float()
    torch.testing.assert_close(confidence, expected, rtol=2e-6, atol=0)
    # A row's result is bitwise independent of its position in a block.
    assert torch.equal(classify_logits(logits.flip(0))[1].flip(0), confidence)


def test_nan_logit_gives_nan_confidence_in_its_own_row():
    _, confidence = classify_logits(torch.tensor([[0, torch.nan], [torch.nan, 0], [0, 0]]))
    assert confidence[:2].isnan().all() and confidence[2] == 0.5
