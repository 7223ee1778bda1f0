"""The network as an ONNX graph, from voxel features and neighbour tables to per-voxel logits."""

from typing import Any

import torch
from torch.nn.utils import fuse_linear_bn_eval

from models.js3c.network import SegmentationNet
from models.sparse.backends.onnx.graph_builder import OnnxGraphBuilder
from models.sparse.voxel_keys import KeyLayout


def build_onnx_graph(network: SegmentationNet, dense: bool = False) -> bytes:
    """Return the serialised ONNX model of `network`, which must be in evaluation mode.

    `dense` selects the form of the convolutions, as `OnnxGraphBuilder` describes.
    """
    builder = OnnxGraphBuilder(dense)
    features = builder.add_input("features", network.stem.weight.shape[1])
    plan = builder.build_plan(torch.empty(0), KeyLayout(0, 0), len(network.architecture.widths))
    x = network.run_unet(builder, features, plan)
    hidden = builder.add_node("Relu", builder.add_affine(x, network.norm(builder, [x])))
    if network.embedding is not None:
        layers: Any = network.embedding
        linear = fuse_linear_bn_eval(layers[0], layers[1])
        projected = builder.add_node("Gemm", hidden, linear.weight, linear.bias, transB=1)
        embedded = builder.add_node("LeakyRelu", projected, alpha=layers[2].negative_slope)
        hidden = builder.add_node("Add", hidden, embedded)
    classifier = network.classifier
    logits = builder.add_node("Gemm", hidden, classifier.weight, classifier.bias, transB=1)
    return builder.serialise_model("logits", logits, classifier.out_features)
