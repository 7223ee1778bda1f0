"""A model's network, bound to an engine that has passed the self-check with its weights."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from models.js3c.features import NetworkInput
from models.js3c.network import SegmentationNet
from models.js3c.serialisation.manifest import GRAPH_FILENAME, Manifest
from models.js3c.voxelisation import voxelise_batch
from models.runtime.options import RuntimeOptions
from models.sparse.backends.reference import TorchEngine
from models.sparse.engine import Engine, Plan
from models.sparse.registry import select_engine
from models.sparse.self_check import CheckedEngine, make_check_cloud, require_engine_close

# The directory of an exported model, or a network in memory, which is not modified.
type ModelSource = Path | tuple[Manifest, SegmentationNet]


@dataclass(frozen=True)
class Runner:
    """A frozen network on one engine."""

    manifest: Manifest
    engine: Engine[Any]
    # Maps voxel features and their plan to (voxels, classes) logits.
    compute_logits: Callable[[Tensor, Plan[Any]], Tensor]


@torch.no_grad()
def create_runner(model: ModelSource, runtime: RuntimeOptions) -> Runner:
    """Load `model` on the fastest engine that `runtime` allows and that passes the self-check."""
    graph = None
    if isinstance(model, tuple):
        manifest, network = model
    else:
        # A network in memory must run without safetensors installed.
        from models.js3c.serialisation.model_directory import load_model, read_model_file

        manifest, network = load_model(model)
        if runtime.engine == "onnx" and GRAPH_FILENAME in manifest.files:
            graph = read_model_file(model, manifest, GRAPH_FILENAME)
    if runtime.engine == "onnx":
        return select_engine(runtime, partial(_create_onnx_runner, manifest, network, graph))
    return select_engine(runtime, partial(_create_module_runner, manifest, network))


def _create_module_runner(
    manifest: Manifest, network: SegmentationNet, engine: Engine[Any]
) -> Runner:
    """Run the network's modules on `engine`, after checking each layer."""
    # Each candidate gets a copy, because tensors cannot be read back after a fatal CUDA error.
    network = deepcopy(network).to(engine.device).freeze_for_inference()
    checked_engine = CheckedEngine(engine)
    network(checked_engine, *_voxelise_check_cloud(manifest, checked_engine))
    return Runner(manifest, engine, lambda features, plan: network(engine, features, plan).logits)


def _create_onnx_runner(
    manifest: Manifest, network: SegmentationNet, graph: bytes | None, engine: Any
) -> Runner:
    """Run `graph`, or a graph built from `network`, on `engine`, after checking its logits."""
    from models.js3c.serialisation.onnx_export import build_onnx_graph

    network, reference = deepcopy(network).cpu().freeze_for_inference(), TorchEngine()
    if engine.device.type == "cuda":
        graph = build_onnx_graph(network, dense=True)
    compute_logits = engine.load_graph(graph or build_onnx_graph(network))
    expected = network(reference, *_voxelise_check_cloud(manifest, reference)).logits
    actual = compute_logits(*_voxelise_check_cloud(manifest, engine))
    require_engine_close(engine, "the graph's output", actual, expected)
    return Runner(manifest, engine, compute_logits)


def _voxelise_check_cloud(manifest: Manifest, engine: Engine[Any]) -> tuple[Tensor, Plan[Any]]:
    position = make_check_cloud().to(engine.device)
    return voxelise_batch([NetworkInput(position, position[0] % 1)], manifest.architecture, engine)
