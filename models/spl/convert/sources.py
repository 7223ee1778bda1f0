"""Array files (MATLAB, NumPy and HDF5) and ADS6311 text files as histogram sources."""

import io
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from models.array_types import Array
from models.errors import InputError
from models.spl.capture.archive import (
    ZIP_MAGIC,
    Archive,
    check_numeric_dtype,
    open_archive,
    open_npy_stream,
    prefix_input_errors,
)
from models.spl.capture.blocks import AXES, Block, LazyArray, read_blocks
from models.spl.capture.header import ARRAY_NAMES, MIN_BINS
from models.spl.convert.base import Binning, HistogramSource
from models.spl.convert.matlab import MatlabArchive, open_matlab_archive
from models.spl.convert.options import ConversionOptions
from models.spl.convert.time_tags import is_histogram_container, open_container
from models.tabular.numeric_table import NumericTable, open_numeric_table

CUBE_SUFFIXES = (".mat", ".npy", ".npz", ".h5", ".hdf5")
TEXT_BLOCK_BINS = 2**20
_AXIS_ALIASES = {
    "v": ("v", "view", "views", "frame", "frames"),
    "h": ("h", "y", "row", "rows", "height"),
    "w": ("w", "x", "col", "cols", "column", "columns", "width"),
    "b": ("b", "t", "bin", "bins", "time"),
}


@dataclass
class MappingArchive:
    """An `Archive` backed by a dictionary of arrays."""

    format: str
    arrays: dict[str, LazyArray]

    def __post_init__(self) -> None:
        self.names = list(self.arrays)

    def open_array(self, name: str) -> LazyArray:
        return self.arrays[name]


@contextmanager
def open_array_file(path: Path) -> Iterator[Archive]:
    """Open a MATLAB, `.npy`, `.npz` or HDF5 file. The array of `.npy` is named `histograms`.

    Any `InputError` raised inside the context is prefixed with `path`.
    """
    with path.open("rb") as file, prefix_input_errors(path):
        prefix, file_size = file.read(128), file.seek(0, io.SEEK_END)
        file.seek(0)
        if prefix.startswith(np.lib.format.MAGIC_PREFIX):
            array = open_npy_stream(file, file_size, "the array")
            yield MappingArchive("npy", {"histograms": array})
        elif prefix.startswith(b"MATLAB"):
            yield open_matlab_archive(path, file, prefix)
        elif prefix.startswith((ZIP_MAGIC, b"\x89HDF")):
            yield open_archive(file)
        else:
            raise InputError(
                "the format is not MATLAB (v7 or v7.3), .npy, .npz or HDF5: save the file in one "
                "of these formats (in Octave, use `save -v7`)"
            )


def parse_axes(text: str) -> str:
    """Convert `--axes` to letters of `AXES`: "rows,columns,bins" and "yxt" both become "hwb"."""
    tokens = re.findall(r"[^\s,;()]+", text.lower())
    tokens = list(tokens[0]) if len(tokens) == 1 else tokens
    letters = {alias: letter for letter, aliases in _AXIS_ALIASES.items() for alias in aliases}
    axes = "".join(letters.get(token, "?") for token in tokens)
    if sorted(axes) not in (sorted(AXES), sorted(AXES[1:])):
        raise InputError(
            f"--axes is {text!r}: list rows, columns, bins and optionally views, once each and in "
            "the array's axis order, for example --axes rows,columns,bins"
        )
    return axes


def open_array_source(path: Path, options: ConversionOptions) -> HistogramSource:
    """Return the histogram variable of `path`, with the file's capture arrays as metadata."""
    with open_array_file(path) as archive:
        name = _select_variable(archive, options.variable)
        axes = None if options.axes is None else parse_axes(options.axes)
        if isinstance(archive, MatlabArchive) and name in archive.container_names:
            image_shape = options.rows, options.columns
            source = open_container(path, name, archive.load_container(name), axes, image_shape)
        else:
            source = CubeSource(path, name, archive.open_array(name), axes)
        source.metadata = _read_capture_arrays(archive, source.shape)
    return source


class CubeSource(HistogramSource):
    """A dense three- or four-dimensional histogram array in a MATLAB, NumPy or HDF5 file."""

    def __init__(self, path: Path, name: str, array: LazyArray, axes: str | None) -> None:
        check_numeric_dtype(array, name)
        shape = array.logical_shape
        if axes is None:
            raise InputError(
                f"`{name}` has shape {shape}: specify the axis order with --axes, "
                "for example --axes rows,columns,bins or --axes views,bins,rows,columns"
            )
        if len(shape) == 3:  # MATLAB drops a trailing singleton axis.
            axes = axes.removesuffix("v")
        if len(shape) != len(axes):
            raise InputError(f"`{name}` has shape {shape}, but --axes names {len(axes)} axes")
        axis_sizes = dict(zip(axes, shape, strict=True))
        super().__init__(path, tuple(axis_sizes.get(letter, 1) for letter in AXES))
        self._name, self._axes = name, axes

    def iter_blocks(self, binning: Binning) -> Iterator[Block]:
        with open_array_file(self.path) as archive:
            for view, rows, counts in read_blocks(archive.open_array(self._name), self._axes):
                yield view, rows, binning.rebin_counts(counts)


