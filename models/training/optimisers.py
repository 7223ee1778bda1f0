"""Optimisers and learning-rate schedules."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from models.sparse.layers import SparseConv
from models.training.recipe import Recipe


class Muon(Optimizer):
    """Orthogonalised momentum (Jordan et al.), for convolution weights.

    `torch.optim.Muon` accepts only matrices, and iterates on the full matrix, which on a CPU costs
    as much as the forward pass. Updates are scaled to AdamW's RMS, so both use one learning rate.
    """

    MOMENTUM = 0.95

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights, lr = group["params"], group["lr"]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
            momenta = [self.state[weight]["momentum"] for weight in weights]
            gradients = [weight.grad for weight in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - self.MOMENTUM)
            updates = torch._foreach_lerp(gradients, momenta, self.MOMENTUM)
            # Matrices with the same column count are whitened in one batch.
            batches: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
            for weight, update in zip(weights, map(_view_as_matrix, updates), strict=True):
                batches[update.shape[1]].append((_view_as_matrix(weight), update))
            for pairs in batches.values():
                whitening = compute_whitening_matrices([update for _, update in pairs])
                for (weight, update), matrix in zip(pairs, whitening, strict=True):
                    step_size = lr * 0.2 * max(update.shape) ** 0.5
                    weight.addmm_(
                        update, matrix, beta=1 - lr * group["weight_decay"], alpha=-step_size
                    )


def _view_as_matrix(weight: Tensor) -> Tensor:
    """View a sparse or dense convolution weight as (offsets × in, out)."""
    return weight.flatten(0, 1) if weight.ndim == 3 else weight.flatten(1).T


def compute_whitening_matrices(matrices: Sequence[Tensor]) -> Tensor:
    """Return a Q per matrix M such that M Q is nearly orthogonal (Newton-Schulz on MᵀM)."""
    gram = torch.stack([matrix.T @ matrix for matrix in matrices])
    trace = gram.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-30)[:, None, None]
    gram /= trace
    identity = torch.eye(gram.shape[1], device=gram.device)
    product = identity * trace.rsqrt()
    for _ in range(5):
        factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        factor.add_(identity, alpha=3.4445)
        product, gram = product @ factor, factor @ gram @ factor
    return product


def build_optimisers(model: nn.Module, recipe: Recipe) -> list[Optimizer]:
    rate, decay = recipe.learning_rate, recipe.weight_decay
    if recipe.optimiser == "adam":
        return [torch.optim.Adam(model.parameters(), rate, weight_decay=decay, fused=True)]
    conv_weights = [m.weight for m in model.modules() if isinstance(m, SparseConv | nn.Conv3d)]
    conv_weights = conv_weights if recipe.optimiser == "muon" else []
    other_parameters = [
        p for p in model.parameters() if not any(p is weight for weight in conv_weights)
    ]
    groups: list[dict[str, Any]] = [
        {
            "params": [p for p in other_parameters if p.ndim > 1],
            "weight_decay": decay / 4 if conv_weights else decay,
        },
        {"params": [p for p in other_parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, rate, betas=(0.9, 0.98), fused=True)
    return [adamw, Muon(conv_weights, rate, decay)] if conv_weights else [adamw]


def compute_learning_rate(recipe: Recipe, step: int, progress: float) -> float:
    """Return the rate at `progress`, the completed fraction of the run.

    `stepped` is the paper's ten-stage decay. `linear` is a warm-up, a plateau and a decay to 0.
    """
    if recipe.schedule == "stepped":
        return max(recipe.learning_rate * 0.7 ** _get_stage(progress), 1e-6)
    warm_up = max((step + 1) / min(100, recipe.steps / 20), 20 * progress)
    return recipe.learning_rate * max(min(warm_up, 1, (1 - progress) / 0.7), 0)


def compute_norm_momentum(recipe: Recipe, progress: float) -> float:
    """Return the momentum of the batch norms in the embedding and the interaction."""
    return max(0.5 ** (1 + _get_stage(progress)), 0.01) if recipe.schedule == "stepped" else 0.1


def _get_stage(progress: float) -> int:
    return int(10 * progress + 1e-9)
