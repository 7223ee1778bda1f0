"""Both forms of the ONNX graph, compared with the reference engine."""

import pytest
import torch

from models.js3c.architecture import Architecture
from models.js3c.features import NetworkInput
from models.js3c.network import SegmentationNet
from models.js3c.serialisation.onnx_export import build_onnx_graph
from models.js3c.voxelisation import voxelise_batch
from models.sparse.backends.onnx.engine import OnnxEngine
from models.sparse.backends.reference import TorchEngine


@pytest.mark.parametrize("dense", [False, True])
def test_graph_matches_the_reference_for_isolated_and_crowded_voxels(dense):
    torch.manual_seed(0)
    network = SegmentationNet(Architecture(widths=(16, 32)), 19).freeze_for_inference()
    engine, reference = OnnxEngine(), TorchEngine()
    compute_logits = engine.load_graph(build_onnx_graph(network, dense))
    # The last cloud is large enough for ONNX Runtime to split each scatter among its threads.
    for point_count, extent in (1, 1), (50, 1000), (20_000, 30):
        inputs = [NetworkInput(torch.rand(3, point_count) * extent, torch.rand(point_count))]
        actual = compute_logits(*voxelise_batch(inputs, network.architecture, engine))
        expected = network(reference, *voxelise_batch(inputs, network.architecture, reference))
        torch.testing.assert_close(actual, expected.logits, rtol=0, atol=1e-4)
