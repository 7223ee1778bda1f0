"""The height features against their reference implementation."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.js3c.height_features import compute_height_features, compute_reference_height_features


@given(st.integers(0, 999), st.integers(1, 400), st.sampled_from([3, 40, 3000]))
def test_kernel_matches_the_reference(seed, count, deviation):
    centres = torch.tensor(np.random.default_rng(seed).normal(0, deviation, (3, count))).float()
    torch.testing.assert_close(
        compute_height_features(centres),
        compute_reference_height_features(centres),
        atol=1e-3,
        rtol=0,
    )


def test_features_do_not_depend_on_the_origin():
    centres = torch.tensor(np.random.default_rng(0).integers(-400, 400, (3, 2000)) / 8).float()
    translated = centres + torch.tensor([[-640], [64], [17.5]])
    torch.testing.assert_close(
        compute_height_features(translated), compute_height_features(centres)
    )
