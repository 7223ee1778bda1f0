"""The batching of votes and requests, and the retries when a batch runs out of memory."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from models.errors import LimitError
from models.runtime.options import RuntimeOptions
from models.segmentation.segmenter import Segmenter
from tests.gpu.support.small_model import make_request, make_small_model

pytest.importorskip("triton")

REQUESTS = [
    make_request(300, votes=5),
    make_request(0),
    make_request(1, seed=1),
    make_request(200, votes=2, seed=2, intensity=False),
]


@pytest.fixture(scope="module")
def segmenter():
    return Segmenter(make_small_model(), RuntimeOptions("triton", "fp32"), use_cuda_graphs=False)


@pytest.fixture(scope="module")
def reference():
    return Segmenter(make_small_model(), RuntimeOptions("torch", "fp32", "cpu"))


def assert_logits_match(predictions, requests, reference):
    for actual, expected in zip(predictions, reference.predict_batch(requests), strict=True):
        np.testing.assert_allclose(actual.logits, expected.logits, rtol=0, atol=1e-3)


def record_batch_sizes(monkeypatch, engine, max_points=np.inf):
    """Return a list of each batch's point count. A batch over `max_points` runs out of memory."""
    original_build_plan, point_counts, failed_keys = engine.build_plan, [], []

    def build_plan(keys, *args):
        assert all(ref() is None for ref in failed_keys), "a failed batch is still referenced"
        point_counts.append(len(keys))
        if len(keys) > max_points:
            failed_keys.append(weakref.ref(keys))
            raise torch.OutOfMemoryError
        return original_build_plan(keys, *args)

    monkeypatch.setattr(engine, "build_plan", build_plan)
    return point_counts


def test_all_votes_of_all_requests_form_one_batch(segmenter, reference, monkeypatch):
    point_counts = record_batch_sizes(monkeypatch, segmenter.engine)
    assert_logits_match(segmenter.predict_batch(REQUESTS), REQUESTS, reference)
    assert point_counts == [1901]


def test_batch_that_runs_out_of_memory_is_split(segmenter, reference, monkeypatch):
    point_counts = record_batch_sizes(monkeypatch, segmenter.engine, max_points=700)
    assert_logits_match(segmenter.predict_batch(REQUESTS), REQUESTS, reference)
    assert point_counts == [1901, 1500, 600, 600, 300, 1, 400]


def test_oversized_cloud_fails_only_its_own_request(segmenter, reference, monkeypatch):
    record_batch_sizes(monkeypatch, segmenter.engine, max_points=100)
    error, *predictions = segmenter.predict_batch(REQUESTS[:3])
    assert isinstance(error, LimitError)
    assert "300 points" in str(error)
    assert_logits_match(predictions, REQUESTS[1:3], reference)
    with pytest.raises(LimitError, match="free memory"):
        segmenter.predict(REQUESTS[0].xyz, None)


def test_cloud_with_a_huge_extent_does_not_affect_its_batch(segmenter, reference):
    scattered = replace(make_request(50), xyz=make_request(50).xyz * 1e12)
    requests = [make_request(100), scattered, make_request(100, seed=1)]
    assert_logits_match(segmenter.predict_batch(requests)[::2], requests[::2], reference)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_prediction_is_bitwise_independent_of_its_batch():
    segmenter = Segmenter(make_small_model((16, 32, 48, 64)), RuntimeOptions("triton"))
    requests = [make_request(100_000, votes=3), *REQUESTS]
    for request, batched in zip(requests, segmenter.predict_batch(requests), strict=True):
        (separate,) = segmenter.predict_batch([request])
        assert separate.logits.tobytes() == batched.logits.tobytes()
        assert separate.confidence.tobytes() == batched.confidence.tobytes()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_segmenter_recovers_from_a_real_out_of_memory_error(segmenter, reference):
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties(segmenter.engine.device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**27) / total_bytes)
    try:
        error, *predictions = segmenter.predict_batch([make_request(3_000_000), *REQUESTS])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert isinstance(error, LimitError)
    assert_logits_match(predictions, REQUESTS, reference)
