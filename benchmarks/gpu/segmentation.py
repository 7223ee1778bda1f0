"""Segmentation on a GPU, from points in host memory to labels in host memory, and training."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.gpu.profiling import describe_gpu_work
from benchmarks.timing import measure_median_times
from models.clouds.class_schemes import SEMANTIC_KITTI
from models.errors import EngineError
from models.js3c.architecture import Architecture
from models.js3c.features import NetworkInput
from models.js3c.network import SegmentationNet
from models.js3c.serialisation.manifest import STARTER_DIRECTORY, Manifest, read_manifest
from models.js3c.voxelisation import convert_to_voxel_units, voxelise_batch
from models.runtime.options import RuntimeOptions
from models.segmentation.segmenter import Segmenter
from models.sparse.engine import Engine
from models.sparse.registry import create_training_engine

type Scan = NDArray[np.float32]
type Predictor = Callable[[Scan, int], Any]  # from a scan and a vote count to labels

REFERENCE = "torch fp32"
RUNTIMES = [
    RuntimeOptions("torch", "fp32"),
    RuntimeOptions("triton", "bf16"),
    RuntimeOptions("triton", "fp32"),
]
RUNTIMES_BY_OPTIONAL_PACKAGE = {
    "onnxruntime": RuntimeOptions("onnx", "fp32"),
    "torchsparse": RuntimeOptions("torchsparse", "fp16"),
}


def benchmark_segmentation(scans: list[Scan], round_count: int, rehearse: bool) -> None:
    released, starter = Architecture(), read_manifest(STARTER_DIRECTORY).architecture
    if rehearse:
        released = replace(released, widths=(16, 16))
        starter = replace(released, features=starter.features)
    torch.manual_seed(0)
    network = SegmentationNet(released, len(SEMANTIC_KITTI.names))
    optional = [
        options for name, options in RUNTIMES_BY_OPTIONAL_PACKAGE.items() if find_spec(name)
    ]
    predictors = _create_predictors(network, RUNTIMES + optional)
    peers = _create_spconv_predictors(network, scans[0])
    _compare_predictors("The released architecture", predictors | peers, scans, 1, round_count)
    _compare_predictors("The released architecture", predictors, scans, 10, round_count)
    starter_network = SegmentationNet(starter, len(SEMANTIC_KITTI.names))
    predictors = _create_predictors(starter_network, RUNTIMES[:2])
    _compare_predictors("The starter's architecture", predictors, scans, 1, round_count)
    _compare_training_steps(network, scans[0], round_count)


def _create_predictors(
    network: SegmentationNet, runtimes: list[RuntimeOptions]
) -> dict[str, Predictor]:
    def predict_labels(segmenter: Segmenter, scan: Scan, vote_count: int) -> NDArray[np.int32]:
        return segmenter.predict(scan[:, :3], scan[:, 3], vote_count).labels

    model = Manifest(network.architecture, SEMANTIC_KITTI), network
    predictors: dict[str, Predictor] = {}
    for runtime in runtimes:
        name = _format_runtime(runtime)
        try:
            predictors[name] = partial(predict_labels, Segmenter(model, runtime))
        except EngineError as error:
            print(f"{name} does not run: {error}")
        if name == "triton bf16" and torch.cuda.is_available():
            eager = Segmenter(model, runtime, use_cuda_graphs=False)
            predictors[f"{name} eager"] = partial(predict_labels, eager)
    return predictors


def _create_spconv_predictors(network: SegmentationNet, scan: Scan) -> dict[str, Predictor]:
    if not (find_spec("spconv") and torch.cuda.is_available()):
        return {}
    from benchmarks.spconv_peer import SpconvNetwork

    def predict_labels(peer: SpconvNetwork, scan: Scan, vote_count: int) -> Any:
        return peer.predict_labels(torch.from_numpy(scan).cuda()).cpu().numpy()

    predictors: dict[str, Predictor] = {}
    for name, dtype in ("spconv fp32", torch.float32), ("spconv fp16", torch.float16):
        try:
            peer = SpconvNetwork(deepcopy(network).to("cuda", dtype).freeze_for_inference())
            predict_labels(peer, scan, 1)
            predictors[name] = partial(predict_labels, peer)
        except Exception as error:  # Each spconv build supports one CUDA version, or none.
            print(f"{name} does not run: {error}")
    return predictors


def _compare_predictors(
    title: str,
    predictors: Mapping[str, Predictor],
    scans: list[Scan],
    vote_count: int,
    round_count: int,
) -> None:
    def create_task(predict: Predictor) -> Callable[[], object]:
        scan_cycle = cycle(scans)
        return lambda: predict(next(scan_cycle), vote_count)

    tasks = {name: create_task(predict) for name, predict in predictors.items()}
    times = measure_median_times(tasks, round_count)
    print(f"\n{title}, {np.mean(list(map(len, scans))):,.0f} points, votes: {vote_count}")
    expected = predictors[REFERENCE](scans[0], vote_count)
    for name, predict in predictors.items():
        agreement = np.mean(predict(scans[0], vote_count) == expected)
        print(f"{_format_time(name, times)}  {agreement:.2%} of labels agree")
        if torch.cuda.is_available():
            print(f"    {describe_gpu_work(partial(predict, scans[0], vote_count))}")


def _compare_training_steps(network: SegmentationNet, scan: Scan, round_count: int) -> None:
    engines = {_format_runtime(runtime): create_training_engine(runtime) for runtime in RUNTIMES}
    device = engines[REFERENCE].device
    optimiser = torch.optim.AdamW(network.to(device).parameters(), fused=True)
    position = convert_to_voxel_units(scan[:, :3], network.architecture.voxels_per_metre)
    inputs = [NetworkInput(position.to(device), torch.tensor(scan[:, 3], device=device))]
    labels = torch.randint(len(SEMANTIC_KITTI.names), (len(scan),), device=device)

    def run_step(engine: Engine[Any]) -> float:
        features, plan = voxelise_batch(inputs, network.architecture, engine)
        logits = network(engine, features, plan, plan.point_to_voxel).logits
        loss = torch.nn.functional.cross_entropy(logits, labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()  # waits for the GPU

    tasks = {name: partial(run_step, engine) for name, engine in engines.items()}
    times = measure_median_times(tasks, round_count)
    print("\nA training step on one scan")
    print(*(_format_time(name, times) for name in engines), sep="\n")


def _format_runtime(runtime: RuntimeOptions) -> str:
    return f"{runtime.engine} {runtime.precision}"


def _format_time(name: str, times: Mapping[str, float]) -> str:
    return f"{name:18}{1e3 * times[name]:9.2f} ms{times[REFERENCE] / times[name]:7.1f}x"
