"""Triton implementations of the `BinReductions` of the echo search.

Each kernel evaluates λ and its Jacobian in registers, without writing them to global memory.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.runtime.triton_launch import choose_block_rows, count_blocks, launch_kernel
from models.spl.backends.triton.responses import (
    BROADENED,
    HIDDEN,
    PHASES_PER_BIN,
    VISIBLE,
    interpolate_response,
)
from models.spl.sensor import echo_search

_BACKGROUND, _AMPLITUDE, _POSITION, _BROADENING, _ECHO_COUNT = map(
    tl.constexpr,
    (
        echo_search.BACKGROUND,
        echo_search.AMPLITUDE,
        echo_search.POSITION,
        echo_search.BROADENING,
        echo_search.ECHO_COUNT,
    ),
)
_MAX_ECHOES, _PARAMETER_COUNT, _FIT_COLUMN_COUNT = map(
    tl.constexpr,
    (echo_search.MAX_ECHOES, echo_search.PARAMETER_COUNT, echo_search.FIT_COLUMN_COUNT),
)
_SIZE_ARGUMENTS = [
    "column_count",
    "ray_count",
    "bin_count",
    "zero_bin_index",
    "tap_count",
    "first_tap",
    "end_tap",
]


class TritonBinReductions(echo_search.BinReductions):
    max_batch_bins = 2**24

    def compute_rate(self, fits: Tensor) -> Tensor:
        rate = fits.new_empty(len(fits), len(self.bins))
        self._launch_kernel(_compute_rate, fits, rate)
        return rate

    def linearise_likelihood(
        self, counts: Tensor, exposure: Tensor, fits: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        parameter_count = echo_search.PARAMETER_COUNT
        deviance, information, score = (
            counts.new_empty(len(counts), *shape, dtype=torch.float64)
            for shape in ((), (parameter_count, parameter_count), (parameter_count, 1))
        )
        self._launch_kernel(
            _linearise_likelihood,
            fits,
            counts.contiguous(),
            exposure.contiguous(),
            deviance,
            information,
            score,
        )
        return deviance, information, score

    def correlate_pulse(
        self, counts: Tensor, exposure: Tensor, fits: Tensor, whitening: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        score, information, explained = (counts.new_empty(counts.shape) for _ in range(3))
        inputs = counts.contiguous(), exposure.contiguous(), whitening.float().contiguous()
        self._launch_kernel(
            _correlate_pulse,
            fits,
            *inputs,
            score,
            information,
            explained,
            *self.responses.core_taps,
        )
        return score, information, explained

    def _launch_kernel(self, kernel: Any, fits: Tensor, *arguments: Tensor | int) -> None:
        ray_count, bin_count = len(fits), len(self.bins)
        block_sizes = {
            "BLOCK_RAYS": choose_block_rows(ray_count, 4, 512),
            "BLOCK_BINS": choose_block_rows(bin_count, 32, 256),
        }
        response_arguments = self.table, self.responses.zero_bin_index, self.responses.tap_count
        grid = (count_blocks(ray_count, block_sizes["BLOCK_RAYS"]),)
        launch_kernel(
            kernel,
            grid,
            fits.contiguous(),
            fits.shape[1],
            *response_arguments,
            ray_count,
            bin_count,
            *arguments,
            **block_sizes,
        )


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _compute_rate(
    fits: tl.tensor,
    column_count: tl.tensor,
    table: tl.tensor,
    zero_bin_index: tl.tensor,
    tap_count: tl.tensor,
    ray_count: tl.tensor,
    bin_count: tl.tensor,
    out: tl.tensor,
    BLOCK_RAYS: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
) -> None:
    ray = _get_ray_indices(ray_count, BLOCK_RAYS)
    for start in range(0, bin_count, BLOCK_BINS):
        bin_index = start + tl.arange(0, BLOCK_BINS)[None, :]
        rate, _ = _evaluate_rate(
            fits + ray * column_count, column_count, table, zero_bin_index, tap_count, bin_index
        )
        tl.store(out + ray * bin_count + bin_index, rate, bin_index < bin_count)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _linearise_likelihood(
    fits: tl.tensor,
    column_count: tl.tensor,
    table: tl.tensor,
    zero_bin_index: tl.tensor,
    tap_count: tl.tensor,
    ray_count: tl.tensor,
    bin_count: tl.tensor,
    counts: tl.tensor,
    exposure: tl.tensor,
    deviances: tl.tensor,
    informations: tl.tensor,
    scores: tl.tensor,
    BLOCK_RAYS: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
) -> None:
    ray = _get_ray_indices(ray_count, BLOCK_RAYS)
    deviance = tl.zeros((BLOCK_RAYS, BLOCK_BINS), tl.float64)
    information = tl.zeros((BLOCK_RAYS, _PARAMETER_COUNT, _PARAMETER_COUNT), tl.float64)
    score = tl.zeros((BLOCK_RAYS, _PARAMETER_COUNT, BLOCK_BINS), tl.float32)
    for start in range(0, bin_count, BLOCK_BINS):
        bin_index = start + tl.arange(0, BLOCK_BINS)[None, :]
        bin_counts = tl.load(counts + ray * bin_count + bin_index, bin_index < bin_count, 0.0)
        bin_exposure = tl.load(exposure + ray * bin_count + bin_index, bin_index < bin_count, 0.0)
        rate, jacobian = _evaluate_rate(
            fits + ray * column_count, column_count, table, zero_bin_index, tap_count, bin_index
        )
        # Use float64, because step acceptance compares nearly equal, large deviances.
        deviance += bin_exposure * rate.to(tl.float64) - bin_counts * tl.log(rate.to(tl.float64))
        weighted = jacobian * (bin_exposure / rate)[:, None, :]
        information += tl.dot(weighted, tl.permute(jacobian, 0, 2, 1), input_precision="ieee")
        score += jacobian * (bin_counts / rate - bin_exposure)[:, None, :]
    parameter = tl.arange(0, _PARAMETER_COUNT)
    row = ray * _PARAMETER_COUNT + parameter[None, :]
    tl.store(deviances + ray, 2 * tl.sum(deviance, 1, keep_dims=True))
    tl.store(
        informations + row[:, :, None] * _PARAMETER_COUNT + parameter[None, None, :], information
    )
    tl.store(scores + row, tl.sum(score, 2))


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _correlate_pulse(
    fits: tl.tensor,
    column_count: tl.tensor,
    table: tl.tensor,
    zero_bin_index: tl.tensor,
    tap_count: tl.tensor,
    ray_count: tl.tensor,
    bin_count: tl.tensor,
    counts: tl.tensor,
    exposure: tl.tensor,
    whitening: tl.tensor,
    scores: tl.tensor,
    informations: tl.tensor,
    explained_informations: tl.tensor,
    first_tap: tl.tensor,
    end_tap: tl.tensor,
    BLOCK_RAYS: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
) -> None:
    """Correlate each block of bins with the pulse, as a product with a banded Toeplitz matrix."""
    ray = _get_ray_indices(ray_count, BLOCK_RAYS)
    for start in range(0, bin_count, BLOCK_BINS):
        output_bin = start + tl.arange(0, BLOCK_BINS)[None, :]
        score = tl.zeros((BLOCK_RAYS, BLOCK_BINS), tl.float32)
        information = tl.zeros((BLOCK_RAYS, BLOCK_BINS), tl.float32)
        cross_terms = tl.zeros((BLOCK_RAYS * _PARAMETER_COUNT, BLOCK_BINS), tl.float32)
        end = tl.minimum(start + BLOCK_BINS + end_tap - 1 - zero_bin_index, bin_count)
        for source in range(tl.maximum(start + first_tap - zero_bin_index, 0), end, BLOCK_BINS):
            bin_index = source + tl.arange(0, BLOCK_BINS)[None, :]
            bin_counts = tl.load(counts + ray * bin_count + bin_index, bin_index < bin_count, 0.0)
            bin_exposure = tl.load(
                exposure + ray * bin_count + bin_index, bin_index < bin_count, 0.0
            )
            rate, jacobian = _evaluate_rate(
                fits + ray * column_count, column_count, table, zero_bin_index, tap_count, bin_index
            )
            tap = source + tl.arange(0, BLOCK_BINS)[:, None] - output_bin + zero_bin_index
            pulse = table + HIDDEN * (PHASES_PER_BIN + 1) * tap_count
            band = tl.load(pulse + tap, (tap >= first_tap) & (tap < end_tap), 0.0)
            weighted = tl.reshape(
                jacobian * (bin_exposure / rate)[:, None, :],
                (BLOCK_RAYS * _PARAMETER_COUNT, BLOCK_BINS),
            )
            score = tl.dot(bin_counts / rate - bin_exposure, band, score, input_precision="ieee")
            information = tl.dot(
                bin_exposure / rate, band * band, information, input_precision="ieee"
            )
            cross_terms = tl.dot(weighted, band, cross_terms, input_precision="ieee")

        ray_cross_terms = tl.reshape(cross_terms, (BLOCK_RAYS, _PARAMETER_COUNT, BLOCK_BINS))
        explained = tl.zeros((BLOCK_RAYS, BLOCK_BINS), tl.float32)
        for i in range(1, _PARAMETER_COUNT):
            row = (ray * _PARAMETER_COUNT + i) * _PARAMETER_COUNT + tl.arange(0, _PARAMETER_COUNT)[
                None, :
            ]
            whitened = tl.sum(tl.load(whitening + row)[:, :, None] * ray_cross_terms, 1)
            explained += whitened * whitened
        tl.store(scores + ray * bin_count + output_bin, score, output_bin < bin_count)
        tl.store(informations + ray * bin_count + output_bin, information, output_bin < bin_count)
        tl.store(
            explained_informations + ray * bin_count + output_bin, explained, output_bin < bin_count
        )


@triton.jit
def _get_ray_indices(ray_count: tl.tensor, BLOCK_RAYS: tl.constexpr) -> tl.tensor:
    """Return (BLOCK_RAYS,1). Out-of-range lanes repeat the last ray and store identical values."""
    ray = tl.program_id(0) * BLOCK_RAYS + tl.arange(0, BLOCK_RAYS)
    return tl.minimum(ray, ray_count - 1).to(tl.int64)[:, None]


@triton.jit
def _evaluate_rate(
    fit: tl.tensor,
    column_count: tl.tensor,
    table: tl.tensor,
    zero_bin_index: tl.tensor,
    tap_count: tl.tensor,
    bin_index: tl.tensor,
) -> tl.tensor:
    """Return λ and its Jacobian for pointers `fit` (BLOCK_RAYS,1) at `bin_index` (1,BLOCK_BINS)."""
    echo_count, broadening = tl.load(fit + _ECHO_COUNT), tl.load(fit + _BROADENING)
    column = _FIT_COLUMN_COUNT + bin_index
    rate = tl.load(fit + _BACKGROUND) + tl.load(fit + column, column < column_count, 0.0)
    parameter = tl.arange(0, _PARAMETER_COUNT)[None, :, None]
    jacobian = (parameter == _BACKGROUND).to(tl.float32)
    for echo in tl.static_range(_MAX_ECHOES):
        echo_mask = echo_count > echo
        amplitude = tl.load(fit + _AMPLITUDE + echo, echo_mask, 0.0)
        offsets = bin_index - tl.load(fit + _POSITION + echo, echo_mask, 0.0)
        response, slope = interpolate_response(
            table, HIDDEN if echo else VISIBLE, zero_bin_index, tap_count, offsets, echo_mask
        )
        if echo == 0:
            broad, broad_slope = interpolate_response(
                table, BROADENED, zero_bin_index, tap_count, offsets, echo_mask
            )
            jacobian = tl.where(
                parameter == _BROADENING, (amplitude * (broad - response))[:, None, :], jacobian
            )
            response += broadening * (broad - response)
            slope += broadening * (broad_slope - slope)
        jacobian = tl.where(parameter == _AMPLITUDE + echo, response[:, None, :], jacobian)
        jacobian = tl.where(
            parameter == _POSITION + echo, (amplitude * slope)[:, None, :], jacobian
        )
        rate += amplitude * response
    return rate, jacobian
