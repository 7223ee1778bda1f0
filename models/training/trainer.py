"""The optimisation step, and the state that persists between steps."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from models.errors import ModelError
from models.js3c.serialisation.weights import require_matching_shapes
from models.sparse.engine import Engine
from models.training.data.batch import Batch
from models.training.distributed import ProcessGroup
from models.training.model import TrainingModel
from models.training.optimisers import (
    build_optimisers,
    compute_learning_rate,
    compute_norm_momentum,
)

MAX_SKIPPED_STEPS = 30  # Consecutive steps with a non-finite gradient.
# The prefixes of the tensor keys in a checkpoint's training state.
MODEL_PREFIX, AVERAGE_PREFIX, OPTIMISER_PREFIX = "model.", "average.", "optimiser."


class Trainer:
    def __init__(
        self,
        model: TrainingModel,
        engine: Engine[Any],
        process_group: ProcessGroup = ProcessGroup(),
    ) -> None:
        self.recipe, self.engine, self.process_group = model.recipe, engine, process_group
        self.model = model.to(engine.device).train()
        self.averaged_model = copy.deepcopy(model).eval().requires_grad_(False)
        self.optimisers = build_optimisers(model, self.recipe)
        # Loss scaling prevents the underflow of fp16 gradients.
        self.scaler = torch.GradScaler(engine.device.type, 1024, enabled=engine.precision == "fp16")
        self.step = self._skipped_step_count = 0
        self.elapsed_s = 0.0  # The training loop advances it if the recipe has a time limit.
        self.learning_rate = 0.0  # That of the most recent step.
        self._ddp_model = None
        if process_group.size > 1:
            self._ddp_model = DistributedDataParallel(model, broadcast_buffers=False)
        self._parameters = list(model.parameters())
        self._buffers = [buffer for buffer in model.buffers() if buffer.dtype != torch.bool]
        self._norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d)]
        self._averaged_tensors, self._model_tensors = (
            [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
            for network in (self.averaged_model, self.model)
        )

    @property
    def progress(self) -> float:
        """The completed fraction of the run: of its steps or of its time limit, if that is more."""
        time_limit_s = 60 * self.recipe.max_minutes or math.inf
        return max(self.step / self.recipe.steps, self.elapsed_s / time_limit_s)

    def run_step(self, batches: Sequence[Batch]) -> Tensor:
        """Run one step, and return this process's (2,) segmentation and completion losses."""
        for norm in self._norms:
            norm.momentum = compute_norm_momentum(self.recipe, self.progress)
        self.model.zero_grad()
        batches = [
            self.averaged_model.assign_pseudo_labels(
                self.engine, batch.to_device(self.engine.device)
            )
            for batch in batches
        ]
        task_losses = self._accumulate_gradients(batches)
        self.process_group.broadcast_tensors(self._buffers)
        self._update_parameters()
        self.step += 1
        self._update_average()
        return task_losses

    def state_dict(self) -> dict[str, Tensor]:
        tensors = self.model.state_dict(prefix=MODEL_PREFIX)
        tensors |= self.averaged_model.state_dict(prefix=AVERAGE_PREFIX)
        prefixes = self._get_optimiser_prefixes()
        for optimiser in self.optimisers:
            for parameter, state in optimiser.state.items():
                tensors |= {prefixes[parameter] + key: value for key, value in state.items()}
        if scaler := self.scaler.state_dict():
            tensors["scaler"] = torch.tensor([scaler["scale"], scaler["_growth_tracker"]])
        return dict(tensors)

    def load_state_dict(self, tensors: Mapping[str, Tensor], step: int) -> None:
        self.step = step
        for network, prefix in ((self.model, MODEL_PREFIX), (self.averaged_model, AVERAGE_PREFIX)):
            state = extract_prefixed(tensors, prefix)
            require_matching_shapes(state, network.state_dict())
            network.load_state_dict(state)
        prefixes = self._get_optimiser_prefixes()
        for optimiser in self.optimisers:
            for parameter in (p for group in optimiser.param_groups for p in group["params"]):
                state = extract_prefixed(tensors, prefixes[parameter])
                optimiser.state[parameter] = {k: v.to(parameter.device) for k, v in state.items()}
        if "scaler" in tensors and (scaler := self.scaler.state_dict()):
            scale, growth_tracker = tensors["scaler"].tolist()
            scaler |= {"scale": scale, "_growth_tracker": int(growth_tracker)}
            self.scaler.load_state_dict(scaler)

    def _get_optimiser_prefixes(self) -> dict[Tensor, str]:
        return {p: f"{OPTIMISER_PREFIX}{name}." for name, p in self.model.named_parameters()}

    def _accumulate_gradients(self, batches: Sequence[Batch]) -> Tensor:
        """Backpropagate each batch, with the same result as one process per batch.

        Every batch starts from the same running statistics, and those of the first are retained.
        """
        buffers = self._buffers if len(batches) > 1 else []
        initial_values = final_values = [buffer.clone() for buffer in buffers]
        batch_losses = []
        for index, batch in enumerate(batches):
            is_last = index == len(batches) - 1
            with self._ddp_model.no_sync() if self._ddp_model and not is_last else nullcontext():
                loss, task_losses = (self._ddp_model or self.model)(self.engine, batch)
                self.scaler.scale(loss / len(batches)).backward()
            if index == 0:
                final_values = [buffer.clone() for buffer in buffers]
            values = final_values if is_last else initial_values
            for buffer, value in zip(buffers, values, strict=True):
                buffer.copy_(value)
            batch_losses.append(task_losses)
        return torch.stack(batch_losses).mean(0)

    def _update_parameters(self) -> None:
        for optimiser in self.optimisers:
            self.scaler.unscale_(optimiser)
        norm = nn.utils.clip_grad_norm_(self._parameters, self.recipe.clip or torch.inf)
        self._skipped_step_count = 0 if norm.isfinite() else self._skipped_step_count + 1
        if self._skipped_step_count >= MAX_SKIPPED_STEPS:
            raise ModelError(
                f"training diverged at step {self.step}: restart with a learning_rate below "
                f"{self.recipe.learning_rate:g}, or with --precision fp32"
            )
        self.learning_rate = compute_learning_rate(self.recipe, self.step, self.progress)
        for optimiser in () if self._skipped_step_count else self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self.learning_rate
            optimiser.step()
        self.scaler.update()

    def _update_average(self) -> None:
        horizon = max(self.recipe.averaging * min(self.step / self.progress, 4 * self.step), 1)
        torch._foreach_lerp_(self._averaged_tensors, self._model_tensors, 1 / horizon)


def extract_prefixed(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return copies of the tensors whose keys start with `prefix`, with the prefix removed."""
    return {k.removeprefix(prefix): v.clone() for k, v in tensors.items() if k.startswith(prefix)}
