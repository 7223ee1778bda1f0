"""Writes the objects of a local store so that they survive a power cut.

obstore's local backend never calls fsync, and its create-only write requires hard links.
"""

import asyncio
import errno
import fcntl
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from models.atomic_file import sync_path

# obstore omits every name that ends in "#" and digits from its listings.
_LOCK_FILENAME = "lock#0"
_LOCK_TIMEOUT_S = 10
_MAX_OPEN_ATTEMPTS = 10
_NO_HARD_LINK_ERRNOS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


async def replace_file(root: Path, key: str, data: bytes | Path | AsyncIterator[bytes]) -> None:
    """Atomically write `data` to `root / key`, and return once it is on disk."""

    def publish_file(file: IO[bytes]) -> None:
        _sync_file(file).replace(root / key)
        _sync_ancestors(root, key)

    def write_content(content: bytes | Path) -> None:
        with _open_temporary_file(root / key) as file:
            if isinstance(content, Path):
                with content.open("rb") as source:
                    shutil.copyfileobj(source, file)
            else:
                file.write(content)
            publish_file(file)

    if isinstance(data, bytes | Path):
        return await asyncio.to_thread(write_content, data)
    with _open_temporary_file(root / key) as file:
        async for chunk in data:
            await asyncio.to_thread(file.write, chunk)
        return await asyncio.to_thread(publish_file, file)


def create_file(root: Path, key: str, data: bytes) -> bool:
    """Atomically write `root / key` unless it exists, and return whether it was written."""
    path = root / key
    with _open_temporary_file(path) as file:
        file.write(data)
        temporary_path = _sync_file(file)
        try:
            path.hardlink_to(temporary_path)
            was_created = True
        except FileExistsError:
            was_created = False
        except OSError as error:
            if error.errno not in _NO_HARD_LINK_ERRNOS:
                raise
            with _lock_store(root):  # SMB and FUSE volumes
                if was_created := not path.exists():
                    temporary_path.rename(path)
    # The caller acts on an existing file too, and its writer may not have flushed it yet.
    _sync_ancestors(root, key)
    return was_created


@contextmanager
def _open_temporary_file(path: Path) -> Iterator[IO[bytes]]:
    temporary_path = path.with_name(f"{path.name}#{secrets.randbits(60)}")
    for remaining_attempts in reversed(range(_MAX_OPEN_ATTEMPTS)):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = temporary_path.open("xb")
            break
        except (FileNotFoundError, FileExistsError):  # a deletion removed an empty directory
            if not remaining_attempts:
                raise
    try:
        with file:
            yield file
    finally:
        temporary_path.unlink(missing_ok=True)
        with suppress(OSError):
            path.parent.rmdir()  # succeeds only if a failed write left the directory empty


def _sync_file(file: IO[bytes]) -> Path:
    """Close `file`, flush it to disk, and return its path. SMB cannot rename an open file."""
    file.close()
    sync_path(path := Path(file.name))
    return path


def _sync_ancestors(root: Path, key: str) -> None:
    """Flush each directory up to `root`, since another writer may have just created one."""
    for directory in Path(key).parents:
        with suppress(FileNotFoundError):  # the object was deleted in the meantime
            sync_path(root / directory)


@contextmanager
def _lock_store(root: Path) -> Iterator[None]:
    """Hold the store's exclusive lock, which the kernel releases if this process dies."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    with (root / _LOCK_FILENAME).open("ab") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.005)
        yield
