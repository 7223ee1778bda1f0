"""`torch.unique` with a fixed output shape, so that the host never waits for the device."""

import torch
from torch import Tensor

PADDING_KEY = torch.iinfo(torch.int64).max


def find_unique_padded(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted distinct values of `keys` (N,), and the index of each key among them.

    The distinct values are followed by `PADDING_KEY`, up to length N.
    """
    sorted_keys, order = keys.sort()
    ranks = sorted_keys.diff(prepend=sorted_keys[:1]).ne(0).cumsum(0)
    distinct_keys = torch.full_like(keys, PADDING_KEY).scatter_(0, ranks, sorted_keys)
    return distinct_keys, torch.empty_like(ranks).scatter_(0, order, ranks)
