"""Decorators that compile Numba kernels, and the invalidation of their disk cache."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import caching

_SOURCE_ROOT = Path(__file__).parents[2]  # the directory that contains the `models` package
_IMPORT_PATTERN = re.compile(r"^from (models\.[\w.]+) import", re.MULTILINE)

# The decorator for a function that only kernels call. It omits the Python and C entry points and
# the cache file, which shortens compilation at the first start.
compile_subroutine = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)


def compile_kernel[FunctionT: Callable[..., Any]](
    **options: Any,
) -> Callable[[FunctionT], FunctionT]:
    """Return `numba.njit(**options)` with a disk cache, if any cache directory is writable."""

    def decorate_function(function: FunctionT) -> FunctionT:
        dispatcher = numba.njit(**options)(function)
        numba.config.CACHE_LOCATOR_CLASSES = _CACHE_LOCATORS
        with suppress(RuntimeError):  # No directory is writable, so each process compiles.
            dispatcher.enable_caching()
        return cast(FunctionT, dispatcher)

    return decorate_function


class _ImportAwareStampMixin:
    """Invalidates a cached kernel when its source file or any module that it imports changes.

    Numba checks only the kernel's own file, although the machine code also contains the imported
    functions and constants.
    """

    _py_file: str

    def get_source_stamp(self) -> bytes:
        return _hash_source_with_imports(Path(self._py_file))


class UserProvidedLocator(_ImportAwareStampMixin, caching.UserProvidedCacheLocator):
    """Locates the cache in `NUMBA_CACHE_DIR`."""


class InTreeLocator(_ImportAwareStampMixin, caching.InTreeCacheLocator):
    """Locates the cache in the source file's `__pycache__` directory."""


class UserWideLocator(_ImportAwareStampMixin, caching.UserWideCacheLocator):
    """Locates the cache in the user's cache directory."""


_CACHE_LOCATORS = ",".join(
    f"{__name__}.{locator.__name__}"
    for locator in (UserProvidedLocator, InTreeLocator, UserWideLocator)
)


@cache
def _hash_source_with_imports(source_path: Path) -> bytes:
    """Return the SHA-256 of a file and of its transitive `from models.… import` dependencies."""
    paths, digest = [source_path], hashlib.sha256()
    for path in paths:
        digest.update(source := path.read_bytes())
        for module_name in _IMPORT_PATTERN.findall(source.decode()):
            module_path = _SOURCE_ROOT / module_name.replace(".", "/")
            if module_path.is_dir():
                dependencies = sorted(module_path.glob("*.py"))
            else:
                dependencies = [module_path.with_suffix(".py")]
            paths += [dependency for dependency in dependencies if dependency not in paths]
    return digest.digest()
