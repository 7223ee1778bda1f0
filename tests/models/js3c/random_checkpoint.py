"""Small checkpoints with seeded random weights."""

import torch

from models.clouds.class_schemes import SEMANTIC_KITTI
from models.js3c.architecture import Architecture
from models.js3c.network import SegmentationNet
from models.js3c.serialisation.checkpoint import Checkpoint
from models.js3c.serialisation.manifest import Manifest


def make_random_checkpoint(seed=0, **architecture_fields):
    torch.manual_seed(seed)
    architecture = Architecture(**{"widths": (16, 32, 48), **architecture_fields})
    state = SegmentationNet(architecture, 19).state_dict()
    for name, tensor in state.items():
        if tensor.ndim == 1:
            tensor.uniform_(*((-0.2, 0.2) if name.endswith(("bias", "mean")) else (0.7, 1.3)))
    return Checkpoint(Manifest(architecture, SEMANTIC_KITTI), state)
