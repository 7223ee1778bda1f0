"""Interprets MATLAB cell arrays of time tags, and sparse matrices, as photon events."""

from pathlib import Path

import numpy as np

from models.array_types import Array
from models.errors import InputError
from models.spl.convert.base import EventSource, HistogramSource, PhotonEvents
from models.spl.convert.matlab import SparseMatrix

MAX_TIME_TAG = 2**53


def is_histogram_container(value: SparseMatrix | Array) -> bool:
    """Return whether `value` is plausibly photon data, so that `--variable` must consider it."""
    if _list_sparse_views(value):
        return True
    return isinstance(value, np.ndarray) and _is_pixel_cell(value) and min(value.shape[:2]) > 1


def open_container(
    path: Path,
    name: str,
    value: SparseMatrix | Array,
    axes: str | None,
    image_shape: tuple[int, int],
) -> HistogramSource:
    """Return the source for the variable `name`. `axes` contains letters of `AXES`."""
    if matrices := _list_sparse_views(value):
        return _open_sparse_views(path, name, matrices, axes, image_shape)
    if isinstance(value, np.ndarray) and _is_pixel_cell(value):
        return _open_pixel_cell(path, name, value, axes)
    raise InputError(
        f"`{name}` is not a supported container: expected a sparse matrix of pixels and bins, a "
        "cell array of such matrices, or a cell array with a vector of time tags per pixel"
    )


def _list_sparse_views(value: SparseMatrix | Array) -> list[SparseMatrix]:
    """Return the matrices if `value` is a sparse matrix or a cell array of them, else nothing."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        return []
    elements = [value] if isinstance(value, SparseMatrix) else list(value.ravel("F"))
    is_matrix = (isinstance(item, SparseMatrix) and min(item.shape) > 1 for item in elements)
    return elements if all(is_matrix) else []


def _is_pixel_cell(cell: Array) -> bool:
    """Return whether `cell` has one dense or sparse vector per pixel."""
    return (
        cell.dtype == object
        and cell.ndim in (2, 3)
        and all(
            element is not None and (0 in element.shape or sum(n > 1 for n in element.shape) <= 1)
            for element in cell.flat
        )
    )


def _open_sparse_views(
    path: Path,
    name: str,
    matrices: list[SparseMatrix],
    axes: str | None,
    image_shape: tuple[int, int],
) -> HistogramSource:
    """Return one view per matrix. `axes` is the axis order of MATLAB's `reshape` to a cube."""
    (row_count, column_count), shape = image_shape, matrices[0].shape
    if any(matrix.shape != shape for matrix in matrices):
        raise InputError(f"the matrices in `{name}` differ in shape: all must be {shape}")
    pixel_count, warnings = row_count * column_count, []
    if axes is None:
        if shape[0] == shape[1] == pixel_count:
            raise InputError(
                f"`{name}` is square, with shape {shape}: specify --axes rows,columns,bins or "
                "--axes bins,rows,columns"
            )
        axes = "hwb" if shape[0] == pixel_count else "bhw"
        warnings.append(f"assumed that `{name}` lists pixels column by column, as MATLAB does")
    axes = axes.replace("v", "")
    if axes[1] == "b":
        raise InputError("--axes must list bins first or last for a sparse matrix")
    pixel_axis = int(axes[0] == "b")
    if shape[pixel_axis] != pixel_count:
        raise InputError(
            f"`{name}` is a sparse matrix of shape {shape}, which does not match {row_count} × "
            f"{column_count} pixels: specify the image size with --rows and --columns"
        )
    is_column_major = axes.index("h") < axes.index("w")

    def load_view(view: int) -> PhotonEvents:
        matrix = matrices[view]
        pixels = matrix.indices[pixel_axis]
        if is_column_major:
            pixels = pixels % row_count * column_count + pixels // row_count
        return PhotonEvents(pixels, matrix.indices[1 - pixel_axis], matrix.values)

    source = EventSource(path, (len(matrices), *image_shape, shape[1 - pixel_axis]), load_view)
    source.warnings = warnings
    return source


def _open_pixel_cell(path: Path, name: str, cell: Array, axes: str | None) -> HistogramSource:
    """Return the views of a cell array of dense time tags or sparse histograms."""
    cell_axes = (axes or "hwv").replace("b", "")
    if cell.ndim == 2:
        cell, cell_axes = cell[..., None], cell_axes.replace("v", "") + "v"
    if len(cell_axes) != 3:
        raise InputError(f"`{name}` has shape {cell.shape}: --axes must also name views")
    cell = cell.transpose([cell_axes.index(letter) for letter in "vhw"])
    views = [_collect_pixel_events(name, view) for view in cell]
    sparse_lengths = [max(item.shape) for item in cell.flat if isinstance(item, SparseMatrix)]
    bin_count = max([*sparse_lengths, *(int(view.bins.max(initial=-1)) + 1 for view in views)])
    source = EventSource(path, (*cell.shape, bin_count), views.__getitem__)
    source.is_open_ended = not sparse_lengths
    return source


def _collect_pixel_events(name: str, cell: Array) -> PhotonEvents:
    bins, counts = [], []
    for element in cell.flat:
        if isinstance(element, SparseMatrix):
            bins.append(element.indices[0] + element.indices[1])  # One of the two is all zeros.
            counts.append(element.values)
        else:
            bins.append(element.ravel())
            counts.append(np.ones(element.size, np.uint8))
    tags = np.concatenate(bins, dtype=np.float64)
    if len(invalid := tags[~((tags >= 0) & (tags < MAX_TIME_TAG) & (tags == tags.round()))]):
        raise InputError(
            f"`{name}` contains the time tag {invalid[0]:g}: tags must be non-negative integers, "
            "in units of --bin-width-s"
        )
    pixels = np.repeat(np.arange(cell.size), [len(pixel_bins) for pixel_bins in bins])
    return PhotonEvents(pixels, tags.astype(np.int64), np.concatenate(counts))
