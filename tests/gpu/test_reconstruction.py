"""The Triton reconstruction kernels, individually and in a complete job."""

from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch

from models.errors import EngineError, LimitError
from models.runtime.options import RuntimeOptions
from models.spl.backends.interface import Kernels
from models.spl.backends.registry import select_kernels
from models.spl.capture.reader import open_capture
from models.spl.fields import renderer
from models.spl.fields.occupancy_grid import RaySamples
from models.spl.job import DirectoryCheckpointStore, JobPaused
from models.spl.reconstruction import reconstruct_scene
from models.spl.sensor import echo_search
from models.spl.settings import ReconstructionSettings
from models.spl.simulate.screen import SimulationConfig, write_simulation

pytest.importorskip("triton")

from models.spl.backends.triton import field as triton_field
from models.spl.backends.triton.factory import create_triton_kernels
from models.spl.backends.triton.renderer import TRITON_PASSES
from models.spl.backends.triton.search import TritonBinReductions
from models.spl.backends.triton.self_check import evaluate_kernels
from tests.gpu.support.fake_cuda import emulate_cuda

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def assert_close(actual, expected, tolerance, quantity=""):
    max_magnitude = float(expected.detach().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(
        actual.cpu(),
        expected,
        rtol=0,
        atol=tolerance * max_magnitude,
        msg=lambda text: f"{quantity}: {text}",
    )


@pytest.mark.parametrize(
    ("ray_count", "bin_count"), [(1, 5), (6, 97), pytest.param(300, 672, marks=needs_gpu)]
)
def test_kernels_and_gradients_match_reference(device, gpu_blocks, ray_count, bin_count):
    results = evaluate_kernels(
        create_triton_kernels(device), TritonBinReductions, TRITON_PASSES, ray_count, bin_count
    )
    references = evaluate_kernels(
        Kernels(), echo_search.BinReductions, renderer.REFERENCE_PASSES, ray_count, bin_count
    )
    for (quantity, actual), (_, expected) in zip(results, references, strict=True):
        assert_close(actual, expected, 2e-5, quantity)


@pytest.mark.parametrize("grad_scale", [0, 1e-12, 1e12])
def test_fixed_point_gradients_neither_underflow_nor_overflow(device, grad_scale):
    table = torch.zeros(1, 8, 2, device=device, requires_grad=True)
    points, scales = torch.zeros(3, 1000, device=device), torch.ones(1, device=device)
    (triton_field.encode_points(points, table, scales).sum() * grad_scale).backward()
    assert table.grad[0, 0].tolist() == pytest.approx([1000 * grad_scale] * 2, rel=1e-5, abs=0)
    assert not table.grad[0, 1:].any()


@pytest.fixture(scope="module")
def capture_path(tmp_path_factory):
    return write_simulation(
        tmp_path_factory.mktemp("screen"), SimulationConfig(1, 1, 8, 10, 100)
    ).capture


def reconstruct_file(path, kernels, steps=8):
    with open_capture(path) as capture:
        return reconstruct_scene(capture, ReconstructionSettings(steps=steps), kernels)


@pytest.fixture(scope="module")
def reference_scene(capture_path):
    return reconstruct_file(capture_path, Kernels())


def test_gpu_reconstruction_matches_cpu_reference(capture_path, reference_scene):
    with emulate_cuda():
        kernels = select_kernels(RuntimeOptions(device="cuda"))
        scene = reconstruct_file(capture_path, kernels)
        losses = scene.trainer.mean_losses.cpu()
    assert (kernels.name, kernels.device.type) == ("triton", "cuda")
    actual, expected = (result.observations.echoes.position for result in (scene, reference_scene))
    assert np.isfinite(expected[..., 1]).sum() > 10
    assert np.isclose(actual, expected, rtol=0, atol=0.02, equal_nan=True).mean() > 0.98
    assert_close(losses, reference_scene.trainer.mean_losses, 0.02)
    for layer in "foreground", "hidden":
        actual, expected = (getattr(result.layers, layer) for result in (scene, reference_scene))
        assert np.isfinite(expected).mean() > 0.3
        assert np.isclose(actual, expected, rtol=0, atol=0.03, equal_nan=True).mean() > 0.9


@pytest.mark.parametrize("max_range", [0, torch.inf])
def test_losses_and_depths_of_capture_rays_match_reference(device, reference_scene, max_range):
    trainer = reference_scene.trainer
    ray_count = len(reference_scene.trainer.sampler.training_indices)
    batch = trainer.sampler.create_batch(
        trainer.sampler.training_indices, torch.zeros(ray_count, 2)
    )
    limits = torch.full((ray_count,), 0.5), torch.full((ray_count,), max_range)
    samples = Kernels().march_rays(trainer.occupancy, batch.origins, batch.directions, *limits)

    def render_batch(kernels):
        device_samples = RaySamples(*(tensor.to(kernels.device) for tensor in samples))
        device_batch = renderer.RayBatch(*(tensor.to(kernels.device) for tensor in batch))
        outputs = trainer.field.to(kernels.device)(
            device_samples.points, kernels.encode_points
        ).detach()
        depths = kernels.compute_depths(outputs, device_samples, (0.5, 0.5)).nan_to_num()
        return *kernels.compute_losses(
            outputs, device_samples, device_batch, trainer.loss_config
        ), depths

    for actual, expected in zip(
        render_batch(create_triton_kernels(device)), render_batch(Kernels()), strict=True
    ):
        assert_close(actual, expected, 1e-4)


def test_failed_self_check_falls_back_for_auto_and_raises_for_triton(monkeypatch, caplog):
    compute_rate = TritonBinReductions.compute_rate
    monkeypatch.setattr(
        TritonBinReductions, "compute_rate", lambda *arguments: compute_rate(*arguments) * 1.001
    )
    with emulate_cuda():
        kernels = select_kernels(RuntimeOptions())
        with pytest.raises(EngineError, match="self-check: the echo search differs"):
            select_kernels(RuntimeOptions("triton"))
    assert (kernels.name, kernels.device.type) == ("torch", "cuda")
    assert "the triton engine failed" in caplog.text


@needs_gpu
def test_training_is_bit_reproducible(device, tmp_path):
    path = write_simulation(tmp_path, SimulationConfig.from_preset("tiny")).capture
    first, second = (
        reconstruct_file(path, create_triton_kernels(device), 50).trainer.state for _ in range(2)
    )
    assert all(map(torch.equal, first, second))


@pytest.fixture
def pipeline():
    for package in "PIL", "plyfile", "safetensors":
        pytest.importorskip(package)
    return import_module("models.spl.pipeline")


def test_gpu_job_resumes_and_writes_result_files(pipeline, capture_path, tmp_path):
    steps, checkpoints = [0], DirectoryCheckpointStore(tmp_path)
    options = {"checkpoints": checkpoints, "runtime": RuntimeOptions("torch", device="cuda")}
    run_job = partial(
        pipeline.reconstruct_capture,
        capture_path,
        tmp_path,
        ReconstructionSettings(steps=4),
        **options,
    )
    with emulate_cuda():
        with pytest.raises(JobPaused):
            run_job(
                progress=lambda progress: steps.append(progress.step), pause=lambda: steps[-1] == 2
            )
        result = run_job()
    assert result.resumed_from_step == 2
    assert all((tmp_path / name).stat().st_size for name in result.files)


def test_out_of_memory_raises_limit_error(pipeline, capture_path, tmp_path, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(
        pipeline, "select_kernels", lambda _: Kernels(search_echoes=raise_out_of_memory)
    )
    with pytest.raises(LimitError, match="free memory"):
        pipeline.reconstruct_capture(capture_path, tmp_path)
