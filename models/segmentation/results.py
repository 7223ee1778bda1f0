"""The result of segmenting one file. This module imports no numerical library."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class SegmentationResult:
    """The encoded output for one point cloud, with its metadata."""

    media_type: str
    model: str  # the name of the model
    digest: str  # the digest of the model
    point_count: int
    warnings: list[str]
    stage_seconds: dict[str, float]  # "read", "predict" (for the whole batch) and "write"
    body: bytes = field(default=b"", repr=False)
    # How the input was interpreted, which is `input` in JSON output.
    input_metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def frame(self) -> dict[str, str]:
        """The `up` and `units` that were used. A reply from an earlier worker has neither."""
        return {key: value for key, value in self.input_metadata.items() if key in ("up", "units")}
