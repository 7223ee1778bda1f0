"""The interface between a reconstruction and its caller. It imports no numerical library."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from models.atomic_file import write_atomically

Stage = Literal["calibrating", "echoes", "fitting", "rendering", "writing"]

# The media type of each result file, by file name.
RESULT_FILES = {
    "depth.npz": "application/octet-stream",
    "foreground.ply": "application/octet-stream",
    "hidden.ply": "application/octet-stream",
    "hidden_mesh.ply": "application/octet-stream",
    "preview.png": "image/png",
    "field.safetensors": "application/octet-stream",
    "report.json": "application/json",
}


@dataclass(frozen=True)
class Progress:
    """A snapshot of a running reconstruction."""

    stage: Stage
    fraction: float  # Of the entire job, approximately proportional to elapsed time.
    step: int = 0  # The number of completed training steps.
    steps: int = 0  # The total number of training steps, or 0 before training starts.
    resumed_from_step: int | None = None  # 0 if the checkpoint contained only echoes.
    warnings: tuple[str, ...] = ()  # Cumulative.


type ProgressListener = Callable[[Progress], None]
# Receives the completed fraction of a stage, and may raise `JobPaused`.
type ProgressCallback = Callable[[float], None]
# Receives the completed and the total amount of work, in any unit.
type ProgressCountCallback = Callable[[float, float], None]


def ignore_progress(*_: float) -> None:
    """Discard a progress update. This is the default for both callback types."""


def scale_progress(report_progress: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """Return a callback that maps a subtask's fraction onto the interval [`start`, `end`]."""
    return lambda fraction: report_progress(start + (end - start) * fraction)


@dataclass(frozen=True)
class ReconstructionResult:
    """The summary of a completed reconstruction."""

    files: tuple[str, ...]
    warnings: tuple[str, ...]
    resumed_from_step: int | None
    report: dict[str, Any]  # The content of report.json.


class JobPaused(Exception):
    """Raised when the caller requests a pause, after pending checkpoints have been saved."""


class CheckpointStore(Protocol):
    """A key-value store for checkpoints."""

    def load(self, name: str) -> bytes | None:
        """Return the checkpoint `name`, or None if it does not exist."""

    def save(self, name: str, data: bytes) -> None:
        """Atomically create or replace the checkpoint `name`."""


@dataclass(frozen=True)
class DirectoryCheckpointStore:
    """A `CheckpointStore` with one file per checkpoint."""

    directory: Path

    def load(self, name: str) -> bytes | None:
        path = self.directory / name
        return path.read_bytes() if path.exists() else None

    def save(self, name: str, data: bytes) -> None:
        with write_atomically(self.directory / name) as temporary_path:
            temporary_path.write_bytes(data)
