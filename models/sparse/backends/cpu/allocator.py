"""Tuning of glibc's allocator for large, short-lived activations."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # `mallopt` parameters, from <malloc.h>
_RETAINED_BYTES = 512 << 20
_LEGACY_MAX_MMAP_THRESHOLD = 32 << 20  # the largest value that glibc accepts before 2.35


def retain_freed_memory() -> None:
    """Make glibc keep up to 512 MiB of freed memory in the process.

    By default it returns large blocks to the operating system, and the page faults when the next
    layer allocates them again take a fifth of a forward pass.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        if not libc.mallopt(_M_MMAP_THRESHOLD, _RETAINED_BYTES):
            libc.mallopt(_M_MMAP_THRESHOLD, _LEGACY_MAX_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, _RETAINED_BYTES)
