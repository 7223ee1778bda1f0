"""A work-stealing scheduler for the threads of a parallel kernel.

Each thread starts with a contiguous range of tasks, so that the rows it reads stay in its own
core's cache. A thread that exhausts its range steals tasks from the other ranges.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from models.runtime.jit import compile_subroutine


@compile_subroutine
def partition_tasks(task_count: int, thread_count: int) -> NDArray[np.int64]:
    """Return one row for each thread, starting with its next task index and its end index.

    The rows are padded to 128 bytes to prevent false sharing.
    """
    task_ranges = np.empty((thread_count, 16), np.int64)
    for thread in range(thread_count):
        task_ranges[thread, 0] = task_count * thread // thread_count
        task_ranges[thread, 1] = task_count * (thread + 1) // thread_count
    return task_ranges


@compile_subroutine
def claim_task(task_ranges: NDArray[np.int64], thread: int) -> int:
    """Return the index of an unclaimed task, or -1 if there is none."""
    for distance in range(len(task_ranges)):
        task_range = task_ranges[(thread + distance) % len(task_ranges)]
        task: int = _increment_counter(task_range)
        if task < task_range[1]:
            return task
    return -1


@intrinsic
def _increment_counter(typing_context: Any, counter: Any) -> Any:
    """Atomically add 1 to counter[0], and return its previous value."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", pointer, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), emit_ir
