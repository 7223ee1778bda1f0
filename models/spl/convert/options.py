"""The options of a conversion. This module imports no numerical library."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from models.errors import InputError
from models.spl.settings import PoseAxes
from models.validation import check_choice, check_range

PoseUnits = Literal["m", "cm", "mm", "ft"]
METRES_PER_POSE_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048}
# The image size of the Adaps ADS6311, which its text files do not record.
ADS6311_ROW_COUNT, ADS6311_COLUMN_COUNT = 192, 256


@dataclass(frozen=True)
class ConversionOptions:
    """Metadata that the input files lack. Each field is a flag of `echosweep convert`.

    `bin_width_s`, `zero_bin` and `response` refer to the bins of the input, before `bin_range`
    and `merge_bins` are applied.
    """

    axes: str | None = None
    variable: str | None = None
    channel: int | None = None
    rows: int = ADS6311_ROW_COUNT
    columns: int = ADS6311_COLUMN_COUNT
    bin_range: Sequence[float] | None = None  # (start, stop), with stop excluded.
    merge_bins: int = 1
    bin_width_s: float | None = None
    zero_bin: float | None = None
    cycles: float | None = None
    dead_time_s: float | None = None
    fov_deg: Sequence[float] | None = None
    intrinsics: Sequence[float] | None = None  # (fx, fy, cx, cy)
    distortion: Sequence[float] | None = None
    rays: Path | None = None
    config: Path | None = None
    lens: str | None = None
    poses: Path | None = None
    query_poses: Path | None = None
    pose_axes: PoseAxes | None = None  # None selects the convention of the input format.
    invert_poses: bool = False
    pose_units: PoseUnits = "m"
    offset: Path | None = None
    response: Path | None = None

    def __post_init__(self) -> None:
        check_range("--rows", self.rows, 1)
        check_range("--columns", self.columns, 1)
        check_range("--merge-bins", self.merge_bins, 1, 2**31)
        check_choice("--pose-units", self.pose_units, METRES_PER_POSE_UNIT)
        bounds = self.bin_range
        if bounds is not None and not (
            len(bounds) == 2
            and 0 <= bounds[0] < bounds[1] < 2**53
            and all(bound % 1 == 0 for bound in bounds)
        ):
            raise InputError(
                f"--bin-range is {list(bounds)}: specify two integers START,STOP with "
                "0 <= START < STOP"
            )
