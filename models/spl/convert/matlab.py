"""Readers for MATLAB v7 and v7.3 files: numeric arrays, sparse matrices and cell arrays."""

import functools
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from models.array_types import Array
from models.errors import InputError
from models.spl.capture.archive import Hdf5Archive, translate_read_errors
from models.spl.capture.blocks import LazyArray
from models.spl.convert.isolation import call_isolated

_NUMERIC_CLASS = re.compile(r"double|single|u?int[0-9]+")
# Bytes 124 to 127 of a v7.3 file: the version and the byte-order mark, in either byte order.
_V73_TAGS = (b"\0\2IM", b"\2\0MI")


@dataclass(frozen=True)
class SparseMatrix:
    """A matrix in coordinate format, with validated indices."""

    shape: tuple[int, int]
    indices: tuple[Array, Array]  # The row and the column of each value.
    values: Array


class MatlabArchive(ABC):
    """An `Archive` of the dense numeric variables, which also loads the container variables."""

    format: str
    names: list[str]
    container_names: list[str]  # Sparse matrices and cell arrays.

    @abstractmethod
    def open_array(self, name: str) -> LazyArray:
        """Return the dense variable `name`."""

    @abstractmethod
    def load_container(self, name: str) -> SparseMatrix | Array:
        """Return a sparse matrix, or an object array of arrays, sparse matrices and None.

        None replaces any element that is not numeric, such as text, a struct or a nested cell.
        """


def open_matlab_archive(path: Path, file: IO[bytes], prefix: bytes) -> MatlabArchive:
    """Open `file`, which is at `path` and starts with the 128 bytes `prefix`."""
    with translate_read_errors("the MATLAB file"):
        return _Matlab73Archive(file) if prefix[124:] in _V73_TAGS else _Matlab7Archive(path)


class _Matlab7Archive(MatlabArchive):
    """A v7 file. This format does not support partial reads of a variable."""

    format = "mat"

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        variables = call_isolated(_list_v7_variables, self._path)
        self._layouts = {
            name: (shape, np.dtype(matlab_class))
            for name, shape, matlab_class in variables
            if _NUMERIC_CLASS.fullmatch(matlab_class) and 0 not in shape
        }
        self.names = list(self._layouts)
        self.container_names = [
            name
            for name, shape, matlab_class in variables
            if matlab_class in ("sparse", "cell", "logical") and 0 not in shape
        ]

    def open_array(self, name: str) -> LazyArray:
        shape, dtype = self._layouts[name]

        @functools.cache
        def load_values() -> Array:
            values = self.load_container(name)
            if not isinstance(values, np.ndarray) or values.shape != shape:
                raise InputError(
                    f"`{name}` does not have its declared shape {shape}: save it again"
                )
            if values.dtype.kind == "c":
                raise InputError(f"`{name}` is complex: save it as real numbers")
            return values

        return LazyArray(shape, dtype, lambda slab: load_values()[slab].astype(dtype, copy=False))

    def load_container(self, name: str) -> SparseMatrix | Array:
        with translate_read_errors(f"`{name}`"):
            return call_isolated(_load_v7_variable, self._path, name)


def _list_v7_variables(path: Path) -> list[tuple[str, tuple[int, ...], str]]:
    from scipy.io import whosmat

    return list(whosmat(path, appendmat=False))


def _load_v7_variable(path: Path, name: str) -> SparseMatrix | Array:
    from scipy.io import loadmat
    from scipy.sparse import issparse

    def convert_element(element: Any) -> SparseMatrix | Array | None:
        if issparse(element):
            return _decode_csc(element.shape[0], element.indptr, element.indices, element.data)
        is_numeric = isinstance(element, np.ndarray) and element.dtype.kind in "biuf"
        return np.asarray(element) if is_numeric else None

    value = loadmat(path, appendmat=False, variable_names=[name], spmatrix=False)[name]
    if issparse(value):
        return _decode_csc(value.shape[0], value.indptr, value.indices, value.data)
    if value.dtype == object:
        for index in np.ndindex(value.shape):
            value[index] = convert_element(value[index])
    return np.asarray(value)


def _decode_csc(row_count: int, column_offsets: Array, rows: Array, values: Array) -> SparseMatrix:
    """Convert a compressed sparse column matrix, or raise `ValueError` if it is inconsistent."""
    column_offsets = column_offsets.astype(np.int64)
    value_count, column_sizes = column_offsets[-1], np.diff(column_offsets)
    if column_offsets[0] or (column_sizes < 0).any() or value_count > min(len(rows), len(values)):
        raise ValueError("the column offsets of a sparse matrix are inconsistent")
    rows, values = rows[:value_count].astype(np.int64), values[:value_count]
    if ((rows < 0) | (rows >= row_count)).any() or values.dtype.kind not in "biuf":
        raise ValueError("a sparse matrix has complex values or row indices out of range")
    columns = np.repeat(np.arange(len(column_sizes)), column_sizes)
    return SparseMatrix((row_count, len(column_sizes)), (rows, columns), values)


class _Matlab73Archive(Hdf5Archive, MatlabArchive):
    """A v7.3 file, which is HDF5 with column-major arrays."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        nodes = {name: self.root[name] for name in self.root if not name.startswith("#")}
        classes = {
            name: _get_v73_class(node)
            for name, node in nodes.items()
            if "MATLAB_empty" not in node.attrs
        }
        self.names = [name for name in classes if _NUMERIC_CLASS.fullmatch(classes[name])]
        self.container_names = [name for name in classes if classes[name] in ("sparse", "cell")]

    def open_array(self, name: str) -> LazyArray:
        return replace(super().open_array(name), is_column_major=True)

    def load_container(self, name: str) -> SparseMatrix | Array:
        with translate_read_errors(f"`{name}`", IndexError):
            node = self.root[name]
            if _get_v73_class(node) == "sparse":
                return _read_v73_sparse(node)
            references = node[()].T
            cell = np.empty(references.shape, object)
            for index in np.ndindex(cell.shape):
                cell[index] = _read_v73_element(self.root[references[index]])
            return cell


def _get_v73_class(node: Any) -> str:
    if "MATLAB_sparse" in node.attrs:
        return "sparse"
    return str(np.asarray(node.attrs.get("MATLAB_class", "double")).astype(str).item())


def _read_v73_sparse(group: Any) -> SparseMatrix:
    # MATLAB omits `ir` and `data` if the matrix has no nonzero value.
    rows, values = (group[key][()] if key in group else np.zeros(0) for key in ("ir", "data"))
    return _decode_csc(int(group.attrs["MATLAB_sparse"]), group["jc"][()], rows, values)


def _read_v73_element(node: Any) -> SparseMatrix | Array | None:
    matlab_class = _get_v73_class(node)
    if matlab_class == "sparse":
        return _read_v73_sparse(node)
    if "MATLAB_empty" in node.attrs:  # The dataset contains the shape, not values.
        return np.zeros((0, 0))
    is_real = _NUMERIC_CLASS.fullmatch(matlab_class) and node.dtype.kind in "iuf"
    return np.asarray(node[()]).T if is_real else None
