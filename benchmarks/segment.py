"""Times the released architecture on the CPU: scaling, inference against spconv, and training.

python -m benchmarks.segment [--spconv-python PYTHON] [--cpu-time] [SCAN.bin ...]
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import psutil
import torch
import typer

from benchmarks.spconv_process import start_spconv_process
from benchmarks.timing import Clock, measure_median_times
from models.array_types import Array
from models.clouds.class_schemes import SEMANTIC_KITTI
from models.datasets.synthetic.street import simulate_sweep
from models.js3c.architecture import Architecture
from models.js3c.features import NetworkInput
from models.js3c.network import SegmentationNet
from models.js3c.serialisation.checkpoint import Checkpoint
from models.js3c.serialisation.export import export_model
from models.js3c.serialisation.manifest import STARTER_DIRECTORY, Manifest
from models.js3c.serialisation.model_directory import load_model
from models.js3c.voxelisation import convert_to_voxel_units, voxelise_batch
from models.runtime.cpu_features import HAS_INT8, detect_bf16_mode
from models.runtime.options import RuntimeOptions
from models.segmentation.segmenter import Segmenter
from models.sparse.backends.cpu.engine import CpuEngine
from models.sparse.engine import Engine
from models.sparse.layers import SparseConv
from models.sparse.registry import create_training_engine

CPU_RUNTIMES = [
    RuntimeOptions("cpu", "fp32"),
    *([] if detect_bf16_mode() is None else [RuntimeOptions("cpu", "bf16")]),
]
INFERENCE_RUNTIMES = [*CPU_RUNTIMES, *([RuntimeOptions("cpu", "int8")] if HAS_INT8 else [])]
TORCH_RUNTIME = RuntimeOptions("torch", "fp32", "cpu")
ONNX_RUNTIME = RuntimeOptions("onnx", "fp32", "cpu")
STARTER_NAME = "starter"
DENSE_NAME, DENSE_SIZE = "dense product", 1536
PAUSE_S = 0.05


def main(
    files: Annotated[list[Path] | None, typer.Argument(help="Default: simulated sweeps.")] = None,
    rounds: int = 5,
    spconv_python: Annotated[
        Path, typer.Option(help="A Python that has spconv. `make bench` installs one.", exists=True)
    ] = Path(".venv-3.12/bin/python"),
    cpu_time: Annotated[
        bool, typer.Option(help="Measure CPU time, for a busy machine. Set OMP_NUM_THREADS=1.")
    ] = False,
) -> None:
    clock = _read_cpu_seconds if cpu_time else time.perf_counter
    scans = [np.fromfile(file, np.float32).reshape(-1, 4) for file in files or []]
    scans = scans or [simulate_sweep(seed).points for seed in range(3)]
    with tempfile.TemporaryDirectory() as directory:
        model_directory = Path(directory)
        torch.manual_seed(0)
        state = SegmentationNet(Architecture(), 19).state_dict()
        export_model(Checkpoint(Manifest(Architecture(), SEMANTIC_KITTI), state), model_directory)
        # This runs first, because a child process inherits its parent's peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(benchmark_scaling, model_directory, scans[0], rounds, clock).result()
        benchmark_inference(model_directory, scans, rounds, spconv_python, clock)
        benchmark_training(model_directory, scans[0], rounds, clock)


def benchmark_inference(
    model_directory: Path, scans: list[Array], rounds: int, spconv_python: Path, clock: Clock
) -> None:
    """Print each engine's latency, its speed-up over spconv, and its agreement with `torch`."""
    segmenters = {
        _format_runtime(runtime): Segmenter(model_directory, runtime)
        for runtime in [TORCH_RUNTIME, ONNX_RUNTIME, *INFERENCE_RUNTIMES]
    }
    for runtime in INFERENCE_RUNTIMES:
        segmenters[f"{STARTER_NAME} {runtime.precision}"] = Segmenter(STARTER_DIRECTORY, runtime)
    matrix = torch.rand(DENSE_SIZE, DENSE_SIZE)
    dense_call = {DENSE_NAME: partial(torch.matmul, matrix, matrix)}
    times_by_scan = []
    with start_spconv_process(spconv_python, model_directory, scans) as predict_with_spconv:
        for index, scan in enumerate(scans):
            calls = {"spconv": partial(predict_with_spconv, index)} | {
                name: partial(_predict_labels, segmenter, scan)
                for name, segmenter in segmenters.items()
            }
            times_by_scan.append(measure_median_times(calls | dense_call, rounds, PAUSE_S, clock))
            if index == 0:
                labels = {name: call() for name, call in calls.items()}
    print(f"\nPoints to labels, one vote, {len(scans)} scans, {torch.get_num_threads()} threads")
    for name in labels:
        ratios = [times["spconv"] / times[name] for times in times_by_scan]
        agreement = np.mean(labels[name] == labels[_format_runtime(TORCH_RUNTIME)])
        print(
            f"{name:14}{1e3 * statistics.mean(times[name] for times in times_by_scan):7.1f} ms"
            f"{statistics.mean(ratios):6.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
            + ("" if name.startswith(STARTER_NAME) else f"  {agreement:.2%} of labels")
        )
    dense_seconds = statistics.mean(times[DENSE_NAME] for times in times_by_scan)
    multiply_adds = statistics.mean(_count_multiply_adds(model_directory, scan) for scan in scans)
    fp32_seconds = statistics.mean(times["cpu fp32"] for times in times_by_scan)
    print(
        f"cpu fp32 does {multiply_adds / fp32_seconds / 1e9:.1f} G multiply-adds a second, and a "
        f"dense fp32 product does {DENSE_SIZE**3 / dense_seconds / 1e9:.1f} G"
    )


