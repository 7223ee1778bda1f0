"""The neural field: one hash grid that feeds two heads, each with a density and a radiance.

The density of the hidden layer is that of the hidden head. The density of the foreground layer is
the sum of both heads. A directly visible surface is therefore in both layers by construction, and
the foreground head represents only the screen.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

LEVEL_COUNT, FEATURES_PER_LEVEL = 16, 2
HEAD_WIDTH = 32  # units in the hidden layer of one head
HASH_STRIDES = (1, 2_654_435_761, 805_459_861)
ADAM_BETAS, ADAM_EPSILON = (0.9, 0.99), 1e-15
# Row indices of the output. Densities are opacity logits per step, and radiances are logarithms.
SCREEN_DENSITY, FOREGROUND_RADIANCE, HIDDEN_DENSITY, HIDDEN_RADIANCE = range(4)

type FieldKernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def encode_points(points: Tensor, table: Tensor, scales: Tensor) -> Tensor:
    """Return the trilinearly interpolated features (levels × features, N) of `points` (3,N).

    `table` is (levels, T, features), where T is a power of two. At level l, the lattice point
    p = ⌊point · scales[l]⌋ + corner has the entry (p · HASH_STRIDES) mod T.
    """
    level_features = []
    for entries, scale in zip(table.unbind(), scales, strict=True):
        lattice = (points * scale).floor()
        fractions = points * scale - lattice
        strides = points.new_tensor(HASH_STRIDES, dtype=torch.long)
        base_index = (lattice.long() * strides[:, None]).sum(0)
        features = points.new_zeros(points.shape[1], FEATURES_PER_LEVEL)
        for corner in range(8):
            bits = [corner >> axis & 1 for axis in range(3)]
            x, y, z = (fractions[i] if bit else 1 - fractions[i] for i, bit in enumerate(bits))
            offset = sum(bit * stride for bit, stride in zip(bits, HASH_STRIDES, strict=True))
            index = (base_index + offset) % len(entries)
            features = features + (x * y * z)[:, None] * entries.index_select(0, index)
        level_features.append(features.T)
    return torch.cat(level_features)


def evaluate_heads(features: Tensor, first_layer: Tensor, second_layer: Tensor) -> Tensor:
    """Return the outputs (4,N) of both two-layer perceptrons for `features` (F,N).

    `first_layer` is (2·HEAD_WIDTH, F + 1) and `second_layer` is (4, HEAD_WIDTH + 1). The last
    column of each contains the biases.
    """
    activations = torch.addmm(first_layer[:, -1:], first_layer[:, :-1], features).relu()
    weights = torch.block_diag(second_layer[:2, :-1], second_layer[2:, :-1])
    return torch.addmm(second_layer[:, -1:], weights, activations)


def apply_adam_step(
    parameter: Tensor, gradient: Tensor, moments: Tensor, learning_rate: float
) -> None:
    """Update `parameter` and `moments` in place, skipping entries whose `gradient` is zero."""
    nonzero_mask = gradient != 0
    moments[0].lerp_(gradient, nonzero_mask * (1 - ADAM_BETAS[0]))
    moments[1].lerp_(gradient * gradient, nonzero_mask * (1 - ADAM_BETAS[1]))
    parameter.sub_(learning_rate * nonzero_mask * moments[0] / (moments[1].sqrt() + ADAM_EPSILON))


@dataclass(frozen=True)
class Field:
    """The parameters of the field. The attribute names are keys in `field.safetensors`."""

    table: Tensor  # the hash table
    first: Tensor  # the first layer of both heads
    second: Tensor  # the second layer of both heads
    scales: Tensor  # lattice points per step, for each level
    one_head: bool  # whether the hidden head is used for both layers

    @classmethod
    def create_random(
        cls,
        table_size: int,
        coarsest_spacing: float,
        finest_spacing: float,
        one_head: bool,
        seed: int,
    ) -> "Field":
        """Return a field of low, nearly uniform opacity. The lattice spacings are in steps."""
        generator = torch.Generator().manual_seed(seed)
        table = torch.rand(LEVEL_COUNT, table_size, FEATURES_PER_LEVEL, generator=generator)
        table = (table - 0.5) * 2e-3
        feature_count = LEVEL_COUNT * FEATURES_PER_LEVEL
        first = torch.randn(2 * HEAD_WIDTH, feature_count + 1, generator=generator) / 4
        second = torch.randn(4, HEAD_WIDTH + 1, generator=generator) / math.sqrt(HEAD_WIDTH)
        first[:, -1] = 0
        second[:, -1] = torch.tensor([-2.0, 0, -2.0, 0])
        exponents = -math.log10(coarsest_spacing), -math.log10(finest_spacing)
        return cls(table, first, second, torch.logspace(*exponents, LEVEL_COUNT), one_head)

    @property
    def parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.table, self.first, self.second

    def to(self, device: torch.device) -> "Field":
        """Return the field on `device`, like `Tensor.to`."""
        table, first, second = (parameter.to(device) for parameter in self.parameters)
        return Field(table, first, second, self.scales.to(device), self.one_head)

    def __call__(
        self,
        points: Tensor,
        encode_points: FieldKernel = encode_points,
        evaluate_heads: FieldKernel = evaluate_heads,
    ) -> Tensor:
        """Return the outputs (4,N) at `points` (3,N)."""
        features = encode_points(points, self.table, self.scales)
        outputs = evaluate_heads(features, self.first, self.second)
        return outputs[HIDDEN_DENSITY:].repeat(2, 1) if self.one_head else outputs
