"""Reconstruction options and capture size limits. This module imports no numerical library."""

from dataclasses import dataclass
from typing import Literal

from models.validation import declare_option, validate_fields

MAX_STEPS = 200_000
PoseAxes = Literal["opencv", "opengl"]


@dataclass(frozen=True)
class ReconstructionSettings:
    """Each field is a query option of `POST /reconstruct` and a flag of the command.

    A new field must also be added to `checkpoint.format_settings_identity`.
    """

    steps: int | None = declare_option(
        None,
        "Number of training steps. Default: four passes over the rays, and at least 300.",
        minimum=1,
        maximum=MAX_STEPS,
    )
    seed: int = declare_option(
        0, "Random seed for field initialisation and ray sampling.", minimum=0, maximum=2**32 - 1
    )
    cycles: int | None = declare_option(
        None,
        "Laser cycles per histogram. Overrides the capture's value.",
        minimum=1,
        maximum=10**15,
    )
    dead_time_s: float | None = declare_option(
        None, "Detector dead time in seconds. Overrides the capture's value.", minimum=0, maximum=1
    )
    pose_axes: PoseAxes = declare_option(
        "opencv", "Sensor axes of the poses: opencv (y down, z forward) or opengl (y up, z back)."
    )
    invert_poses: bool = declare_option(False, "Interpret the poses as world-to-sensor transforms.")
    first_photon: bool = declare_option(
        True, "Model pile-up. If disabled, the counts are modelled as Poisson variables."
    )
    heads: int = declare_option(
        2,
        "Number of field heads: 2 fits one per layer, and 1 fits one density to both echoes.",
        minimum=1,
        maximum=2,
    )
    localisation: float = declare_option(
        0.05,
        "Weight of the loss that concentrates density at the echo ranges.",
        minimum=0,
        maximum=100,
    )
    partition: float = declare_option(
        0.05, "Weight of the loss that assigns each echo to one head.", minimum=0, maximum=100
    )

    def __post_init__(self) -> None:
        validate_fields(self)


@dataclass(frozen=True)
class CaptureLimits:
    """The configurable upper bounds on the size of a capture."""

    max_bytes: int = 8 * 2**30
    max_bins: int = 4_000_000_000  # views × rows × columns × bins
    max_rays: int = 16_000_000  # (views + query views) × rows × columns
