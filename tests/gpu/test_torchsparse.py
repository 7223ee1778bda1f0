"""The torchsparse engine, compared with the reference engine."""

import sys

import pytest
import torch

from models.errors import EngineError
from models.js3c.architecture import Architecture
from models.js3c.features import NetworkInput
from models.js3c.network import SegmentationNet
from models.js3c.voxelisation import voxelise_batch
from models.runtime.options import RuntimeOptions
from models.sparse.backends.reference import TorchEngine
from models.sparse.backends.torchsparse import TorchsparseEngine
from models.sparse.registry import create_training_engine
from tests.gpu.support.layers import LAYERS, assert_matches_reference, make_slab


@pytest.mark.torchsparse
@pytest.mark.parametrize("point_count", [1, 700])
@pytest.mark.parametrize("name", LAYERS)
def test_layer_and_its_gradients_match_the_reference(device, name, point_count):
    clouds = [make_slab(point_count, side=20), make_slab(point_count, seed=1)]
    assert_matches_reference(TorchsparseEngine("fp32", device), LAYERS[name], clouds, 1e-5)


@pytest.mark.torchsparse
@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_network_matches_the_reference(device, precision):
    torch.manual_seed(0)
    network = SegmentationNet(Architecture(), 19).to(device).freeze_for_inference()
    position = make_slab(3000, side=100).to(device)
    inputs = [NetworkInput(position, position[2].abs())]
    engine = TorchsparseEngine(precision, device)
    actual, expected = (
        network(backend, *voxelise_batch(inputs, network.architecture, backend)).logits
        for backend in (engine, TorchEngine("fp32", device))
    )
    tolerance = 1e-5 if engine.precision == "fp32" else 1e-2
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max())


@pytest.mark.torchsparse
def test_engine_passes_the_training_self_check():
    assert create_training_engine(RuntimeOptions("torchsparse")).name == "torchsparse"


@pytest.mark.torchsparse
def test_unsupported_precision_is_rejected(device):
    with pytest.raises(EngineError, match="does not support precision bf16"):
        TorchsparseEngine("bf16", device)


def test_missing_library_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchsparse", None)
    with pytest.raises(EngineError, match="from source"):
        TorchsparseEngine("fp32", "cpu")
