"""The instruction set extensions of the processor that Numba compiles for."""

import ctypes
import sys
from functools import cache

from numba.core.registry import cpu_target

_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
HAS_AVX512 = "+avx512f" in _FEATURES
HAS_BF16 = "+avx512bf16" in _FEATURES
HAS_AMX = HAS_BF16 and "+amx-bf16" in _FEATURES and sys.platform == "linux"
HAS_INT8 = ("+avx512bw" if HAS_AVX512 else "+avx2") in _FEATURES
HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in _FEATURES

# The GEMM accumulates BLOCK_ROWS rows of up to BLOCK_VECTORS 16-float vectors in registers. That
# is 24 of AVX-512's 32 registers, 12 of AVX2's 16, and 24 of NEON's 32. A short block is for the
# last rows, and for int8, which needs more registers for intermediate values.
BLOCK_ROWS, SHORT_BLOCK_ROWS, BLOCK_VECTORS = (8, 8, 3) if HAS_AVX512 else (6, 4, 1)

# The GEMM modes: fp32 multiply-add, AVX-512 BF16 dot product, AMX bf16 tiles, and int8 dot product.
FP32, BF16, AMX, INT8 = range(4)

# From Linux's <asm/unistd_64.h> and <asm/prctl.h>, and the index of the AMX tile data state.
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


@cache
def detect_bf16_mode() -> int | None:
    """Return the fastest bf16 GEMM mode that this process may use, or None if there is none."""
    arguments = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    if HAS_AMX and ctypes.CDLL(None).syscall(*arguments) == 0:
        return AMX
    return BF16 if HAS_BF16 else None
