"""The hyperparameters of the network. This module imports no numerical library."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """The defaults match the authors' released checkpoint.

    The names, order and defaults of the fields determine a model's digest.
    """

    voxels_per_metre: float = 20.0
    widths: tuple[int, ...] = (16, 32, 48, 64, 80, 96, 112)  # channels at each U-Net level
    residual: bool = True
    embedding: bool = True
    features: tuple[str, ...] = ("intensity",)  # from `models.js3c.features.FEATURE_NAMES`
    # If set, the number of submanifold convolutions at each level. Skip connections are then
    # added instead of concatenated, and `residual` is unused. The decoder lacks the last level.
    encoder_depths: tuple[int, ...] = ()
    decoder_depths: tuple[int, ...] = ()
