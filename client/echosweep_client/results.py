"""The server's responses as Python objects."""

import io
import json
from dataclasses import dataclass, field, fields
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The result for one cloud. Each array has one row per input point, in input order."""

    labels: NDArray[np.int32]  # an index into `classes`, or -1 for an invalid point
    confidence: NDArray[np.float32]
    logits: NDArray[np.float32] | None  # (points, classes), if requested
    classes: list[str]
    raw_ids: list[int]  # each class's id in label files
    counts: dict[str, int]  # the number of points per class
    warnings: list[str]
    model: dict[str, Any]  # the model's name and digest, the engine, precision and votes
    input: dict[str, Any]  # how the server interpreted the input

    @classmethod
    def from_npz(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data)) as arrays:
            return cls(
                labels=arrays["labels"],
                confidence=arrays["confidence"],
                logits=arrays.get("logits"),
                **{name: arrays[name].tolist() for name in ("classes", "raw_ids", "warnings")},
                **{name: json.loads(arrays[name].item()) for name in ("counts", "model", "input")},
            )

    def mask(self, *names: str) -> NDArray[np.bool_]:
        """Return a mask of the points that belong to any of the classes `names`."""
        if unknown_names := [name for name in names if name not in self.classes]:
            raise ValueError(
                f"unknown class {unknown_names[0]!r}: expected one of {', '.join(self.classes)}"
            )
        return np.isin(self.labels, [self.classes.index(name) for name in names])


@dataclass(frozen=True)
class Job:
    """A snapshot of a reconstruction job at the time it was fetched."""

    id: str
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    stage: str
    progress: float  # 0 to 1
    step: int
    steps: int
    seconds_left: float | None
    resumed_from_step: int | None
    warnings: list[str]
    error: str | None
    files: list[str]
    options: dict[str, Any]
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        """Parse a job document, ignoring any fields that a newer server has added."""
        values = {field.name: document[field.name] for field in fields(cls)}
        timestamp_names = [name for name, value in values.items() if name.endswith("_at") and value]
        values |= {name: datetime.fromisoformat(values[name]) for name in timestamp_names}
        return cls(**values)

    @property
    def ended(self) -> bool:
        return self.status not in ("queued", "running")


@dataclass(frozen=True)
class FolderReport:
    """The outcome of `Client.segment_folder` for each input file."""

    written: dict[Path, Path] = field(default_factory=dict)  # input path to output path
    skipped: list[Path] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)
    warnings: dict[Path, list[str]] = field(default_factory=dict)
