"""CPU kernels that sum the votes' logits and reduce them to labels and confidences.

torch's row-wise reductions are several times slower for rows of only a few classes.
"""

import math

import numpy as np
from numba import prange
from numpy.typing import NDArray

from models.runtime.jit import compile_kernel, compile_subroutine

_BLOCK_ROWS = 256
_LOG2_E, _LN_2 = np.float32(math.log2(math.e)), np.float32(math.log(2))
# Adding this to a float32 rounds it to an integer, which the low mantissa bits then hold.
_ROUNDING_BIAS = np.float32(1.5 * 2**23)
_EXP_COEFFICIENTS = tuple(np.float32(1 / math.factorial(power)) for power in range(6, -1, -1))


@compile_kernel(parallel=True)
def add_gathered_rows(
    total: NDArray[np.float32], logits: NDArray[np.float32], rows: NDArray[np.int64]
) -> None:
    """Compute `total += logits[rows]` without a temporary array."""
    for point in prange(len(total)):
        row = np.uint64(rows[point])
        for column in range(total.shape[1]):
            total[point, column] += logits[row, column]


@compile_kernel(parallel=True, error_model="numpy")
def classify_rows(
    logits: NDArray[np.float32], labels: NDArray[np.int32], confidence: NDArray[np.float32]
) -> None:
    """Write the index of each row's first maximum, and its softmax probability."""
    for block in prange((len(logits) + _BLOCK_ROWS - 1) // _BLOCK_ROWS):
        rows = slice(block * _BLOCK_ROWS, (block + 1) * _BLOCK_ROWS)
        _classify_block(logits[rows], labels[rows], confidence[rows])


@compile_subroutine
def _classify_block(
    logits: NDArray[np.float32], labels: NDArray[np.int32], confidence: NDArray[np.float32]
) -> None:
    """Transpose the block, so that the loops over its rows are vectorised."""
    row_count, class_count = logits.shape
    columns = np.empty((class_count, _BLOCK_ROWS), np.float32)
    maxima, sums = np.empty(row_count, np.float32), np.empty(row_count, np.float32)
    for row in range(row_count):
        for label in range(class_count):
            columns[label, row] = logits[row, label]
        maxima[row], sums[row], labels[row] = logits[row, 0], 0, 0
    for label in range(1, class_count):
        for row in range(row_count):
            value, maximum, previous_label = columns[label, row], maxima[row], labels[row]
            labels[row] = np.int32(label) if value > maximum else previous_label
            maxima[row] = value if value > maximum else maximum
    for label in range(class_count):
        for row in range(row_count):
            sums[row] += _compute_exp(columns[label, row] - maxima[row])
    for row in range(row_count):
        confidence[row] = np.float32(1) / sums[row]


@compile_subroutine
def _compute_exp(x: np.float32) -> np.float32:
    """Return eˣ for x ≤ 0, to within 2e-7. Unlike a call to libm, it can be vectorised."""
    x = np.float32(-80) if x < -80 else x
    biased = np.float32(x * _LOG2_E + _ROUNDING_BIAS)
    remainder = x - (biased - _ROUNDING_BIAS) * _LN_2
    polynomial = np.float32(0)
    for coefficient in _EXP_COEFFICIENTS:
        polynomial = polynomial * remainder + coefficient
    return polynomial * np.int32((biased.view(np.int32) + 127) << 23).view(np.float32)
