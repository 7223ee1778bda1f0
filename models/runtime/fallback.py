"""Fallback from an engine that fails to initialise to the next candidate."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from models.errors import EngineError

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate[T]:
    """An engine to try on a device. `create` initialises it and runs its self-check."""

    engine_name: str
    device: torch.device
    create: Callable[[], T]


def create_with_fallback[T](candidates: Iterable[Candidate[T]], *, allow_fallback: bool) -> T:
    """Return the result of the first candidate whose `create` does not raise.

    Each candidate that failed before it is logged as a warning. If `allow_fallback` is False,
    only the first candidate is tried, and an `EngineError` from it propagates unchanged. Any
    other failure to create an engine raises an `EngineError` that lists the causes.
    """
    failures: list[str] = []
    for candidate in candidates:
        name, device = candidate.engine_name, candidate.device
        try:
            result = candidate.create()
        except Exception as error:  # Compilers and drivers raise their own exception types.
            # Only the text is stored, because the traceback references the engine's tensors.
            failures.append(f"the {name} engine failed on {device} ({str(error) or repr(error)})")
            if allow_fallback:
                continue
            if isinstance(error, EngineError):
                raise
            raise EngineError(f"{failures[0]}: choose another engine or device") from error
        for failure in failures:
            _logger.warning("%s; using the %s engine on %s", failure, name, device)
        return result
    raise EngineError(f"{'; '.join(failures)}: choose another engine or device")
