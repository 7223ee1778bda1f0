"""Comparison of each Triton kernel with its reference implementation, on seeded random input."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from models.runtime.tolerance import require_close
from models.spl.backends.interface import Kernels
from models.spl.fields.hash_grid import FEATURES_PER_LEVEL, LEVEL_COUNT
from models.spl.fields.occupancy_grid import RaySamples
from models.spl.fields.renderer import MAX_FIELD_OUTPUT, REFERENCE_PASSES, RenderPasses
from models.spl.sensor.echo_search import (
    AMPLITUDE,
    BROADENING,
    ECHO_COUNT,
    FIT_COLUMN_COUNT,
    MAX_ECHOES,
    PARAMETER_COUNT,
    POSITION,
    BinReductions,
)
from models.spl.sensor.impulse_response import centre_responses

TOLERANCE = 1e-4  # relative to the largest magnitude in the reference result

type NamedResults = Iterator[tuple[str, Tensor]]


@torch.enable_grad()
def check_kernels(
    kernels: Kernels, reductions_type: type[BinReductions], passes: RenderPasses
) -> None:
    """Raise `EngineError` if any result differs from that of the reference on the CPU."""
    results = evaluate_kernels(kernels, reductions_type, passes)
    references = evaluate_kernels(Kernels(), BinReductions, REFERENCE_PASSES)
    for (quantity, actual), (_, expected) in zip(results, references, strict=True):
        require_close(
            actual, expected, tolerance=TOLERANCE, engine_name=kernels.name, quantity=quantity
        )


def evaluate_kernels(
    kernels: Kernels,
    reductions_type: type[BinReductions],
    passes: RenderPasses,
    ray_count: int = 9,
    bin_count: int = 70,
) -> NamedResults:
    """Yield the name and the value of each kernel result and gradient, for seeded input."""
    evaluator = _KernelEvaluator(kernels.device, ray_count, bin_count)
    yield from evaluator.evaluate_search(reductions_type)
    yield from evaluator.evaluate_field(kernels)
    yield from evaluator.evaluate_renderer(passes)


class _KernelEvaluator:
    """Runs kernels on input from a CPU generator, which is therefore equal on every device."""

    def __init__(self, device: torch.device, ray_count: int, bin_count: int) -> None:
        self.device, self.ray_count, self.bin_count = device, ray_count, bin_count
        self.generator = torch.Generator().manual_seed(0)
        times = np.linspace(-20, 40, 601)
        visible, hidden = 0.5 ** ((times / 2.5) ** 4), 1 / (1 + (times / 3) ** 2)
        self.responses = centre_responses(times, visible, hidden)

    def draw_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return (low + (high - low) * torch.rand(shape, generator=self.generator)).to(self.device)

    def append_gradient(self, quantity: str, result: Tensor, leaf: Tensor) -> NamedResults:
        """Yield `result`, and then a random vector-Jacobian product with respect to `leaf`."""
        yield quantity, result
        (gradient,) = torch.autograd.grad(result, leaf, self.draw_uniform(-1, 1, *result.shape))
        yield f"the gradient of {quantity}", gradient

    def evaluate_search(self, reductions_type: type[BinReductions]) -> NamedResults:
        ray_count, bin_count = self.ray_count, self.bin_count
        backscatter_bins = bin_count // 2
        fits = self.draw_uniform(0.1, 1, ray_count, FIT_COLUMN_COUNT + backscatter_bins)
        fits[:, AMPLITUDE:POSITION] *= 30
        fits[:, POSITION:BROADENING] = self.draw_uniform(0, bin_count - 1, ray_count, MAX_ECHOES)
        fits[:, ECHO_COUNT] = torch.arange(1, ray_count + 1, device=self.device) % (MAX_ECHOES + 1)
        counts = self.draw_uniform(0, 5, ray_count, bin_count).floor()
        exposure = self.draw_uniform(0.5, 1, ray_count, bin_count)
        whitening = self.draw_uniform(-1, 1, ray_count, PARAMETER_COUNT, PARAMETER_COUNT).double()
        reductions = reductions_type(self.responses, counts)
        for result in (
            reductions.compute_rate(fits),
            *reductions.linearise_likelihood(counts, exposure, fits),
            *reductions.correlate_pulse(counts, exposure, fits, whitening),
        ):
            yield "the echo search", result

    def evaluate_field(self, kernels: Kernels) -> NamedResults:
        table = self.draw_uniform(-1, 1, LEVEL_COUNT, 256, FEATURES_PER_LEVEL).requires_grad_()
        points = self.draw_uniform(-2, 30, 3, self.ray_count * 9)
        features = kernels.encode_points(points, table, self.draw_uniform(0.1, 1, LEVEL_COUNT))
        yield from self.append_gradient("the hash grid", features, table)
        shape = self.ray_count, self.bin_count
        parameter, moments = self.draw_uniform(-1, 1, *shape), self.draw_uniform(0, 1, 2, *shape)
        gradient = self.draw_uniform(-2, 3, *shape).trunc()  # includes zeros, which Adam skips
        kernels.apply_adam_step(parameter, gradient, moments, 0.1)
        yield "the Adam step", torch.cat([parameter[None], moments])

    def evaluate_renderer(self, passes: RenderPasses) -> NamedResults:
        ray_count, bin_count = self.ray_count, self.bin_count
        ray_offsets = torch.arange(ray_count + 1).cumsum(0) * 3 // 4  # the first ray is empty
        sample_count, max_output = int(ray_offsets[-1]), 1.1 * MAX_FIELD_OUTPUT
        ranges = self.draw_uniform(0, 9, sample_count)
        cell_flags = self.draw_uniform(0, 8, sample_count).byte()
        outputs = self.draw_uniform(-max_output, max_output, 4, sample_count).requires_grad_()
        samples = RaySamples(ray_offsets.to(self.device), ranges, cell_flags, ranges.expand(3, -1))
        ranges, optical_depth, radiance = passes.pad_samples(outputs, samples)
        # Compare logarithms, so that small values have the same relative tolerance as large ones.
        padded = torch.cat([ranges, (optical_depth + 1e-9).log(), radiance.log()], 1)
        yield from self.append_gradient("the sample padding", padded, outputs)

        fluxes = self.draw_uniform(0, 1, ray_count, 2, 11).requires_grad_()
        positions = self.draw_uniform(0, bin_count, ray_count, 2, 11)
        bins = self.draw_uniform(0, bin_count, ray_count, bin_count).floor()
        two_return_mask = self.draw_uniform(-1, 1, ray_count) > 0
        transients = passes.convolve_echoes(
            fluxes, positions, bins, two_return_mask, self.responses
        )
        yield from self.append_gradient("the transient", transients, fluxes)
