"""Lazy access to the named arrays of an untrusted `.npz` or HDF5 file."""

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, Literal, Protocol

import numpy as np

from models.array_types import Array
from models.errors import InputError, LimitError
from models.spl.capture.blocks import Hyperslab, LazyArray

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
ZIP_MAGIC = b"PK"
MAX_NPY_HEADER_BYTES = 10_240
MAX_CHUNK_BYTES = 2**30
MAX_CHUNK_COUNT = 2**24
# zipfile inflates incrementally, but decompresses bzip2 and LZMA without a memory bound.
_MAX_COMPRESSION_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_CORRUPT_FILE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    ArithmeticError,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


class Archive(Protocol):
    """A collection of named arrays."""

    format: str
    names: list[str]

    def open_array(self, name: str) -> LazyArray:
        """Return the array `name`, whose values can be read once, in storage order."""


@contextmanager
def translate_read_errors(subject: str, *extra_errors: type[Exception]) -> Iterator[None]:
    """Convert the exceptions that a corrupt file causes to an `InputError` naming `subject`."""
    error_types: tuple[type[Exception], ...] = (*_CORRUPT_FILE_ERRORS, *extra_errors)
    try:
        yield
    except error_types as error:
        raise InputError(
            f"{subject} cannot be read ({error}): the file is corrupt or truncated; save it again"
        ) from error


