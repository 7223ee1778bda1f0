"""Counts of what one call asks of the GPU."""

from collections import defaultdict
from collections.abc import Callable

import torch

# A kernel belongs to the first stage that has a substring of its name.
_STAGES = {
    "convolutions": ("_convolve_tile", "_sum_weight_gradient", "gemm", "cumm", "Gemm"),
    "sorts": ("Sort", "sort"),
    "neighbour search": ("_fill_table",),
    "copies": ("Memcpy",),
    "other": ("",),
}


def describe_gpu_work(function: Callable[[], object]) -> str:
    """Return the launch and synchronisation counts of `function`, and its GPU time by stage."""
    with torch.profiler.profile(acc_events=True) as profile:
        function()
    stage_ms: dict[str, float] = defaultdict(float)
    launch_count = wait_count = 0
    for event in profile.events() or ():
        if event.device_type.name == "CUDA":
            stage = next(s for s, parts in _STAGES.items() if any(p in event.name for p in parts))
            stage_ms[stage] += event.device_time_total / 1e3
        else:
            launch_count += "LaunchKernel" in event.name or "GraphLaunch" in event.name
            wait_count += "StreamSynchronize" in event.name
    stages = ", ".join(f"{stage} {stage_ms[stage]:.2f}" for stage in _STAGES)
    return f"{launch_count} launches, {wait_count} synchronisations; GPU ms: {stages}"
