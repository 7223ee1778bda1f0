"""The comparison of a self-check."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.errors import EngineError
from models.runtime.tolerance import require_close

compare_tensors = partial(require_close, tolerance=1e-3, engine_name="cpu", quantity="the sum")


@given(scale=st.floats(1e-20, 1e20), index=st.integers(0, 2), sign=st.sampled_from([-1, 1]))
def test_tolerance_is_relative_to_the_largest_magnitude(scale, index, sign):
    expected = torch.tensor([0.0, 0.5, -1.0]) * scale
    error = torch.eye(3)[index] * sign * scale * 1e-3
    compare_tensors(expected + 0.9 * error, expected)
    with pytest.raises(EngineError, match=r"cpu engine .* the sum differs"):
        compare_tensors(expected + 1.1 * error, expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_result_fails(value):
    with pytest.raises(EngineError, match="self-check"):
        compare_tensors(torch.tensor([1.0, value]), torch.ones(2))
