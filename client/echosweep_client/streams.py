"""Request and response bodies, streamed in chunks so that memory use is independent of size."""

import io
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias
from urllib.parse import quote

import httpx
import numpy as np
from numpy.lib.recfunctions import repack_fields
from numpy.typing import ArrayLike, NDArray

from echosweep_client.cancellation import raise_if_cancelled
from echosweep_client.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]
Cloud: TypeAlias = PathLike | bytes | ArrayLike
Capture: TypeAlias = PathLike | bytes | Mapping[str, ArrayLike]

_CHUNK_BYTES = 2**20


class RewindableBody:
    """A file as a request body. Unlike a generator, it can be iterated again for a retry.

    `report_progress` receives the number of bytes that the current attempt has sent.
    """

    def __init__(
        self, file: IO[bytes], report_progress: Callable[[int], object] = lambda _: None
    ) -> None:
        self._file, self.report_progress = file, report_progress
        self.size = file.seek(0, os.SEEK_END)
        self.headers = {"Content-Length": str(self.size)}

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        while chunk := self._file.read(_CHUNK_BYTES):
            raise_if_cancelled()
            yield chunk
            self.report_progress(self._file.tell())


@contextmanager
def open_cloud_body(cloud: Cloud) -> Iterator[dict[str, Any]]:
    """Yield the httpx keyword arguments that send `cloud` as the request body."""
    if isinstance(cloud, str | os.PathLike):
        path = Path(cloud)
        with path.open("rb") as file:
            # The server needs only the extension, from which it infers the format.
            yield {"files": {"file": (f"cloud{quote(os.fsencode(path.suffix))}", file)}}
        return
    if isinstance(cloud, bytes | bytearray):
        stream = io.BytesIO(cloud)
    else:
        np.save(stream := io.BytesIO(), _convert_to_array(cloud, "cloud"))
    body = RewindableBody(stream)
    yield {"content": body, "headers": body.headers}


@contextmanager
def open_capture(capture: Capture) -> Iterator[IO[bytes]]:
    """Yield `capture` as a binary file. A mapping of arrays is written to a temporary .npz."""
    if isinstance(capture, str | os.PathLike):
        with Path(capture).open("rb") as file:
            yield file
    elif isinstance(capture, bytes):
        yield io.BytesIO(capture)
    elif isinstance(capture, Mapping):
        arrays: dict[str, Any] = {
            name: _convert_to_array(value, name)
            for name, value in sorted(capture.items())  # Sorting makes the bytes deterministic.
            if value is not None
        }
        with tempfile.TemporaryFile() as file:
            np.savez(file, **arrays)
            yield file
    else:
        raise InputError(
            f"capture has type {type(capture).__name__}: expected a path, bytes, or a dict with "
            "histograms, bin_width_s and the other arrays"
        )


def _convert_to_array(value: Any, name: str) -> NDArray[Any]:
    """Convert an array-like, data frame or masked array into an array that `np.save` accepts."""
    # A data frame becomes a structured array, so its columns are identified by name.
    has_named_columns = hasattr(value, "to_records") and all(
        isinstance(column, str) for column in value.columns
    )
    try:
        array = np.asanyarray(value.to_records(index=False) if has_named_columns else value)
    except ValueError:
        raise InputError(f"{name} has rows of different lengths") from None
    if array.dtype.hasobject:
        raise InputError(f"{name} has type {type(value).__name__}: expected an array of numbers")
    if isinstance(array, np.ma.MaskedArray):  # The file formats represent missing values as NaN.
        float_dtype = [(field, float) for field in array.dtype.names or ()] or float
        has_masked_values = 1 in np.ma.getmaskarray(array).tobytes()
        array = np.ma.filled(array.astype(float_dtype), np.nan) if has_masked_values else array.data
    return np.asarray(repack_fields(array))  # `np.save` requires fields in offset order.


def save_body(response: httpx.Response, path: Path) -> None:
    """Write the response body to `path` atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with temporary_path.open("wb") as file:
            for chunk in response.iter_bytes():
                raise_if_cancelled()
                file.write(chunk)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
