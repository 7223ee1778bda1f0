"""Small in-memory models with seeded weights, and requests for them."""

import numpy as np
import torch

from models.clouds.class_schemes import SEMANTIC_KITTI
from models.js3c.architecture import Architecture
from models.js3c.features import FEATURE_NAMES
from models.js3c.network import SegmentationNet
from models.js3c.serialisation.manifest import Manifest
from models.segmentation.segmenter import PredictionRequest
from tests.gpu.support.layers import make_slab


def make_small_model(widths=(16, 32)):
    """Return the manifest and the network of a model that uses every input feature."""
    torch.manual_seed(0)
    architecture = Architecture(widths=widths, features=FEATURE_NAMES)
    network = SegmentationNet(architecture, len(SEMANTIC_KITTI.categories))
    for name, statistic in network.named_buffers():
        if "running" in name:
            statistic += 0.1 * torch.randn_like(statistic)
    return Manifest(architecture, SEMANTIC_KITTI), network


def make_request(point_count, votes=1, seed=0, intensity=True):
    """Return a request for the logits of a random slab, with intensities if `intensity`."""
    xyz = make_slab(point_count, seed, side=30).T.numpy() / 20
    return PredictionRequest(xyz, np.abs(xyz[:, 0]) if intensity else None, votes, logits=True)
