"""The interface of an input file, and the cropping and merging of its time bins."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from models.array_types import Array
from models.errors import InputError
from models.spl.capture.blocks import Block
from models.spl.settings import PoseAxes

EVENT_BLOCK_BINS = 2**22


@dataclass(frozen=True)
class Binning:
    """Keeps the input bins from `start` to `stop`, and sums each run of `factor` bins.

    A final incomplete run is dropped.
    """

    start: int
    stop: int
    factor: int = 1

    @property
    def bin_count(self) -> int:
        """The number of output bins."""
        return (self.stop - self.start) // self.factor

    def convert_position(self, position: float) -> float:
        """Convert a bin position of the input to one of the output."""
        return (position - self.start - (self.factor - 1) / 2) / self.factor

    def rebin_counts(self, counts: Array) -> Array:
        """Apply the binning to the last axis of `counts`. Bins past its end count as zero."""
        length = self.bin_count * self.factor
        counts = counts[..., self.start : self.start + length]
        if counts.shape[-1] < length:
            counts = np.pad(counts, [(0, 0)] * (counts.ndim - 1) + [(0, length - counts.shape[-1])])
        if self.factor == 1:
            return counts
        runs = counts.reshape(*counts.shape[:-1], self.bin_count, self.factor)
        # A sum must not hide a negative count from validation.
        sums = runs.sum(-1, dtype=np.uint64 if counts.dtype.kind == "u" else np.float64)
        return sums if counts.dtype.kind == "u" else np.where((low := runs.min(-1)) < 0, low, sums)


class HistogramSource(ABC):
    """An input file that provides the histograms of one or more views."""

    # True for time tags, whose bin count is only the index of the last photon plus one.
    is_open_ended = False
    pose_axes: PoseAxes = "opencv"

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self.path = path
        self.shape = shape  # (V, H, W, B), in input bins.
        self.view_paths: list[Path] = []  # Any other files that contain its views.
        self.metadata: dict[str, Any] = {}  # The capture arrays that the file records.
        self.defaults: dict[str, Any] = {}  # The capture arrays that its format only implies.
        self.warnings: list[str] = []

    @abstractmethod
    def iter_blocks(self, binning: Binning) -> Iterator[Block]:
        """Yield the rebinned counts in one pass, ordered by view and then by row."""


class PhotonEvents(NamedTuple):
    """The nonzero bins of one view, in any order. Duplicates are summed."""

    pixels: Array  # Row-major pixel indices.
    bins: Array
    counts: Array


class EventSource(HistogramSource):
    """A sparse source. `load_view` returns the events of the view with a given index."""

    def __init__(
        self, path: Path, shape: tuple[int, ...], load_view: Callable[[int], PhotonEvents]
    ) -> None:
        super().__init__(path, shape)
        self._load_view = load_view

    def iter_blocks(self, binning: Binning) -> Iterator[Block]:
        for view in range(self.shape[0]):
            events = self._load_view(view)
            for rows, counts in accumulate_events(self.path, events, self.shape[1:3], binning):
                yield view, rows, counts


def accumulate_events(
    path: Path, events: PhotonEvents, image_shape: tuple[int, ...], binning: Binning
) -> Iterator[tuple[slice, Array]]:
    """Yield the dense histograms (rows, W, B) of `events`, one block of rows at a time."""
    if len(invalid := events.counts[~(np.isfinite(events.counts) & (events.counts >= 0))]):
        raise InputError(
            f"{path} contains {invalid[0]:g}: photon counts must be finite and non-negative"
        )
    (row_count, column_count), bin_count = image_shape, binning.bin_count
    bins = (events.bins.astype(np.int64) - binning.start) // binning.factor
    in_range_mask = (bins >= 0) & (bins < bin_count)
    indices = (events.pixels.astype(np.int64) * bin_count + bins)[in_range_mask]
    order = np.argsort(indices, kind="stable")
    indices, counts = indices[order], events.counts[in_range_mask][order]
    row_bins = column_count * bin_count
    block_height = max(1, EVENT_BLOCK_BINS // row_bins)
    for first_row in range(0, row_count, block_height):
        rows = slice(first_row, min(first_row + block_height, row_count))
        start, stop = rows.start * row_bins, rows.stop * row_bins
        selected = slice(*np.searchsorted(indices, [start, stop]))
        histograms = np.bincount(indices[selected] - start, counts[selected], stop - start)
        yield rows, histograms.reshape(-1, column_count, bin_count)