def _select_variable(archive: Archive, requested: str | None) -> str:
    """Return `requested`, `histograms`, or the only variable that can contain histograms."""
    container_names = archive.container_names if isinstance(archive, MatlabArchive) else []
    if (name := requested or "histograms") in (*archive.names, *container_names):
        return name
    descriptions, candidates = {}, []
    for name in archive.names[:100]:
        with suppress(InputError):  # For example, an HDF5 group.
            shape = archive.open_array(name).logical_shape
            descriptions[name] = str(shape)
            if len(shape) >= 3 and name not in ARRAY_NAMES:
                candidates.append(name)
    for name in container_names[:100]:
        assert isinstance(archive, MatlabArchive)
        if is_histogram_container(value := archive.load_container(name)):
            candidates.append(name)
        descriptions[name] = f"{value.shape}"
    if requested is None and len(candidates) == 1:
        return candidates[0]
    listing = ", ".join(f"{name!a:.40} {text}" for name, text in descriptions.items()) or "none"
    if requested is None and not candidates:
        raise InputError(
            "no variable is a cube, a sparse matrix or a cell array of time tags (found: "
            f"{listing}). Structs are not supported: save the histograms as a top-level variable"
        )
    raise InputError(f"select the histograms with --variable; the variables are {listing}")


def _read_capture_arrays(archive: Archive, shape: tuple[int, ...]) -> dict[str, Any]:
    """Read the variables that have the names of capture arrays, except `histograms`."""
    max_size, arrays = max(3 * shape[1] * shape[2], 2**16), {}
    for name in (name for name in ARRAY_NAMES[1:] if name in archive.names):
        array = archive.open_array(name)
        check_numeric_dtype(array, name)
        if math.prod(array.shape) > max_size:
            raise InputError(
                f"`{name}` has shape {array.logical_shape} and the limit is {max_size:,} values"
            )
        arrays[name] = array.read_all()
    return arrays


class TextSource(HistogramSource):
    """One view in the Adaps ADS6311 text format: one pixel per line, in row-major order."""

    def __init__(self, path: Path, row_count: int, column_count: int) -> None:
        self.path = path
        with self._open_table() as table:
            first_lines = table.read_counts(min(row_count, 2) * column_count)
        self._index_column_count = _count_index_columns(first_lines, column_count)
        bin_count = table.column_count - self._index_column_count
        super().__init__(path, (1, row_count, column_count, bin_count))

    def iter_blocks(self, binning: Binning) -> Iterator[Block]:
        _, row_count, column_count, bin_count = self.shape
        block_height = max(1, TEXT_BLOCK_BINS // (column_count * bin_count))
        with self._open_table() as table:
            for first_row in range(0, row_count, block_height):
                rows = slice(first_row, min(first_row + block_height, row_count))
                lines = table.read_counts((rows.stop - first_row) * column_count)
                line_count = first_row * column_count + len(lines)
                if line_count < rows.stop * column_count:
                    raise self._create_length_error(f"only {line_count:,}", "it is truncated")
                if rows.stop == row_count and len(table.read_counts(1)):
                    raise self._create_length_error("more", "it contains more than one view")
                counts = lines[:, self._index_column_count :]
                yield 0, rows, binning.rebin_counts(counts.reshape(-1, column_count, bin_count))

    def _open_table(self) -> AbstractContextManager[NumericTable]:
        return open_numeric_table(self.path, lambda value_count: value_count >= MIN_BINS)

    def _create_length_error(self, actual: str, cause: str) -> InputError:
        _, row_count, column_count, _ = self.shape
        return InputError(
            f"{self.path}: {row_count} × {column_count} pixels require "
            f"{row_count * column_count:,} lines of counts, but the file has {actual}: either "
            f"{cause}, or --rows and --columns are incorrect"
        )


def _count_index_columns(first_lines: Array, column_count: int) -> int:
    """Return how many leading columns contain a 0- or 1-based pixel, row or column index."""
    pixel_indices = np.arange(len(first_lines))
    patterns = [
        indices + base
        for indices in (pixel_indices, *np.divmod(pixel_indices, column_count))
        for base in (0, 1)
        if indices.any()
    ]

    def is_index_column(values: Array) -> bool:
        return len(values) >= 8 and any(np.array_equal(values, pattern) for pattern in patterns)

    return len(list(itertools.takewhile(is_index_column, first_lines.T[:3])))