def benchmark_training(model_directory: Path, scan: Array, rounds: int, clock: Clock) -> None:
    """Print the time of one training step on each engine."""
    network = load_model(model_directory)[1]
    optimiser = torch.optim.AdamW(network.parameters(), fused=True)
    labels = torch.randint(19, (len(scan),))

    def run_step(engine: Engine[Any]) -> None:
        sweep = NetworkInput(convert_to_voxel_units(scan[:, :3], 20), torch.tensor(scan[:, 3]))
        features, plan = voxelise_batch([sweep], network.architecture, engine)
        logits = network(engine, features, plan, plan.point_to_voxel).logits
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimiser.step()

    steps = {
        _format_runtime(runtime): partial(run_step, create_training_engine(runtime))
        for runtime in [TORCH_RUNTIME, *CPU_RUNTIMES]
    }
    times = measure_median_times(steps, rounds, clock=clock)
    reference_seconds = times[_format_runtime(TORCH_RUNTIME)]
    print("\nA training step on one scan: plan, forward, loss, backward and AdamW")
    for name, seconds in times.items():
        print(f"{name:14}{1e3 * seconds:7.1f} ms{reference_seconds / seconds:6.1f}x")


def benchmark_scaling(model_directory: Path, scan: Array, rounds: int, clock: Clock) -> None:
    """Print the latency on ten translated copies of `scan`, shuffled to remove memory locality."""
    large = np.concatenate([scan + np.array([0, 192 * i, 0, 0], np.float32) for i in range(10)])
    large = np.random.default_rng(0).permutation(large)
    print(f"{len(large):,} points against {len(scan):,}")
    cases = [(model_directory, runtime, _format_runtime(runtime)) for runtime in CPU_RUNTIMES]
    for path, runtime, name in [*cases, (STARTER_DIRECTORY, CPU_RUNTIMES[-1], STARTER_NAME)]:
        predict = partial(_predict_labels, Segmenter(path, runtime))
        calls = {"single": partial(predict, scan), "large": partial(predict, large)}
        times = measure_median_times(calls, rounds, clock=clock)
        print(f"{name:14}{1e3 * times['large']:7.1f} ms{times['large'] / times['single']:6.1f}x")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"peak memory {peak / (1e9 if sys.platform == 'darwin' else 1e6):.2f} GB", flush=True)


def _count_multiply_adds(model_directory: Path, scan: Array) -> int:
    """Return the multiply-adds of the convolutions, counting only the pairs that exist."""
    network = load_model(model_directory)[1].freeze_for_inference()
    layer_counts = []

    def count_layer(layer: Any, arguments: Any, output: torch.Tensor) -> None:
        kernel_map = arguments[2]
        pair_count = len(output) if kernel_map is None else int(kernel_map.pair_counts.sum())
        layer_counts.append(pair_count * layer.weight[0].numel())

    for module in network.modules():
        if isinstance(module, SparseConv):
            module.register_forward_hook(count_layer)
    engine = CpuEngine("fp32")
    position = convert_to_voxel_units(scan[:, :3], network.architecture.voxels_per_metre)
    with torch.no_grad():
        network(
            engine, *voxelise_batch([NetworkInput(position, None)], network.architecture, engine)
        )
    return sum(layer_counts)


def _read_cpu_seconds() -> float:
    """Return the CPU time of this process and of its running children, which include spconv."""
    child_times = [child.cpu_times() for child in psutil.Process().children()]
    return time.process_time() + sum(times.user + times.system for times in child_times)


def _predict_labels(segmenter: Segmenter, scan: Array) -> Array:
    return segmenter.predict(scan[:, :3], scan[:, 3], votes=1).labels


def _format_runtime(runtime: RuntimeOptions) -> str:
    return f"{runtime.engine} {runtime.precision}"


if __name__ == "__main__":
    typer.run(main)
