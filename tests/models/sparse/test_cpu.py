"""The cpu engine, compared with the reference engine."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.errors import EngineError
from models.runtime.cpu_features import detect_bf16_mode
from models.runtime.threads import configure_threads
from models.sparse.backends.cpu.engine import CpuEngine
from models.sparse.backends.reference import TorchEngine
from models.sparse.engine import Affine
from models.sparse.voxel_keys import pack_voxel_keys

PRECISIONS = ["fp32"] if detect_bf16_mode() is None else ["fp32", "bf16"]
TOLERANCES = {"fp32": 1e-5, "bf16": 1e-2}


def make_cloud(seed, point_count, extent):
    generator = torch.Generator().manual_seed(seed)
    return (torch.rand(3, point_count, generator=generator) - 0.5) * extent


def run_convolution(engine, position, conv_type, in_widths, out_width, has_norm, has_residual):
    """Return the output in training and in inference, and then the gradient of each argument."""
    plan = engine.build_plan(*pack_voxel_keys([position], 2), 2)
    fine_count, coarse_count = plan.voxel_counts
    kernel_map, offset_count, input_count, output_count = {
        "submanifold": (plan.submanifold[0], 27, fine_count, fine_count),
        "downsample": (plan.downsample[0], 8, fine_count, coarse_count),
        "upsample": (plan.upsample[0], 8, coarse_count, fine_count),
        "pointwise": (None, 1, fine_count, fine_count),
    }[conv_type]
    generator, leaves, in_width = torch.Generator().manual_seed(1), [], sum(in_widths)

    def sample_leaf(*shape):
        leaves.append(torch.randn(*shape, generator=generator, requires_grad=True))
        return leaves[-1]

    arguments = (
        [sample_leaf(input_count, width) for width in in_widths],
        sample_leaf(offset_count, in_width, out_width),
        kernel_map,
        Affine(sample_leaf(in_width), sample_leaf(in_width)) if has_norm else None,
        sample_leaf(output_count, out_width) if has_residual else None,
    )
    y = engine.convolve(*arguments)
    with torch.no_grad():
        inference_y = engine.convolve(*arguments)
    grad_y = torch.randn(y.shape, generator=generator)
    return y, inference_y, *torch.autograd.grad(y, leaves, grad_y)


def assert_all_close(actual_tensors, expected_tensors, tolerance):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-6


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("conv_type", ["submanifold", "downsample", "upsample", "pointwise"])
@given(
    seed=st.integers(0, 99),
    point_count=st.sampled_from([1, 2, 9, 70, 700]),
    extent=st.sampled_from([3, 12, 40]),
    in_widths=st.lists(st.sampled_from([16, 32, 48, 80]), min_size=1, max_size=2),
    out_width=st.sampled_from([16, 32, 48, 64, 112]),
    has_norm=st.booleans(),
    has_residual=st.booleans(),
)
def test_outputs_and_gradients_match(precision, conv_type, seed, point_count, extent, **layer):
    position = make_cloud(seed, point_count, extent)
    actual = run_convolution(CpuEngine(precision), position, conv_type, **layer)
    expected = run_convolution(TorchEngine(), position, conv_type, **layer)
    assert_all_close(actual, expected, TOLERANCES[precision])


@pytest.mark.parametrize("channel_count", [1, 5, 16, 19])
def test_stem_accepts_any_channel_count_and_computes_in_fp32(channel_count):
    layer = make_cloud(0, 500, 12), "submanifold", [channel_count], 32, False, False
    actual, expected = (run_convolution(engine, *layer) for engine in (CpuEngine(), TorchEngine()))
    assert_all_close(actual, expected, 1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_results_are_bitwise_independent_of_the_thread_count(precision):
    layer = make_cloud(0, 30_000, 50), "submanifold", [16, 16], 16, True, True
    results = []
    for thread_count in (1, 2):
        configure_threads(thread_count)
        results.append(run_convolution(CpuEngine(precision), *layer))
    configure_threads()
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))
    assert_all_close(results[0], run_convolution(TorchEngine(), *layer), TOLERANCES[precision])


@given(
    seed=st.integers(0, 99), extent=st.sampled_from([2, 30, 300, 1e6]), batch_size=st.integers(1, 3)
)
def test_plan_has_the_same_pairs_as_the_reference(seed, extent, batch_size):
    clouds = [make_cloud(seed + index, 200, extent) for index in range(batch_size)]
    keys, layout = pack_voxel_keys([torch.cat([cloud, cloud + 1], dim=1) for cloud in clouds], 4)
    actual = CpuEngine().build_plan(keys, layout, 4)
    expected = TorchEngine().build_plan(keys, layout, 4)
    assert actual.voxel_counts == expected.voxel_counts
    assert torch.equal(actual.point_to_voxel, expected.point_to_voxel)
    for lists, table in zip(
        actual.submanifold + actual.downsample + actual.upsample,
        expected.submanifold + expected.downsample + expected.upsample,
        strict=True,
    ):
        for k, expected_rows in enumerate(table.pairs):
            starts = lists.input_starts[k], lists.output_starts[k]
            for start, rows in zip(starts, expected_rows, strict=True):
                assert lists.rows[start : start + lists.pair_counts[k]].tolist() == rows.tolist()


@pytest.mark.parametrize("row_count", [1, 127, 1000])
def test_moments_are_accurate_with_a_large_mean(row_count):
    x = torch.randn(row_count, 32, generator=torch.Generator().manual_seed(0)) + 100
    x.requires_grad_()
    results = []
    for engine in (CpuEngine(), TorchEngine()):
        mean, variance = engine.compute_moments(x)
        results.append([mean, variance, *torch.autograd.grad((mean + 3 * variance).sum(), x)])
    assert_all_close(*results, 1e-4)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_modifying_a_frozen_weight_invalidates_its_packed_copy(precision):
    engine, inputs, weight = CpuEngine(precision), [torch.ones(2, 16)] * 2, torch.ones(1, 32, 16)
    with torch.no_grad():
        assert (engine.convolve(inputs, weight, None) == 32).all()
        weight.detach().mul_(2)  # A state dict's tensors are detached in the same way.
        assert (engine.convolve(inputs, weight, None) == 64).all()


def test_unsupported_precision_and_width_are_rejected():
    with pytest.raises(EngineError, match="fp16"):
        CpuEngine("fp16")
    with pytest.raises(EngineError, match="multiples of 16"):
        CpuEngine().convolve([torch.ones(2, 16)], torch.ones(1, 16, 8), None)