@contextmanager
def prefix_input_errors(prefix: object) -> Iterator[None]:
    """Prepend `prefix`, usually a path, to the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{prefix}: {error}") from error


def open_npy_stream(stream: IO[bytes], max_bytes: int, subject: str) -> LazyArray:
    """Open the `.npy` array in a `stream` of at most `max_bytes`, without loading any pickle."""
    with translate_read_errors(subject):
        # NumPy reads a header of any declared length before it rejects an oversized one.
        header = io.BytesIO(stream.read(MAX_NPY_HEADER_BYTES))
        if np.lib.format.read_magic(header) == (1, 0):
            shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(header)
        else:
            shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(header)
        data_bytes = max_bytes - header.tell()
        if not dtype.hasobject and (
            min(shape, default=0) < 0 or data_bytes < _count_bytes(shape, dtype)
        ):
            raise EOFError(f"shape {shape} does not fit in {data_bytes:,} bytes of data")
        stream.seek(header.tell())

    def read_slab(slab: Hyperslab) -> Array:
        slab_shape = [extent.stop - extent.start for extent in slab]
        with translate_read_errors(subject):
            data = stream.read(_count_bytes(slab_shape, dtype))
            return np.frombuffer(data, dtype).reshape(slab_shape)

    stored_shape = shape[::-1] if fortran_order else shape
    return LazyArray(stored_shape, dtype, read_slab, is_column_major=fortran_order)


def wrap_array(array: Any, subject: str) -> LazyArray:
    """Wrap a NumPy array or a validated HDF5 dataset. Read errors name `subject`."""

    def read_slab(slab: Hyperslab) -> Array:
        with translate_read_errors(subject):
            return np.asarray(array[slab])

    return LazyArray(tuple(array.shape), array.dtype, read_slab, getattr(array, "chunks", None))


def check_numeric_dtype(array: LazyArray, name: str) -> None:
    """Raise `InputError` unless `array` has an integer or floating-point dtype."""
    if array.dtype.hasobject:
        raise InputError(
            f"`{name}` is a pickled object array, which is never loaded: save it with a numeric "
            "dtype, or omit it if it is None"
        )
    if array.dtype.kind not in "iuf":
        raise InputError(f"`{name}` has dtype {array.dtype}: save it as integers or floats")


def _open_safe_dataset(group: Any, name: str) -> Any:
    """Return the HDF5 dataset `name`, unless reading it needs other files or excessive memory."""
    import h5py

    dataset = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
    # Links and external storage would let an upload read the server's files.
    if not isinstance(dataset, h5py.Dataset) or dataset.is_virtual or dataset.external:
        raise InputError(
            f"`{name}` is a group, a link or stored in another file: save it as a regular dataset"
        )
    if not all(h5py.h5z.filter_avail(filter_id) for filter_id in dataset.filter_ids):
        raise InputError(f"`{name}` uses an HDF5 filter plug-in: save it with gzip or lzf")
    if dataset.chunks:
        if _count_bytes(dataset.chunks, dataset.dtype) > MAX_CHUNK_BYTES:
            raise LimitError(
                f"`{name}` has chunks of shape {dataset.chunks} and the limit is "
                f"{MAX_CHUNK_BYTES:,} bytes per chunk: save it with smaller chunks"
            )
        extents = zip(dataset.shape, dataset.chunks, strict=True)
        chunk_count = math.prod(-(-size // chunk_size) for size, chunk_size in extents)
        if chunk_count > MAX_CHUNK_COUNT:
            raise LimitError(
                f"`{name}` has {chunk_count:,} chunks and the limit is {MAX_CHUNK_COUNT:,}: "
                "save it with larger chunks"
            )
    return dataset


def _count_bytes(shape: Sequence[int], dtype: np.dtype[Any]) -> int:
    return math.prod(shape) * dtype.itemsize


class NpzArchive:
    """An `Archive` of the `.npy` members of a ZIP file."""

    format = "npz"

    def __init__(self, file: IO[bytes]) -> None:
        self._file_size = file.seek(0, io.SEEK_END)
        self._zip_file = zipfile.ZipFile(file)
        self.names = [name[:-4] for name in self._zip_file.namelist() if name.endswith(".npy")]

    def open_array(self, name: str) -> LazyArray:
        member = self._zip_file.getinfo(f"{name}.npy")
        if member.compress_type not in _MAX_COMPRESSION_RATIOS:
            raise InputError(
                f"`{name}` is not compressed with deflate: save it with numpy.savez_compressed"
            )
        compressed_bytes = min(member.compress_size, self._file_size)
        max_ratio = _MAX_COMPRESSION_RATIOS[member.compress_type]
        max_bytes = min(member.file_size, max_ratio * compressed_bytes)
        with translate_read_errors(f"`{name}`"):
            return open_npy_stream(self._zip_file.open(member), max_bytes, f"`{name}`")


class Hdf5Archive:
    """An `Archive` of the datasets and attributes of an HDF5 file's root group."""

    format = "hdf5"

    def __init__(self, file: IO[bytes]) -> None:
        import h5py

        self.root = h5py.File(file, "r")
        names = dict.fromkeys([*self.root, *self.root.attrs])
        self.names = [name for name in names if isinstance(name, str)]

    def open_array(self, name: str) -> LazyArray:
        with translate_read_errors(f"`{name}`"):
            if self.root.get(name, getlink=True) is None:
                return wrap_array(np.asarray(self.root.attrs[name]), f"`{name}`")
            dataset = _open_safe_dataset(self.root, name)
            if name == "histograms" and dataset.size and not dataset.id.get_storage_size():
                raise InputError("`histograms` was created but never written: save it again")
            return wrap_array(dataset, f"`{name}`")


def open_archive(file: IO[bytes]) -> Archive:
    """Return an archive that reads from `file`. The caller keeps `file` open and closes it."""
    file.seek(0)
    archive_format = detect_archive_format(file.read(len(HDF5_MAGIC)))
    file.seek(0)
    with translate_read_errors("the capture"):
        return NpzArchive(file) if archive_format == "npz" else Hdf5Archive(file)


def detect_archive_format(prefix: bytes) -> Literal["npz", "hdf5"]:
    """Return the format that `prefix`, at least the first eight bytes of a file, identifies."""
    if prefix.startswith(ZIP_MAGIC):
        return "npz"
    if prefix.startswith(HDF5_MAGIC):
        return "hdf5"
    if not prefix:
        raise InputError("the capture is empty: provide an .npz or HDF5 file")
    raise InputError(
        "the capture is neither .npz nor HDF5: use `echosweep convert` to create one from another "
        "format"
    )
