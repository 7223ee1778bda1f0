"""Temporary directories that are cleaned up even if their process is killed."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "echosweep-scratch-"
_MIN_ORPHAN_AGE_S = 5  # a newer directory may not have been locked yet


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a new locked directory under TMPDIR, after removing any that are not locked."""
    for directory in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if time.time() - directory.stat().st_mtime > _MIN_ORPHAN_AGE_S:
                with _lock_directory(directory):
                    shutil.rmtree(directory)
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name, _lock_directory(Path(name)):
        yield Path(name)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock, or raise `OSError` if another process holds it."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
