"""The identity and the contents of job checkpoints, in format version 1.

Every string literal here is part of the stored format. None is derived from a Python name, so
renaming a class or a field does not invalidate the checkpoints of running jobs.
"""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from models.array_types import Array
from models.spl.calibration.calibrator import Calibration
from models.spl.echoes.detection import Echoes
from models.spl.fitting.trainer import FieldTrainer
from models.spl.job import ProgressCallback
from models.spl.sensor.impulse_response import ImpulseResponses
from models.spl.sensor.pileup import Pileup
from models.spl.settings import ReconstructionSettings

ECHO_CHECKPOINT, TRAINER_CHECKPOINT = "echoes", "fit"
_CHECKSUM_CHUNK_BYTES = 2**24


def compute_checkpoint_identity(
    capture_path: Path, settings: ReconstructionSettings, report_progress: ProgressCallback
) -> str:
    """Return the size and CRC-32 of the capture file, followed by the settings."""
    checksum = 0
    with capture_path.open("rb") as file:
        while chunk := file.read(_CHECKSUM_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
            report_progress(0)  # Keeps the job responsive to a pause request.
        return f"{file.tell()} {checksum} {format_settings_identity(settings)}"


def format_settings_identity(settings: ReconstructionSettings) -> str:
    """Return the part of the checkpoint identity that depends on `settings`.

    Append a new setting only when it differs from its default, so that existing checkpoints
    keep their identity.
    """
    values = {
        "steps": settings.steps,
        "seed": settings.seed,
        "cycles": settings.cycles,
        "dead_time_s": settings.dead_time_s,
        "pose_axes": settings.pose_axes,
        "invert_poses": settings.invert_poses,
        "first_photon": settings.first_photon,
        "heads": settings.heads,
        "localisation": settings.localisation,
        "partition": settings.partition,
    }
    return f"Settings({', '.join(f'{key}={value!r}' for key, value in values.items())})"


def serialise_echoes(
    calibration: Calibration, echoes: Echoes, searched_row_count: int
) -> dict[str, Any]:
    """Return the arrays of the echo checkpoint. `searched_row_count` spans all views."""
    responses, pileup = calibration.responses, calibration.pileup
    return {
        "curves": np.stack([responses.visible, responses.hidden]),
        "whole": [
            responses.zero_bin_index,
            pileup.dead_bins,
            calibration.merge_factor,
            searched_row_count,
        ],
        "real": [pileup.cycles, calibration.photons_per_unit],
        "shut": calibration.gated_bin_mask,
        "warnings": np.array(calibration.warnings, str),
        "backscatter": calibration.backscatter_profile,
        "bounce": calibration.max_bounce_ratio,
        "position": echoes.position,
        "amplitude": echoes.amplitude,
        "error": echoes.error,
        "background": echoes.background,
    }


def deserialise_echoes(arrays: dict[str, Array]) -> tuple[Calibration, Echoes, int]:
    """Return the arguments of the `serialise_echoes` call that produced `arrays`."""
    zero_bin_index, dead_bins, merge_factor, searched_row_count = arrays["whole"].tolist()
    cycles, photons_per_unit = arrays["real"].tolist()
    calibration = Calibration(
        ImpulseResponses(zero_bin_index, *arrays["curves"]),
        Pileup(cycles, dead_bins),
        merge_factor,
        photons_per_unit,
        arrays["shut"],
        tuple(arrays["warnings"].tolist()),
        # These two keys are optional in format version 1.
        arrays.get("backscatter", np.zeros(0, np.float32)),
        float(arrays.get("bounce", 0)),
    )
    echoes = Echoes(arrays["position"], arrays["amplitude"], arrays["error"], arrays["background"])
    return calibration, echoes, searched_row_count


def serialise_trainer(trainer: FieldTrainer) -> dict[str, Any]:
    """Return the arrays of the trainer checkpoint."""
    state = {f"state{index}": tensor.cpu().numpy() for index, tensor in enumerate(trainer.state)}
    return {"done": trainer.completed_steps, "corner": trainer.occupancy.corner, **state}


def restore_trainer(trainer: FieldTrainer, arrays: dict[str, Array]) -> bool:
    """Load the checkpoint `arrays` into `trainer`, and return whether they were compatible.

    Rounding differences in another machine's echo search can change the occupancy grid. In that
    case `trainer` is not modified.
    """
    grid = trainer.occupancy
    if not np.allclose(arrays["corner"], grid.corner, rtol=0, atol=grid.step_metres / 10):
        return False
    pairs = [(tensor, arrays[f"state{index}"]) for index, tensor in enumerate(trainer.state)]
    if any(tensor.shape != saved.shape for tensor, saved in pairs):
        return False
    for tensor, saved in pairs:
        tensor.copy_(torch.from_numpy(saved))
    trainer.completed_steps = int(arrays["done"])
    return True
