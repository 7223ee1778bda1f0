"""Progress reporting, stage timing, periodic checkpointing and pausing of a running job."""

import io
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from models.array_types import Array
from models.spl.job import (
    CheckpointStore,
    JobPaused,
    Progress,
    ProgressCallback,
    ProgressListener,
    Stage,
)

CHECKPOINT_VERSION = 1
MIN_CHECKPOINT_INTERVAL_S = 5.0
# The interval is at least this multiple of the last save's duration, which caps overhead at 5%.
CHECKPOINT_INTERVAL_FACTOR = 20
# The start and end of each stage, as fractions of the entire job.
STAGE_INTERVALS: dict[Stage, tuple[float, float]] = {
    "calibrating": (0.0, 0.1),
    "echoes": (0.1, 0.45),
    "fitting": (0.45, 0.8),
    "rendering": (0.8, 0.97),
    "writing": (0.97, 1.0),
}

type CheckpointSerialiser = Callable[[], dict[str, Any]]


class ProgressTracker:
    """Notifies `listener`, saves due checkpoints and polls `should_pause` on each update."""

    def __init__(
        self,
        listener: ProgressListener | None = None,
        checkpoints: CheckpointStore | None = None,
        should_pause: Callable[[], bool] | None = None,
    ) -> None:
        self.checkpoint_identity = ""  # Checkpoints with a different identity are ignored.
        self.warnings: list[str] = []
        self.stage_seconds: dict[str, float] = {}
        self.completed_steps = self.total_steps = 0
        self.resumed_from_step: int | None = None
        self._listener, self._checkpoints, self._should_pause = listener, checkpoints, should_pause
        self._pending_checkpoints: dict[str, CheckpointSerialiser] = {}
        self._job_fraction = 0.0
        self._next_save_time = time.monotonic() + MIN_CHECKPOINT_INTERVAL_S

    @contextmanager
    def track_stage(self, stage: Stage) -> Iterator[ProgressCallback]:
        """Time `stage`, and yield the callback that receives its completed fraction."""
        start_time, (start_fraction, end_fraction) = time.monotonic(), STAGE_INTERVALS[stage]

        def report_progress(fraction: float) -> None:
            self._update_progress(
                stage, start_fraction + (end_fraction - start_fraction) * fraction
            )

        report_progress(0)
        yield report_progress
        self.stage_seconds[stage] = round(time.monotonic() - start_time, 3)

    def schedule_checkpoint(self, name: str, serialise_state: CheckpointSerialiser) -> None:
        """Save the arrays that `serialise_state` returns as `name` when a save is next due."""
        self._pending_checkpoints[name] = serialise_state

    def load_checkpoint(self, name: str) -> dict[str, Array] | None:
        """Return the arrays of `name`, or None. A checkpoint that is unusable adds a warning."""
        data = self._checkpoints.load(name) if self._checkpoints else None
        if data is None:
            return None
        try:
            arrays = dict(np.load(io.BytesIO(data)))
        except (zipfile.BadZipFile, EOFError, ValueError):
            arrays = {}
        if "version" not in arrays or "identity" not in arrays:
            cause = "is corrupt"
        elif arrays["version"] != CHECKPOINT_VERSION:
            cause = f"has format version {arrays['version']}, not {CHECKPOINT_VERSION}"
        elif arrays["identity"] != self.checkpoint_identity:
            cause = "belongs to a different capture or different options"
        else:
            return arrays
        self.warnings.append(
            f"the checkpoint `{name}` {cause}: restarted that stage from the capture"
        )
        return None

    def _update_progress(self, stage: Stage, job_fraction: float) -> None:
        self._job_fraction = max(self._job_fraction, job_fraction)
        if self._listener:
            self._listener(
                Progress(
                    stage,
                    self._job_fraction,
                    self.completed_steps,
                    self.total_steps,
                    self.resumed_from_step,
                    tuple(self.warnings),
                )
            )
        pause_requested = self._should_pause is not None and self._should_pause()
        if pause_requested or time.monotonic() > self._next_save_time:
            self._save_pending_checkpoints()
        if pause_requested:
            raise JobPaused

    def _save_pending_checkpoints(self) -> None:
        start_time = time.monotonic()
        while self._checkpoints and self._pending_checkpoints:
            name = next(iter(self._pending_checkpoints))
            arrays = self._pending_checkpoints.pop(name)()
            buffer = io.BytesIO()
            np.savez(
                buffer, version=CHECKPOINT_VERSION, identity=self.checkpoint_identity, **arrays
            )
            self._checkpoints.save(name, buffer.getvalue())
        end_time = time.monotonic()
        self._next_save_time = end_time + max(
            MIN_CHECKPOINT_INTERVAL_S, CHECKPOINT_INTERVAL_FACTOR * (end_time - start_time)
        )
