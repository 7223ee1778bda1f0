"""Selection of the reconstruction backend for the runtime options."""

from functools import partial

import torch

from models.runtime.devices import resolve_engine_device
from models.runtime.fallback import Candidate, create_with_fallback
from models.runtime.options import RuntimeOptions
from models.spl.backends.interface import Kernels


def select_kernels(runtime: RuntimeOptions) -> Kernels:
    """Return the kernels of `runtime.engine`, or the fastest ones for the device.

    A server has one engine option for both workers, so an engine that implements only segmentation
    is treated as `auto`.
    """
    device = resolve_engine_device(runtime)
    if runtime.engine == "torch":
        return Kernels(device=device)
    if runtime.engine != "triton" and device.type == "cpu":
        return create_cpu_kernels()
    candidates = [
        Candidate("triton", device, partial(_create_checked_triton_kernels, device)),
        Candidate("torch", device, partial(Kernels, device=device)),
    ]
    return create_with_fallback(candidates, allow_fallback=runtime.engine != "triton")


def create_cpu_kernels() -> Kernels:
    """Return the Numba kernels. They are imported here, because a GPU job does not need them."""
    from models.spl.backends.cpu import field, renderer, search

    return Kernels(
        name="cpu",
        compute_exposure=search.compute_exposure,
        search_echoes=search.search_echoes,
        march_rays=renderer.march_rays,
        encode_points=field.encode_points,
        evaluate_heads=field.evaluate_heads,
        compute_losses=renderer.compute_losses,
        apply_adam_step=field.apply_adam_step,
        compute_depths=renderer.compute_depths,
    )


def _create_checked_triton_kernels(device: torch.device) -> Kernels:
    # Triton is an optional dependency.
    from models.spl.backends.triton.factory import create_checked_kernels

    return create_checked_kernels(device)
