import numpy as np
import pytest
import torch

from models.sparse.engine import Affine
from models.sparse.neighbour_tables import build_table_plan
from models.sparse.voxel_keys import pack_voxel_keys
from tests.gpu.support.layers import LAYERS, assert_matches_reference, make_slab, run_layer

pytest.importorskip("triton")

from models.sparse.backends.triton.engine import TritonEngine


def convert_to_table(gather_map, offset_count):
    """Return a gather map as the reference's (offsets, rows) table of input rows."""
    start, end = gather_map.segment_starts[gather_map.segment :][:2].tolist()
    cells, masks = gather_map.cell_order[start:end].cpu(), gather_map.sort_keys[start:end].cpu()
    assert (masks.diff() >= 0).all()
    offset = torch.arange(offset_count)[:, None]
    columns = gather_map.first_column + offset * gather_map.column_step
    input_rows = gather_map.table.cpu()[cells, columns]
    table = torch.full((offset_count, end - start), -2, dtype=torch.int32)
    table[:, cells - start] = torch.where(masks >> offset & 1 == 1, input_rows, -1)
    return table


CLOUDS = {
    "one point": [torch.zeros(3, 1)],
    "a full cube": [torch.cartesian_prod(*[torch.arange(-2.0, 2)] * 3).T],
    "a batch": [make_slab(90), make_slab(90), make_slab(1, seed=1)],
    "keys of over 60 bits": [torch.cat([make_slab(40), make_slab(40, seed=1) + 900_000], dim=1)],
    "far outliers": [torch.cat([make_slab(40), torch.eye(3) * 1e20, torch.eye(3) * -1e9], dim=1)],
}


@pytest.mark.parametrize("depth", [1, 7])
@pytest.mark.parametrize("name", CLOUDS)
@pytest.mark.parametrize("static", [False, True])
def test_plan_equals_reference(device, gpu_blocks, name, depth, static):
    keys, layout = pack_voxel_keys(CLOUDS[name], depth)
    expected = build_table_plan(keys, layout, depth)
    engine = TritonEngine("fp32", device)
    build_plan = engine.build_static_plan if static else engine.build_plan
    plan = build_plan(keys.to(device), layout, depth)
    assert plan.voxel_counts == ([len(keys)] * depth if static else expected.voxel_counts)
    assert torch.equal(plan.point_to_voxel.cpu(), expected.point_to_voxel)
    for field, offset_count in ("submanifold", 27), ("downsample", 8), ("upsample", 8):
        for kernel_map, table in zip(getattr(plan, field), getattr(expected, field), strict=True):
            assert torch.equal(convert_to_table(kernel_map.forward, offset_count), table.input_rows)


@pytest.mark.parametrize("name", LAYERS)
def test_layer_and_gradients_match_reference(device, gpu_blocks, name):
    assert_matches_reference(TritonEngine("fp32", device), LAYERS[name], [make_slab(90)], 1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["block", "up", "shortcut"])
def test_half_precision_is_close(device, gpu_blocks, name, precision):
    assert_matches_reference(TritonEngine(precision, device), LAYERS[name], [make_slab(90)], 1e-2)


def test_weight_gradient_with_several_splits_matches_reference(device, gpu_blocks):
    layer = ("upsample", (16,), 16, True, False)
    assert_matches_reference(TritonEngine("fp32", device), layer, [make_slab(700, side=40)], 1e-5)


def test_gradients_below_float16_range_do_not_underflow(device):
    engine = TritonEngine("fp16", device)
    x, weight = (torch.ones(shape, device=device) for shape in ((4, 16), (1, 16, 16)))
    (engine.convolve([x.requires_grad_()], weight.requires_grad_(), None).sum() * 2**-40).backward()
    assert (x.grad == 16 * 2**-40).all()
    assert (weight.grad == 4 * 2**-40).all()


def test_relu_propagates_nan(device):
    x, ones = torch.ones(2, 16, device=device), torch.ones(16, device=device)
    x[0, 0] = torch.nan
    y = TritonEngine("fp32", device).convolve([x], ones.expand(1, 16, 16), None, Affine(ones, ones))
    assert y[0].isnan().all()
    assert (y[1] == 32).all()


def test_result_is_independent_of_batch(device, gpu_blocks, monkeypatch):
    # The interpreter multiplies with BLAS, which rounds a row according to its index in the tile.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[..., None] * b).sum(1, dtype=dtype))
    engine = TritonEngine("bf16", device)
    weight, x = torch.randn(27, 16, 16, device=device), torch.randn(200, 16, device=device)

    def convolve_clouds(clouds):
        plan = engine.build_plan(*pack_voxel_keys([cloud.to(device) for cloud in clouds], 1), 1)
        return engine.convolve([x[: plan.voxel_counts[0]]], weight, plan.submanifold[0])

    unbatched = convolve_clouds([make_slab(50)])
    assert torch.equal(
        convolve_clouds([make_slab(50), make_slab(100, seed=1)])[: len(unbatched)], unbatched
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", LAYERS)
def test_large_layer_matches_reference_and_is_deterministic(device, name, precision):
    engine, clouds = TritonEngine(precision, device), [make_slab(100_000, side=300)]
    assert_matches_reference(engine, LAYERS[name], clouds, 1e-4 if precision == "fp32" else 1e-2)
    first, second = (run_layer(engine, LAYERS[name], clouds) for _ in range(2))
    assert all(map(torch.equal, first, second))
