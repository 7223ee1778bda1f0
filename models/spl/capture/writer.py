"""Writes a capture as `.npz` or HDF5, one block of histograms at a time."""

import io
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from models.atomic_file import write_atomically
from models.errors import InputError
from models.spl.capture.blocks import Block
from models.spl.capture.header import FORMAT_VERSION

CAPTURE_SUFFIXES = (".npz", ".h5", ".hdf5")
HDF5_CHUNK_BYTES = 2**20
# Photon counts are noisy, so higher levels are several times slower and barely smaller.
COMPRESSION_LEVEL = 1


def check_capture_suffix(path: Path) -> None:
    """Raise `InputError` unless the suffix of `path` selects a capture format."""
    if path.suffix.lower() not in CAPTURE_SUFFIXES:
        raise InputError(f"cannot write a capture to {path}: use the suffix .npz or .h5")


def write_capture(
    path: Path,
    arrays: Mapping[str, Any],
    shape: tuple[int, int, int, int],
    dtype: np.dtype[Any],
    blocks: Iterable[Block],
) -> None:
    """Atomically write `arrays`, and the histograms of `shape` and `dtype`, to `path`.

    `blocks` yields the histograms, ordered by view and then by row.
    """
    check_capture_suffix(path)
    write_file = _write_npz if path.suffix.lower() == ".npz" else _write_hdf5
    with write_atomically(path) as temporary_path, ThreadPoolExecutor(1) as executor:
        arrays = {**arrays, "format_version": FORMAT_VERSION}
        write_file(temporary_path, arrays, shape, dtype, _prefetch_blocks(iter(blocks), executor))


def _prefetch_blocks(blocks: Iterator[Block], executor: ThreadPoolExecutor) -> Iterator[Block]:
    """Produce the next block on `executor` while the caller compresses the current one."""
    next_block = executor.submit(next, blocks, None)
    while (block := next_block.result()) is not None:
        next_block = executor.submit(next, blocks, None)
        yield block


def _write_npz(
    path: Path,
    arrays: Mapping[str, Any],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    blocks: Iterable[Block],
) -> None:
    with zipfile.ZipFile(
        path, "w", zipfile.ZIP_DEFLATED, compresslevel=COMPRESSION_LEVEL
    ) as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, values, allow_pickle=False)
        with archive.open("histograms.npy", "w", force_zip64=True) as member:
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(member, header)
            for _, _, counts in blocks:
                member.write(np.ascontiguousarray(counts, dtype).data)


class _DeferredErrorFile(io.FileIO):
    """A file that stores its first write error, because HDF5 crashes after a failed write."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = buffer = memoryview(data).cast("B")
        try:
            while remaining and not self.error:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error
        return len(buffer)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0


def _write_hdf5(
    path: Path,
    arrays: Mapping[str, Any],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    blocks: Iterable[Block],
) -> None:
    import h5py

    _, row_count, column_count, bin_count = shape
    row_bytes = column_count * bin_count * dtype.itemsize
    chunk_shape = 1, min(row_count, max(1, HDF5_CHUNK_BYTES // row_bytes)), column_count, bin_count
    with (
        _DeferredErrorFile(path, "w+") as stream,
        h5py.File(stream, "w", rdcc_nbytes=8 * HDF5_CHUNK_BYTES) as file,
    ):
        file.update(arrays)
        histograms = file.create_dataset(
            "histograms",
            shape,
            dtype,
            chunks=chunk_shape,
            shuffle=True,
            compression=COMPRESSION_LEVEL,
        )
        for view, rows, counts in blocks:
            histograms[view, rows] = np.ascontiguousarray(counts, dtype)
            if stream.error:
                break
    if stream.error:
        raise stream.error
