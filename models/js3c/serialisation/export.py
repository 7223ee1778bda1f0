"""The conversion of a checkpoint to a model directory that a worker can serve."""

from pathlib import Path

import safetensors.torch

from models.clouds.class_schemes import SEMANTIC_KITTI, ClassScheme
from models.errors import ModelError
from models.js3c.serialisation.checkpoint import Checkpoint, load_checkpoint
from models.js3c.serialisation.manifest import (
    COMPLETION_FILENAME,
    GRAPH_FILENAME,
    MANIFEST_FILENAME,
    WEIGHTS_FILENAME,
    Manifest,
)
from models.js3c.serialisation.model_directory import write_model
from models.js3c.serialisation.onnx_export import build_onnx_graph
from models.js3c.serialisation.upstream import RELEASED_VOXEL_SIZE_M, load_upstream_checkpoint
from models.js3c.serialisation.weights import build_network


def read_checkpoint(
    path: Path, scheme: ClassScheme | None = None, voxel_size: float | None = None
) -> Checkpoint:
    """Read a checkpoint file, the JS3C-Net authors' state dict, or a run directory.

    A run directory gives its best checkpoint, or its last one if it has no best. `scheme` and
    `voxel_size` (in metres) apply only to the authors' files, which record neither.
    """
    if path.is_dir():
        matches = [file for name in ("best", "last") for file in path.glob(f"{name}.safetensors")]
        if not matches:
            raise ModelError(
                f"{path} contains no checkpoint: pass a run directory of `echosweep train`"
            )
        path = matches[0]
    if path.suffix != ".safetensors":
        return load_upstream_checkpoint(
            path, scheme or SEMANTIC_KITTI, voxel_size or RELEASED_VOXEL_SIZE_M
        )
    if scheme or voxel_size:
        raise ModelError(
            f"{path} records its own classes and voxel size: omit --classes and --voxel-size"
        )
    return load_checkpoint(path)


def export_model(
    checkpoint: Checkpoint,
    directory: Path,
    compact: bool = False,
    completion_file: bytes | None = None,
) -> Manifest:
    """Write a model to `directory`. With `compact`, it has fp16 weights and no ONNX graph."""
    is_occupied = directory.is_file() or (directory.exists() and any(directory.iterdir()))
    if is_occupied and not (directory / MANIFEST_FILENAME).exists():
        raise ModelError(f"{directory} exists and is not an exported model: choose another path")
    state = {
        name: tensor.half() if compact and tensor.ndim > 1 else tensor.contiguous()
        for name, tensor in checkpoint.segmentation_state.items()
    }
    network = build_network(checkpoint.manifest, state).freeze_for_inference()
    file_contents = {WEIGHTS_FILENAME: safetensors.torch.save(state)}
    if completion_file:
        file_contents[COMPLETION_FILENAME] = completion_file
    if not compact:
        file_contents[GRAPH_FILENAME] = build_onnx_graph(network)
    return write_model(directory, checkpoint.manifest, file_contents)
