"""The static pass on any machine, and its replay as a CUDA graph on a GPU."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

from models.js3c.voxelisation import convert_to_voxel_units
from models.runtime.options import RuntimeOptions
from models.segmentation import cuda_graphs
from models.segmentation.runner import create_runner
from models.segmentation.segmenter import Segmenter
from models.segmentation.static_pass import run_static_pass
from tests.gpu.support.small_model import make_request, make_small_model

pytest.importorskip("triton")

from tests.gpu.support.fake_cuda import emulate_cuda

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def runner():
    with emulate_cuda():
        return create_runner(make_small_model(), RuntimeOptions("triton", "fp32", "cuda"))


def upload_padded(request, runner, padding_count):
    position = convert_to_voxel_units(request.xyz, runner.manifest.architecture.voxels_per_metre)
    position = torch.nn.functional.pad(position, (0, padding_count), value=torch.nan).to("cuda")
    if request.intensity is None:
        return position, None
    return position, torch.from_numpy(np.pad(request.intensity, (0, padding_count))).to("cuda")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes on undefined rows.
@pytest.mark.parametrize(
    ("point_count", "padding_count", "votes", "intensity"),
    [(300, 84, 1, True), (200, 0, 3, False), (1, 15, 2, True)],
)
@torch.no_grad()
def test_static_pass_matches_reference_without_waiting(
    runner, point_count, padding_count, votes, intensity
):
    request = make_request(point_count, votes, intensity=intensity)
    reference = Segmenter(make_small_model(), RuntimeOptions("torch", device="cpu"))
    (expected,) = reference.predict_batch([request])
    with emulate_cuda() as counts:
        inputs = upload_padded(request, runner, padding_count)
        if counts is not None:  # Only the emulated device counts synchronisations here.
            counts.synchronisations.clear()
        output = run_static_pass(runner, *inputs, votes)
        assert counts is None or counts.synchronisations.total() == 0
        assert not output.out_of_range
        logits = output.scores.gather_logits().cpu()[:point_count]
    np.testing.assert_allclose(logits, expected.logits, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("outlier", [(1e6, 0, 0), (0, -1e30, 0), (0, 0, 2000)])
@torch.no_grad()
def test_static_pass_reports_coordinates_beyond_its_keys(runner, outlier):
    request = make_request(20)
    request.xyz[0] = outlier
    with emulate_cuda():
        assert run_static_pass(runner, *upload_padded(request, runner, 4), 1).out_of_range


def test_capacity_adds_less_than_half():
    for point_count in [1, 2**14, 2**14 + 1, 24_576, 24_577, 124_668, 2**17, 2**17 + 1]:
        capacity = cuda_graphs.choose_capacity(point_count)
        assert point_count <= capacity <= max(1.5 * point_count, cuda_graphs.MIN_CAPACITY)


@needs_gpu
def test_replays_equal_eager_results_after_reuse_and_eviction(monkeypatch, caplog):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPH_COUNT", 3)
    model, runtime = make_small_model((16, 32, 48)), RuntimeOptions("triton")
    segmenter, eager = Segmenter(model, runtime), Segmenter(model, runtime, use_cuda_graphs=False)
    scattered = replace(make_request(50), xyz=make_request(50).xyz * 1e12)
    requests = [
        make_request(30_000),
        make_request(25_000, seed=1),
        make_request(100_000, votes=3),
        make_request(0),
        make_request(200, 2, intensity=False),
        scattered,
    ] * 2
    results = zip(segmenter.predict_batch(requests), eager.predict_batch(requests), strict=True)
    for actual, expected in results:
        np.testing.assert_array_equal(actual.logits, expected.logits)
        np.testing.assert_array_equal(actual.labels, expected.labels)
        np.testing.assert_allclose(actual.confidence, expected.confidence, rtol=1e-6)
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


@needs_gpu
def test_request_is_one_launch_and_one_synchronisation():
    segmenter, request = Segmenter(make_small_model()), make_request(1000)
    with torch.profiler.profile(acc_events=True) as profile:
        segmenter.predict(request.xyz, request.intensity, 1)
    calls = [event.name for event in profile.events()]
    assert sum("GraphLaunch" in name or "LaunchKernel" in name for name in calls) == 1
    assert sum("StreamSynchronize" in name for name in calls) == 1


@needs_gpu
def test_failed_capture_falls_back_to_eager_path(monkeypatch, caplog):
    def fail_capture(*arguments, **options):
        raise RuntimeError("injected capture failure")

    monkeypatch.setattr(torch.cuda, "graph", fail_capture)
    (prediction,) = Segmenter(make_small_model()).predict_batch([make_request(100)])
    assert len(prediction.labels) == 100
    assert "injected capture failure" in caplog.text
