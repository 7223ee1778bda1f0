"""Validation of the averaged weights during a training run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from models.array_types import Array
from models.datasets.label_space import IGNORE_INDEX
from models.datasets.scans import ScanReader
from models.datasets.semantic_kitti import Frame
from models.js3c.features import NetworkInput
from models.js3c.voxelisation import convert_to_voxel_units
from models.training.evaluation import calibration
from models.training.evaluation.metrics import ConfusionMatrix
from models.training.trainer import Trainer

CALIBRATION_POINT_STRIDE = 16


@torch.no_grad()
def validate_model(trainer: Trainer, frames: Sequence[Frame], reader: ScanReader) -> dict[str, Any]:
    """Return the one-vote scores and the fitted `temperature`. The processes share `frames`."""
    group, device, model = trainer.process_group, trainer.engine.device, trainer.averaged_model
    confusion = ConfusionMatrix(reader.scheme.names)
    sums = np.zeros((len(calibration.CANDIDATE_TEMPERATURES), calibration.BIN_COUNT))
    for frame in frames[group.rank :: group.size]:
        scan = reader.read_scan(frame)
        position = convert_to_voxel_units(scan.xyz.T, model.architecture.voxels_per_metre)
        has_intensity = not np.isnan(scan.intensity[0])
        intensity = torch.from_numpy(scan.intensity).to(device) if has_intensity else None
        inputs = [NetworkInput(position.to(device), intensity)]
        output, point_rows = model.segment_inputs(trainer.engine, inputs)
        predicted = output.logits.argmax(1)[point_rows].cpu().numpy()
        truth = reader.label_space.resolve_truth(scan.label.astype(np.intp), predicted)
        confusion.add_labels(truth, predicted)
        indices = np.flatnonzero(truth != IGNORE_INDEX)[::CALIBRATION_POINT_STRIDE]
        logits = output.logits[point_rows[torch.tensor(indices).to(device)]].cpu().numpy()
        sums += calibration.compute_temperature_sums(logits, (truth == predicted)[indices])

    def reduce_sum(values: Array) -> Array:
        return (
            (group.reduce_mean(torch.tensor(values).double().to(device)) * group.size).cpu().numpy()
        )

    confusion.counts[:] = reduce_sum(confusion.counts).round()
    temperature = calibration.select_temperature(reduce_sum(sums))
    return confusion.compute_segmentation_scores() | {"temperature": temperature}
