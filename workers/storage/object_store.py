"""An object store in a local directory or on S3. Every write is atomic and durable."""

import asyncio
import errno
import io
import os
import re
import shutil
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from obstore.exceptions import AlreadyExistsError, BaseError, GenericError
from obstore.store import LocalStore, S3Store

from models.atomic_file import create_directory
from models.errors import InputError
from workers.errors import StorageFullError, UnavailableError, WriteRejectedError
from workers.logs import log_warning
from workers.storage import durable_file

if TYPE_CHECKING:
    from obstore import GetResult

STORAGE_FULL_MESSAGE = "the server's disk is full: delete finished jobs, or add disk space"

_DOWNLOAD_CHUNK_BYTES = 2**20
_UPLOAD_PART_BYTES = 8 * 2**20  # an upload buffers about three parts
_RETRY_TIMEOUT = timedelta(seconds=15)  # obstore counts this from a transfer's first request
_MAX_ATTEMPTS = 5
_ABORT_TIMEOUT_S = 3
_ACCESS_DENIED_PATTERN = re.compile("401 Unauthorized|403 Forbidden")
_STORAGE_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_STORAGE_FULL_PATTERN = re.compile(
    "|".join(rf"\(os error {code}\)" for code in _STORAGE_FULL_ERRNOS)
    + "|Insufficient Storage|StorageFull|QuotaExceeded"
)


