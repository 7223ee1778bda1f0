"""Translation of failed memory allocations into messages that name the input."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from models.errors import LimitError

# Torch reports a failed allocation as a `RuntimeError` with one of these texts.
_ALLOCATION_FAILURE_PATTERN = re.compile(
    r"can't allocate memory|not enough memory|out of memory|bad_alloc"
)


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or bool(_ALLOCATION_FAILURE_PATTERN.search(str(error)))


@contextmanager
def translate_memory_errors(subject: object) -> Iterator[None]:
    """Re-raise a failed allocation as a `LimitError` that names `subject`."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise LimitError(
            f"out of memory while processing {subject}: use a smaller input, or a machine with "
            "more memory"
        ) from error
