"""Compile the kernels that a GPU would run, without a GPU, and print a JSON report.

    python -m tests.gpu.support.dry_run [--all]

--all adds training of the released and the starter's architectures in every precision.
The real host code runs on CPU tensors, and a Triton hook records each launch instead of making it.
This needs its own process, because Triton cannot both interpret and compile.
"""

import json
import re
import subprocess
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from models.js3c.architecture import Architecture
from models.js3c.features import NetworkInput
from models.js3c.network import SegmentationNet
from models.js3c.serialisation.manifest import STARTER_DIRECTORY, read_manifest
from models.js3c.voxelisation import voxelise_batch
from models.runtime import triton_launch
from models.sparse.backends.triton.engine import TritonEngine
from models.spl.backends.triton.factory import create_triton_kernels
from models.spl.backends.triton.renderer import TRITON_PASSES
from models.spl.backends.triton.search import TritonBinReductions
from models.spl.backends.triton.self_check import evaluate_kernels
from tests.gpu.support.layers import make_slab, run_layer


class FakeDriver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def record_kernels(function, *arguments):
    """Return the distinct kernels that `function` launches, by their Triton cache keys."""
    kernels = {}

    def record_launch(key, fn, compile, **_):
        source = ASTSource(
            fn.jit_function, compile["signature"], compile["constants"], compile["configs"][0]
        )
        options = {name: compile[name] for name in ("num_warps", "num_stages", "enable_fp_fusion")}
        kernels[fn.name, key] = source, options
        return True

    triton.knobs.runtime.jit_cache_hook = record_launch
    function(*arguments)
    return kernels


def run_network(precision, point_count, with_gradients, architecture=Architecture()):
    engine, network = TritonEngine(precision, "cpu"), SegmentationNet(architecture, 19).eval()
    inputs = [NetworkInput(make_slab(point_count, side=point_count), None)]
    with torch.set_grad_enabled(with_gradients):
        logits = network(engine, *voxelise_batch(inputs, network.architecture, engine)).logits
    if with_gradients:
        logits.sum().backward()


def run_widest_layer(precision):
    layer = ("submanifold", (96, 96), 96, True, True)
    run_layer(TritonEngine(precision, "cpu"), layer, [make_slab(9)])


def run_reconstruction(rays, bins):
    list(
        evaluate_kernels(
            create_triton_kernels(torch.device("cpu")),
            TritonBinReductions,
            TRITON_PASSES,
            rays,
            bins,
        )
    )


def find_differing_kernels(recordings):
    """Return the cache keys that some recordings have and others lack."""
    keys = list(map(set, recordings))
    return sorted(set.union(*keys) - set.intersection(*keys))


def describe_kernel(source, options, capability):
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    ptx = kernel.asm["ptx"]
    (cubin,) = (path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    cuobjdump = triton.knobs.nvidia.cuobjdump.path
    usage = subprocess.check_output([cuobjdump, "--dump-resource-usage", cubin], text=True)
    register_count, spilled_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "name": kernel.name,
        "capability": capability,
        "shared_bytes": kernel.metadata.shared,
        "register_count": register_count,
        "spilled_bytes": spilled_bytes,
        "tf32": ".tf32" in ptx,
        "float_atomics": bool(re.search(r"\b(atom|red)\.\S*\.b?f\d\d", ptx)),
        "half_precision": any(dtype in ("*bf16", "*fp16") for dtype in source.signature.values()),
        "tensor_cores": "mma." in ptx,
        "pipelined_loads": "cp.async" in ptx,
    }


def print_report(include_training):
    triton.runtime.driver.set_active(FakeDriver())
    triton_launch.INTERPRETED = True  # only so that the engine accepts CPU tensors
    serving = record_kernels(run_network, "bf16", 100, False)
    spl = [record_kernels(run_reconstruction, *size) for size in ((1, 16), (16, 33), (37, 672))]
    kernels_by_capability = {80: dict(spl[0]), 90: serving | spl[0]}
    architectures = Architecture(), read_manifest(STARTER_DIRECTORY).architecture
    for precision in "fp32", "bf16", "fp16":
        for kernels in kernels_by_capability.values():
            kernels |= record_kernels(run_widest_layer, precision)
            for architecture in architectures if include_training else []:
                kernels |= record_kernels(run_network, precision, 100, True, architecture)
    by_size = [record_kernels(run_network, "bf16", count, True) for count in (1, 16, 37, 2000)]
    report = {
        "serving_kernel_count": len(serving),
        "size_dependent_kernels": find_differing_kernels(by_size) + find_differing_kernels(spl),
        "compiled": [
            describe_kernel(*kernel, capability)
            for capability, kernels in kernels_by_capability.items()
            for kernel in kernels.values()
        ],
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    print_report("--all" in sys.argv)