def is_storage_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk or an exhausted quota."""
    return getattr(error, "errno", None) in _STORAGE_FULL_ERRNOS or bool(
        _STORAGE_FULL_PATTERN.search(str(error))
    )


class ObjectStore:
    def __init__(self, location: str) -> None:
        self.location = location
        self.directory: Path | None = None  # None for S3
        self._backend: LocalStore | S3Store
        if location.startswith("s3://"):
            self._backend = S3Store.from_url(
                location,
                # The default timeout is 30 s for an entire transfer, regardless of its size.
                client_options={"allow_http": True, "timeout": "24h", "read_timeout": "60s"},
                retry_config={"max_retries": 4, "retry_timeout": _RETRY_TIMEOUT},
            )
        elif "://" in location:
            raise InputError(
                f"the URL scheme {location.partition('://')[0]!r} is not supported for a store: "
                "use a directory or s3://BUCKET/PREFIX"
            )
        else:
            self.directory = Path(location).expanduser().resolve()
            create_directory(self.directory, mode=0o700)
            self._backend = LocalStore(self.directory, automatic_cleanup=True)

    async def read_object(self, key: str) -> bytes | None:
        """Return the content of `key`, or None if it does not exist."""
        if (stream := await self.stream_object(key)) is None:
            return None
        _, chunks = stream
        return b"".join([chunk async for chunk in chunks])

    async def write_object(self, key: str, data: bytes | Path | AsyncIterator[bytes]) -> None:
        async with self._translate_write_errors():
            if self.directory:
                await durable_file.replace_file(self.directory, key, data)
            elif isinstance(data, bytes | Path):
                await self._upload_object(key, data)
            else:
                await self._upload_stream(key, data)

    async def create_object(self, key: str, data: bytes) -> bool:
        """Write `key` unless it exists. Exactly one of several concurrent writers gets True."""
        for attempt_index in range(_MAX_ATTEMPTS):
            async with self._translate_write_errors():
                if self.directory:
                    if await asyncio.to_thread(durable_file.create_file, self.directory, key, data):
                        return True
                else:
                    with suppress(AlreadyExistsError):
                        await self._backend.put_async(key, data, mode="create")
                        return True
            # A retried request conflicts with its own first attempt. S3 also reports a conflict
            # (409) with a concurrent write, which may never complete.
            if (stored_data := await self.read_object(key)) is not None:
                return stored_data == data
            await asyncio.sleep(0.02 * 2**attempt_index)
        raise UnavailableError("the store keeps reporting a conflicting write: retry shortly")

    async def stream_object(self, key: str) -> tuple[int, AsyncIterator[bytes]] | None:
        """Return the size and the chunks of `key`, or None if it does not exist."""
        with _translate_errors():
            try:
                response = await self._backend.get_async(key)
            except FileNotFoundError:
                return None
        return response.meta["size"], self._iterate_chunks(key, response)

    async def fetch_file(self, key: str, download_path: Path) -> Path | None:
        """Return a local path with the content of `key`. Only S3 writes to `download_path`."""
        if self.directory:
            return self.directory / key if (self.directory / key).is_file() else None
        if (stream := await self.stream_object(key)) is None:
            return None
        _, chunks = stream
        with download_path.open("wb") as file:
            async for chunk in chunks:
                file.write(chunk)
        return download_path

    def open_object(self, key: str) -> IO[bytes]:
        """Return a blocking, seekable reader that downloads only the ranges that are read."""
        if self.directory:
            return (self.directory / key).open("rb")
        with _translate_errors():
            return io.BufferedReader(_RangeReader(self._backend, key), 2**17)

    async def list_objects(self, prefix: str) -> dict[str, float]:
        """Map each key under `prefix` to its modification time."""
        with _translate_errors():
            entries = await self._backend.list(prefix).collect_async()
        return {entry["path"]: entry["last_modified"].timestamp() for entry in entries}

    async def list_sizes(self, prefix: str) -> dict[str, int]:
        """Map each key under `prefix` to its size in bytes."""
        with _translate_errors():
            entries = await self._backend.list(prefix).collect_async()
        return {entry["path"]: entry["size"] for entry in entries}

    async def delete_objects(self, keys: Iterable[str]) -> None:
        """Delete `keys` in order, ignoring those that do not exist."""
        for key in keys:
            with _translate_errors(), suppress(FileNotFoundError):
                await self._backend.delete_async(key)

    async def check_health(self) -> None:
        """Raise `UnavailableError` unless the store responds."""
        if self.directory and not os.access(self.directory, os.W_OK):
            raise UnavailableError("the ECHOSWEEP_STORE directory is missing or read-only")
        with _translate_errors():
            async with asyncio.timeout(3):
                await self._backend.list_with_delimiter_async("probe")

    def get_free_bytes(self) -> int:
        """Return the free space of a local store."""
        assert self.directory
        with _translate_errors():
            return shutil.disk_usage(self.directory).free

    async def _iterate_chunks(self, key: str, response: "GetResult") -> AsyncIterator[bytes]:
        """Yield the content, resuming an interrupted download of the same object version."""
        size, etag = response.meta["size"], response.meta["e_tag"]
        offset = failure_count = 0
        with _translate_errors():
            while offset < size:
                try:
                    if failure_count:
                        response = await self._backend.get_async(
                            key, options={"range": {"offset": offset}, "if_match": etag}
                        )
                    async for chunk in response.stream(_DOWNLOAD_CHUNK_BYTES):
                        offset, failure_count = offset + len(chunk), 0
                        yield bytes(chunk)
                    return
                except GenericError:
                    failure_count += 1
                    if failure_count == _MAX_ATTEMPTS:
                        raise

    async def _upload_object(self, key: str, data: bytes | Path | AsyncIterator[bytes]) -> None:
        await self._backend.put_async(key, data, chunk_size=_UPLOAD_PART_BYTES, max_concurrency=2)

    async def _upload_stream(self, key: str, chunks: AsyncIterator[bytes]) -> None:
        """Upload `chunks`, and abort the multipart upload if this coroutine is cancelled.

        obstore sends the abort request only when its source raises an exception.
        """
        cancellation: asyncio.Future[Any] = asyncio.Future()

        async def iterate_until_cancelled() -> AsyncIterator[bytes]:
            while True:
                read_task = asyncio.ensure_future(anext(chunks, None))
                await asyncio.wait([read_task, cancellation], return_when=asyncio.FIRST_COMPLETED)
                if cancellation.done():
                    read_task.cancel()
                    raise UnavailableError("the upload was cancelled")
                if (chunk := read_task.result()) is None:
                    return
                yield chunk

        upload_task = asyncio.create_task(self._upload_object(key, iterate_until_cancelled()))
        try:
            await asyncio.shield(upload_task)
        except asyncio.CancelledError:
            cancellation.set_result(None)
            with suppress(Exception):
                await asyncio.wait_for(upload_task, _ABORT_TIMEOUT_S)
            raise

    @asynccontextmanager
    async def _translate_write_errors(self) -> AsyncIterator[None]:
        """Distinguish a store that rejects writes from one that is unreachable."""
        try:
            with _translate_errors():
                yield
        except UnavailableError as error:
            await self.check_health()
            raise WriteRejectedError(
                "the store rejects writes: delete finished jobs if it is full, and check the "
                "server's write permission"
            ) from error


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Log a backend error, and raise one that contains no internal path or address."""
    try:
        yield
    except (BaseError, OSError) as error:
        log_warning("store failed", error=str(error).partition("\n")[0] or type(error).__name__)
        if is_storage_full(error):
            raise StorageFullError(STORAGE_FULL_MESSAGE) from error
        if _ACCESS_DENIED_PATTERN.search(str(error)):
            raise UnavailableError(
                "the store denied access: check the server's credentials and the bucket's policy"
            ) from error
        raise UnavailableError("the store is unreachable: retry shortly") from error


class _RangeReader(io.RawIOBase):
    """A reader over range requests. obstore's reader lacks `readinto`, which h5py requires."""

    def __init__(self, backend: LocalStore | S3Store, key: str) -> None:
        self._backend, self._key = backend, key
        self._size, self._position = backend.head(key)["size"], 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, f"negative seek position {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._position + len(buffer), self._size)
        if end <= start:
            return 0
        with _translate_errors():
            data = bytes(self._backend.get_range(self._key, start=start, end=end))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
