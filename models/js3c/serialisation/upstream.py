"""The JS3C-Net authors' checkpoints: state dicts whose keys determine the architecture."""

import pickle
import re
from pathlib import Path

import torch
from torch import Tensor

from models.clouds.class_schemes import ClassScheme
from models.errors import ModelError
from models.js3c.architecture import Architecture
from models.js3c.network import SegmentationNet
from models.js3c.serialisation.checkpoint import Checkpoint
from models.js3c.serialisation.manifest import Manifest
from models.js3c.serialisation.weights import require_matching_shapes

RELEASED_VOXEL_SIZE_M = 0.05

# The keys that only completion and training use.
_IGNORED_KEYS = re.compile(r"complet_head\.|voxelpool\.|(seg|complet)_sigma(s_sq)?$")
_UNET_PREFIX = "seg_head.sparseModel.2"
# The upstream names, under `seg_head`, of the modules outside the U-Net.
_OUTER_MODULE_NAMES = {
    "stem": "sparseModel.1",
    "norm": "sparseModel.3",
    "embedding.0": "shape_embedding.conv",
    "embedding.1": "shape_embedding.bn.bn",
    "classifier": "linear",
}


def load_upstream_checkpoint(path: Path, scheme: ClassScheme, voxel_size_m: float) -> Checkpoint:
    """Read an upstream state dict, and convert it to `SegmentationNet`'s keys and shapes."""
    upstream_state = {
        key: tensor
        for key, tensor in _read_state_dict(path).items()
        if not _IGNORED_KEYS.match(key)
    }
    architecture = _infer_architecture(upstream_state, 1 / voxel_size_m)
    class_count = len(scheme.categories)
    classifier_rows = upstream_state.get("seg_head.linear.weight", torch.empty(0)).shape[:1]
    if classifier_rows not in [(), (0,), (class_count,)]:
        raise ModelError(
            f"{path} has {classifier_rows[0]} classes, and {scheme.name} has {class_count}: "
            "select the matching class scheme with --classes"
        )
    template = SegmentationNet(architecture, class_count).state_dict()
    upstream_keys = {key: _to_upstream_key(key, architecture.residual) for key in template}
    require_matching_shapes(
        upstream_state,
        {upstream_keys[key]: _to_upstream_shape(key, tensor) for key, tensor in template.items()},
    )
    state = {
        key: upstream_state[upstream_keys[key]].reshape(tensor.shape)
        for key, tensor in template.items()
    }
    return Checkpoint(Manifest(architecture, scheme), state)


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    """Load a `.pth` file without running pickled code, and strip DataParallel's key prefix."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is corrupt or contains pickled code, which is never run: download it again, "
            "or save only the model's state_dict()"
        ) from error
    except OSError:
        raise
    except Exception as error:  # `torch.load` has no exception type of its own.
        raise ModelError(
            f"{path} is corrupt or is not a PyTorch checkpoint: copy or download it again"
        ) from error
    if not isinstance(state, dict) or not all(
        isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in state.items()
    ):
        raise ModelError(f"{path} is not a state dict: save only the model's state_dict()")
    return {key.removeprefix("module."): tensor for key, tensor in state.items()}


def _infer_architecture(state: dict[str, Tensor], voxels_per_metre: float) -> Architecture:
    residual = f"{_UNET_PREFIX}.0.1.0.weight" in state
    widths: list[int] = []
    while (key := _to_upstream_key(f"encoders.{len(widths)}.first.norm.weight", residual)) in state:
        widths.append(state[key].numel())
    if not widths:
        raise ModelError(
            f"the file is not a JS3C-Net checkpoint: it has no U-Net under the key {_UNET_PREFIX}"
        )
    embedding = any(key.startswith("seg_head.shape_embedding.") for key in state)
    return Architecture(voxels_per_metre, tuple(widths), residual, embedding)


def _to_upstream_key(key: str, residual: bool) -> str:
    """Return the upstream key of a key in `SegmentationNet`'s state dict."""
    module, parameter = key.rsplit(".", 1)
    if module in _OUTER_MODULE_NAMES:
        return f"seg_head.{_OUTER_MODULE_NAMES[module]}.{parameter}"
    # Upstream, each level is nested in the previous one, and a layer is an index in a Sequential.
    # A norm directly precedes its convolution.
    encoder, inner, decoder = ("0.1", "2.1", "4.1") if residual else ("0", "1.1", "3")
    sequential, index = {
        "encoders.first": (encoder, 1),
        "encoders.second": (encoder, 3),
        "downs": (inner, 1),
        "ups": (inner, 4),
        "decoders.first": (decoder, 1),
        "decoders.second": (decoder, 3),
        "decoders.shortcut": ("4", 0),
    }[re.sub(r"\.\d+|\.norm", "", module)]
    nesting = f".{inner}.2" * int(module.split(".")[1])
    return f"{_UNET_PREFIX}{nesting}.{sequential}.{index - module.endswith('.norm')}.{parameter}"


def _to_upstream_shape(key: str, tensor: Tensor) -> Tensor:
    """Return a view of `tensor` with the shape that it has upstream."""
    if key.endswith("shortcut.weight"):
        return tensor[0]
    if key == "embedding.0.weight":
        return tensor[:, :, None]
    return tensor[:, None] if tensor.ndim == 3 else tensor  # Upstream kernels have a group axis.
