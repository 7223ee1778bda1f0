"""Data-parallel training under torchrun. A single process is a group of size 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, distributed

from models.runtime.devices import resolve_device
from models.runtime.options import RuntimeOptions


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this process writes the files and reports progress."""
        return self.rank == 0

    def reduce_mean(self, values: Tensor) -> Tensor:
        """Return the mean over all ranks. `values` is overwritten with the sum."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values / self.size

    def is_equal_across_ranks(self, value: int, device: torch.device) -> bool:
        extremes = torch.tensor([value, -value], device=device)
        if self.size > 1:
            distributed.all_reduce(extremes, distributed.ReduceOp.MAX)
        return not extremes.sum()

    def broadcast_tensors(self, tensors: list[Tensor]) -> None:
        """Overwrite small `tensors` with those of rank 0, in one message."""
        if self.size > 1:
            message = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.broadcast(message, 0)
            chunks = message.split([tensor.numel() for tensor in tensors])
            for tensor, chunk in zip(tensors, chunks, strict=True):
                tensor.copy_(chunk.view_as(tensor))


def select_local_device(runtime: RuntimeOptions) -> RuntimeOptions:
    """Under torchrun, select the GPU whose index is `LOCAL_RANK`."""
    local_rank = os.environ.get("LOCAL_RANK")
    allows_gpu = runtime.device in ("auto", "cuda") and runtime.engine != "cpu"
    if local_rank and allows_gpu and torch.cuda.is_available():
        torch.cuda.set_device(resolve_device(f"cuda:{local_rank}"))
        return replace(runtime, device=f"cuda:{local_rank}")
    return runtime


@contextmanager
def join_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup()
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
