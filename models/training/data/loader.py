"""Batch loading, in the training process or in worker processes."""

import copy
import os
import pickle
from collections.abc import Generator, Iterable
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from models.errors import EchosweepError
from models.training.data.batch import Batch, collate_samples
from models.training.data.sampler import BatchSampler


def load_batches(
    sampler: BatchSampler, batch_indices: Iterable[int], worker_count: int, pin_memory: bool
) -> Generator[Batch]:
    """Yield the batches of `batch_indices` in order."""
    if not worker_count:
        yield from (collate_samples(sampler.sample_batch(index)) for index in batch_indices)
        return
    loader = DataLoader(
        _WorkerDataset(sampler),
        batch_size=None,
        sampler=batch_indices,
        num_workers=worker_count,
        collate_fn=copy.copy,
        pin_memory=pin_memory,
        worker_init_fn=_detach_from_process_group,
        # A forked child would inherit the state of thread pools without their threads.
        multiprocessing_context="spawn",
    )
    for batch in loader:
        if isinstance(batch, EchosweepError):
            raise batch
        yield batch


class _WorkerDataset(Dataset[Any]):
    def __init__(self, sampler: BatchSampler) -> None:
        # A tensor reaches a worker through shared memory. A large pickle would fill the pipe, and
        # each worker would have to finish its imports before the next one could start.
        self._pickle = torch.frombuffer(bytearray(pickle.dumps(sampler)), dtype=torch.uint8)

    @cached_property
    def sampler(self) -> BatchSampler:
        sampler: BatchSampler = pickle.loads(self._pickle.numpy().data)
        return sampler

    def __getitem__(self, batch_index: int) -> Batch | EchosweepError:
        """Return errors as values, because `DataLoader` would add a traceback to their message."""
        try:
            return collate_samples(self.sampler.sample_batch(batch_index))
        except EchosweepError as error:
            return error


def _detach_from_process_group(worker_index: int) -> None:
    """Ctrl-C signals the whole POSIX process group, but the current step still needs its batch."""
    os.setpgrp()
