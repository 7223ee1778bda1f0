"""The size of the thread pools of torch and Numba."""

import math
import os
import re
from pathlib import Path

import numba
import torch

# The files that hold the CPU quota and its period, in cgroup v2 and in cgroup v1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def count_usable_cores(cgroup_directory: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the number of cores in the process's affinity mask, limited by its cgroup quota."""
    core_count: int = numba.config.NUMBA_NUM_THREADS
    for filenames in _QUOTA_FILES:
        paths = [cgroup_directory / filename for filename in filenames]
        if paths[0].exists():
            quota, period = " ".join(path.read_text() for path in paths).split()
            if quota.isdigit():
                core_count = min(core_count, math.ceil(int(quota) / int(period)))
    return core_count


def configure_threads(thread_count: int | None = None) -> int:
    """Set the thread count of torch, and of Numba for the calling thread, and return it.

    The default is `OMP_NUM_THREADS` if that is set, and otherwise the number of usable cores.
    """
    # OMP_NUM_THREADS may be a comma-separated list, whose first entry is the outermost level.
    omp_match = re.match(r"[1-9][0-9]*", os.environ.get("OMP_NUM_THREADS", ""))
    thread_count = thread_count or (int(omp_match[0]) if omp_match else count_usable_cores())
    thread_count = min(thread_count, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(thread_count)
    torch.set_num_threads(thread_count)
    return thread_count
