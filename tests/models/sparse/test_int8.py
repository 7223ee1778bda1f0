"""The cpu engine in int8, compared with the same quantisation in torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.errors import EngineError
from models.runtime.cpu_features import HAS_INT8
from models.runtime.options import RuntimeOptions
from models.sparse.backends.cpu.engine import CpuEngine
from models.sparse.backends.reference import TorchEngine
from models.sparse.engine import Affine
from models.sparse.registry import create_training_engine, select_engine
from models.sparse.voxel_keys import pack_voxel_keys

pytestmark = pytest.mark.skipif(not HAS_INT8, reason="this processor does not support int8")


@pytest.fixture(autouse=True, scope="module")
def no_grad():
    with torch.no_grad():
        yield


def make_identity_norm(channel_count):
    return Affine(torch.ones(channel_count), torch.zeros(channel_count))


def sample_levels(generator, low, *shape):
    """Return values that int8 represents exactly, with a different scale for each axis-1 slice."""
    levels = torch.randint(low, 128, shape, generator=generator).float()
    levels[:, 0] = 127
    return levels * (0.1 + torch.rand(levels[:, :1].shape, generator=generator))


@given(
    seed=st.integers(0, 99),
    point_count=st.sampled_from([1, 5, 70, 700]),
    in_widths=st.lists(st.sampled_from([16, 32, 80]), min_size=1, max_size=3),
    out_width=st.sampled_from([16, 32, 48, 64, 112]),
)
def test_representable_operands_give_the_fp32_result(seed, point_count, in_widths, out_width):
    generator = torch.Generator().manual_seed(seed)
    keys, layout = pack_voxel_keys([torch.rand(3, point_count, generator=generator) * 9], 1)
    row_count, in_width = len(keys.unique()), sum(in_widths)
    inputs = sample_levels(generator, -50, row_count, in_width).split(in_widths, dim=1)
    weight = sample_levels(generator, -127, 27, in_width, out_width)
    residual = torch.randn(row_count, out_width, generator=generator) * 1e4
    actual, expected = (
        engine.convolve(
            inputs,
            weight,
            engine.build_plan(keys, layout, 1).submanifold[0],
            make_identity_norm(in_width),
            residual,
        )
        for engine in (CpuEngine("int8"), TorchEngine())
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max())


@pytest.mark.parametrize("sign", [1, -1])
def test_largest_levels_do_not_saturate(sign):
    x, weight = torch.ones(3, 256), torch.full((1, 256, 16), float(sign))
    y = CpuEngine("int8").convolve([x], weight, None, make_identity_norm(256))
    torch.testing.assert_close(y, torch.full((3, 16), 256.0 * sign))


def test_extreme_row_affects_no_other_row():
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(8, 32, generator=generator), torch.randn(1, 32, 16, generator=generator)
    weight[:, :, 0] = 0
    engine, norm = CpuEngine("int8"), make_identity_norm(32)
    expected = engine.convolve([x], weight, None, norm)
    x[0], x[1, 3], x[2, 20], x[3, 5] = -1, torch.nan, -torch.nan, 1e30
    actual = engine.convolve([x], weight, None, norm)
    assert (actual[0] == 0).all() and actual[1:3].isnan().all() and actual[3].isfinite().all()
    assert torch.equal(actual[4:], expected[4:]) and (actual[4:, 0] == 0).all()


def test_int8_selects_the_cpu_engine_and_is_only_for_inference():
    engine = select_engine(RuntimeOptions(precision="int8"), lambda engine: engine)
    assert (engine.name, engine.precision) == ("cpu", "int8")
    with pytest.raises(EngineError, match="torch engine does not support precision int8"):
        select_engine(RuntimeOptions("torch", "int8"), lambda engine: engine)
    with pytest.raises(EngineError, match="only for inference"):
        create_training_engine(RuntimeOptions(precision="int8"))
