"""Device checks, block sizes and kernel launches for all Triton backends."""

from typing import Any

import torch
import triton

from models.errors import EngineError

# Triton reads TRITON_INTERPRET on import. If it is set, kernels run as NumPy code.
INTERPRETED: bool = triton.knobs.runtime.interpret
# The interpreter has a high overhead for each program instance, so it gets fewer, larger blocks.
LARGE_BLOCKS = INTERPRETED


def require_device(device: torch.device) -> None:
    """Raise `EngineError` unless Triton kernels can run on `device`."""
    if device.type != "cuda" and not INTERPRETED:
        raise EngineError(
            f"the triton engine needs an NVIDIA GPU, and the device is {device}: choose another "
            "engine, or set TRITON_INTERPRET=1 to run the kernels in Triton's slow CPU interpreter"
        )


def choose_block_rows(row_count: int, gpu_rows: int, max_interpreter_rows: int) -> int:
    """Return the number of rows for one program instance.

    On a GPU it is always `gpu_rows`, because each distinct block size compiles another kernel.
    """
    if not LARGE_BLOCKS:
        return gpu_rows
    return min(max_interpreter_rows, max(gpu_rows, round_up_to_power_of_two(row_count)))


def round_up_to_power_of_two(size: int) -> int:
    """Return the smallest power of two that is at least `size`, for `size` ≥ 1."""
    return 1 << (size - 1).bit_length()


def count_blocks(size: int, block_size: int) -> int:
    """Return `size / block_size`, rounded up."""
    return -(-size // block_size)


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch `kernel` on the device of its first argument, which need not be the current one."""
    with torch.cuda.device_of(arguments[0]):
        # Triton 3.10 stops fusing multiplications with additions unless the launch requests it.
        kernel[grid](*arguments, enable_fp_fusion=True, **options)
