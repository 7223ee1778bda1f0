"""The settings of a training run, and the presets. This module imports no numerical library.

The field names are the keys of configuration files and checkpoints.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from models.js3c.architecture import Architecture
from models.js3c.serialisation.manifest import MAX_VOTES
from models.validation import DEFAULT_MAXIMUM, declare_option


def _declare_range(default: float, minimum: float, maximum: float = DEFAULT_MAXIMUM) -> Any:
    return declare_option(default, minimum=minimum, maximum=maximum)


def _declare_probability(default: float) -> Any:
    return _declare_range(default, 0, 1)


@dataclass(frozen=True)
class Augmentation:
    """Probabilities apply per sample. A value of 0 disables a transform."""

    mix: float = _declare_probability(0.4)  # Swap a sector or elevation bands with another scan.
    paste: float = _declare_range(36.0, 0, 1000)  # Mean paste attempts per 360 degrees.
    kerbs: float = _declare_probability(0.4)  # Raise a strip of road to a sidewalk.
    kerbs_after: int = _declare_range(0, 0)  # The first batch index that uses `kerbs`.
    look_higher: float = _declare_probability(0.15)  # Extend tall structures above the top beam.
    drop_beams: float = _declare_probability(0.35)  # Keep every second to fourth beam.
    thin: float = _declare_probability(0.2)  # Subsample the points; doubled with `drop_beams`.
    drop_intensity: float = _declare_probability(0.3)
    distort_intensity: float = _declare_range(0.25, 0, 1)  # Deviation of log gain and log gamma.
    scale: float = _declare_range(0.08, 0, 0.5)  # Maximum relative change of the uniform scale.
    stretch: float = _declare_range(0.05, 0, 0.3)  # Deviation of the linear map's diagonal.
    skew: float = _declare_range(0.025, 0, 0.3)  # Deviation of its off-diagonal entries.
    warp: float = _declare_range(0.15, 0, 2)  # Maximum amplitude of height waves, in metres.
    jitter: float = _declare_range(0.012, 0, 0.5)  # Maximum deviation of range noise, in metres.
    tilt_deg: float = _declare_range(0.0, 0, 30)  # Deviation of the tilt of one sample in four.
    merge: float = _declare_probability(0.0)  # Merge adjacent posed sweeps into a map.
    pose_noise: float = _declare_range(0.04, 0, 1)  # Maximum deviation of their poses, in metres.
    voxel_thin: float = _declare_probability(0.0)  # Apply a voxel filter; tripled for a map.
    scan_patterns: float = _declare_probability(0.0)  # Simulate another type of scanner.


@dataclass(frozen=True)
class Recipe:
    """The defaults suit a CPU and a few hundred scans."""

    architecture: Architecture = Architecture(
        voxels_per_metre=10.0,
        widths=(32, 32, 48, 64, 80, 96),
        features=("contrast", "no_intensity", "occupied", "offset", "relief"),
    )
    augmentation: Augmentation = Augmentation()
    seed: int = _declare_range(0, 0, 2**63 - 1)

    steps: int = _declare_range(12000, 1)
    epochs: int = _declare_range(0, 0)  # If nonzero, `steps` is derived from the scan count.
    max_minutes: float = _declare_range(
        0.0, 0
    )  # If nonzero, a time limit that the schedule follows.
    batch: int = _declare_range(4, 1, 1024)  # Samples per forward pass.
    accumulate: int = _declare_range(1, 1)  # Forward passes per step and process.
    sector_deg: float = _declare_range(80.0, 5, 360)  # The azimuth span of a sample.
    place_radius_m: float = _declare_range(12.0, 0)  # Scans this close share one sampling weight.

    optimiser: Literal["muon", "adamw", "adam"] = "muon"
    learning_rate: float = _declare_range(3e-3, 0, 1)
    weight_decay: float = _declare_range(0.2, 0, 10)
    schedule: Literal["linear", "stepped"] = "linear"
    clip: float = _declare_range(5.0, 0)  # The maximum gradient norm, or 0 for no limit.
    averaging: float = _declare_range(0.02, 0, 1)  # The EMA horizon, as a fraction of the run.

    loss_on: Literal["voxels", "points"] = "voxels"
    class_weight_power: float = _declare_range(0.2, 0, 1)  # Exponent of max count / class count.
    lovasz: float = _declare_range(1.0, 0)  # The weight of the Lovász loss.

    temperature: float | None = _declare_range(
        1.0, 0.05, 20
    )  # None fits it on the validation split.

    unlabelled_fraction: float = _declare_range(0.5, 0, 0.95)  # Of samples, with unlabelled scans.
    pseudo_label_threshold: float = _declare_probability(0.9)  # The teacher's minimum confidence.

    completion: bool | None = None  # None enables it if the training scans have voxel targets.
    completion_crop: int = _declare_range(48, 16, 256)  # Voxels along x and y; the grid has 256.
    completion_samples: int = _declare_range(1, 1)  # Samples per batch with a completion crop.
    interaction: bool = True  # Point-voxel interaction.
    uncertainty: bool = True  # Learned task weights.

    votes: int = _declare_range(1, 1, MAX_VOTES)  # The exported model's default.
    checkpoint_every: int = _declare_range(200, 1)
    validate_every: int = _declare_range(1000, 1)
    validation_scans: int = _declare_range(50, 1)  # The maximum count, evenly spaced.
    loaders: int = _declare_range(0, 0, 256)  # Data loader processes.
    cache_mb: int = _declare_range(1024, 0)  # The size of the scan cache, over all loaders.


# Fewer steps at a lower learning rate limit forgetting of the parent model.
FINE_TUNING_DEFAULTS: dict[str, Any] = {"steps": 1500, "learning_rate": 1e-3, "validate_every": 250}
_NO_AUGMENTATION = Augmentation(*(0 for _ in fields(Augmentation)))
_PAPER_RECIPE = Recipe(
    architecture=Architecture(),
    augmentation=replace(_NO_AUGMENTATION, stretch=0.1, skew=0.1),
    epochs=100,
    batch=6,
    sector_deg=360.0,
    place_radius_m=0.0,
    optimiser="adam",
    learning_rate=1e-3,
    weight_decay=1e-4,
    schedule="stepped",
    clip=0.0,
    averaging=0.0,
    loss_on="points",
    class_weight_power=1 / 3,
    lovasz=0.0,
    completion=True,
    completion_crop=256,
    completion_samples=1024,
    votes=10,
    validation_scans=1000,
    loaders=4,
)
PRESETS = {
    "default": Recipe(),
    "paper": _PAPER_RECIPE,
    "paper-poss": replace(
        _PAPER_RECIPE,
        architecture=Architecture(voxels_per_metre=10.0, residual=False, embedding=False),
        batch=4,
        interaction=False,
    ),
}
