"""The cpu engine's kernels, compiled for other instruction sets than the host's."""

import os
import platform
import subprocess
import sys

import pytest

from models.runtime.cpu_features import HAS_AVX512

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86-64")

AVX2_FEATURES = "+sse4.2,+popcnt,+avx,+avx2,+fma"
AVX512_FEATURES = AVX2_FEATURES + ",+avx512f,+avx512bw,+avx512vl"
AMX_FEATURES = AVX512_FEATURES + ",+avx512vnni,+avx512bf16,+amx-tile,+amx-bf16"

RUN_REFERENCE_TESTS = """
import sys, pytest
sys.exit(pytest.main([
    "tests/models/sparse/test_cpu.py::test_outputs_and_gradients_match[submanifold-fp32]",
    "tests/models/sparse/test_int8.py::test_representable_operands_give_the_fp32_result",
]))
"""
USE_AVX512_BLOCKING = """
from models.runtime import cpu_features as features
features.BLOCK_ROWS, features.SHORT_BLOCK_ROWS, features.BLOCK_VECTORS = 8, 8, 3
"""
PRINT_ASSEMBLY = """
from models.runtime.cpu_features import HAS_AMX
from models.sparse.backends.cpu.gemm import accumulate_product as kernel
kernel.compile(f"({'i8, ' * 11}UniTuple(i8, 3))")
print(*kernel.inspect_asm().values())
if HAS_AMX:
    from models.sparse.backends.cpu.amx import accumulate_tile_product as kernel
    kernel.compile("(f4[:,::1], i8, f4[:,::1], i4[::1], UniTuple(i8, 3), UniTuple(f4[:,::1], 2))")
    print(*kernel.inspect_asm().values())
"""


def run_script(script, cache_directory, cpu_name=None, features=None):
    """Return the output of `script`, with Numba compiling for `cpu_name` or else for the host."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    if cpu_name:
        environment |= {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_other_register_blocking_matches_the_reference(tmp_path):
    """An AVX-512 host runs the AVX2 kernels, and an AVX2 host runs AVX-512's block sizes."""
    if HAS_AVX512:
        output = run_script(RUN_REFERENCE_TESTS, tmp_path, "haswell", AVX2_FEATURES)
    else:
        output = run_script(USE_AVX512_BLOCKING + RUN_REFERENCE_TESTS, tmp_path)
    assert "2 passed" in output


@pytest.mark.skipif(sys.platform != "linux", reason="AMX is used only on Linux")
@pytest.mark.parametrize(
    ("cpu_name", "features", "mnemonics"),
    [
        ("alderlake", AVX2_FEATURES + ",+avxvnni", "vpdpbusd"),
        ("skylake-avx512", AVX512_FEATURES, "vpmaddubsw vpmaddwd zmm"),
        ("sapphirerapids", AMX_FEATURES, "vpdpbusd vdpbf16ps tileloadd tdpbf16ps tilestored"),
    ],
    ids=["AVX-VNNI", "AVX-512", "AMX"],
)
def test_kernels_compile_to_the_target_instructions(tmp_path, cpu_name, features, mnemonics):
    assembly = run_script(PRINT_ASSEMBLY, tmp_path, cpu_name, features)
    assert all(mnemonic in assembly for mnemonic in mnemonics.split())
