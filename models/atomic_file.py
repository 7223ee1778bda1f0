"""Atomic and durable file replacement: no partial file is visible, even after a power failure."""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

from models.errors import InputError

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NUMPY_SHORT_WRITE_PATTERN = re.compile(r"\d+ requested and \d+ written")  # It has no errno.


def require_replaceable(path: Path) -> None:
    """Raise `InputError` if `path` exists and is read-only or is not a regular file."""
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} exists and is not a regular file: choose another output path")
    # A rename ignores the permissions of its target, and so does `os.access` for root.
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise InputError(f"{path} is read-only: make it writable, or choose another output path")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block raises no exception.

    The temporary path has the same directory and suffix as `path`. A read-only `path` is never
    replaced, and a full disk raises an `OSError` whose filename is `path`. The content and the
    directory entry are on disk when the block exits.
    """
    require_replaceable(path)
    create_directory(path.parent)
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.partial{path.suffix}")
    try:
        yield temporary_path
        sync_path(temporary_path)
        temporary_path.replace(path)
        sync_path(path.parent)
    except OSError as error:
        if _NUMPY_SHORT_WRITE_PATTERN.fullmatch(str(error)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from error
        if error.errno in _NO_SPACE_ERRNOS:
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def create_directory(directory: Path, mode: int = 0o777) -> None:
    """Create `directory` and its missing ancestors, and flush each new entry to disk."""
    missing = list(takewhile(lambda path: not path.exists(), [directory, *directory.parents]))
    directory.mkdir(mode, parents=True, exist_ok=True)
    for path in missing:
        sync_path(path.parent)


def sync_path(path: Path) -> None:
    """Flush a file's content or a directory's entries to disk, if its file system allows that."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # a directory can be writable without being readable
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # directories on SMB and FUSE
            raise
    finally:
        os.close(descriptor)
