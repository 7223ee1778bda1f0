"""Construction of the reconstruction kernels for NVIDIA GPUs."""

from functools import partial

import torch

from models.runtime.triton_launch import require_device
from models.spl.backends.interface import Kernels
from models.spl.backends.triton.field import apply_adam_step, encode_points
from models.spl.backends.triton.renderer import TRITON_PASSES
from models.spl.backends.triton.search import TritonBinReductions
from models.spl.backends.triton.self_check import check_kernels
from models.spl.fields.renderer import compute_depths, compute_losses
from models.spl.sensor.echo_search import search_echoes


def create_triton_kernels(device: torch.device) -> Kernels:
    """Return the Triton kernels for `device`. The other operations use the torch reference."""
    require_device(device)
    return Kernels(
        name="triton",
        device=device,
        chunk_bins=TritonBinReductions.max_batch_bins,
        search_echoes=partial(search_echoes, reductions_type=TritonBinReductions),
        encode_points=encode_points,
        compute_losses=partial(compute_losses, passes=TRITON_PASSES),
        apply_adam_step=apply_adam_step,
        compute_depths=partial(compute_depths, passes=TRITON_PASSES),
    )


def create_checked_kernels(device: torch.device) -> Kernels:
    """Return the Triton kernels for `device`, or raise `EngineError` if the self-check fails."""
    kernels = create_triton_kernels(device)
    check_kernels(kernels, TritonBinReductions, TRITON_PASSES)
    return kernels
