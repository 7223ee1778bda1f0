"""The training loop: steps, validation, TensorBoard logging and checkpoints."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from models.errors import LimitError
from models.training.data.batch import Batch
from models.training.data.loader import load_batches
from models.training.data.statistics import select_evenly
from models.training.evaluation.validation import validate_model
from models.training.resume import BEST_CHECKPOINT, LAST_CHECKPOINT
from models.training.run import TrainingRun


@dataclass(frozen=True)
class StepReport:
    step: int
    losses: dict[str, float]  # By task.
    scores: dict[str, Any] | None  # The validation scores, on steps that validate.


def run_training(
    run: TrainingRun, is_interrupted: Callable[[], bool] = lambda: False
) -> Iterator[StepReport]:
    """Yield a report per step until the run ends or, after saving, until `is_interrupted()`."""
    trainer, recipe = run.trainer, run.recipe
    task_names = ["segmentation", "completion"] if recipe.completion else ["segmentation"]
    pin_memory = trainer.engine.device.type == "cuda"
    batches = load_batches(run.sampler, _generate_batch_indices(run), recipe.loaders, pin_memory)
    validation_frames = select_evenly(run.splits.val, recipe.validation_scans)
    writer = _open_run_directory(run) if run.process_group.is_main_process else None
    with writer or nullcontext(), closing(batches):
        should_stop, intervals = False, _measure_intervals()
        while trainer.progress < 1 and not should_stop:
            losses = _run_step(run, list(islice(batches, recipe.accumulate)))
            message = torch.cat([losses, losses.new_tensor([next(intervals), is_interrupted()])])
            *mean_losses, interval_s, should_stop = run.process_group.reduce_mean(message).tolist()
            trainer.elapsed_s += interval_s if recipe.max_minutes else 0
            step, is_last, scores = trainer.step, trainer.progress >= 1, None
            if validation_frames and (is_last or step % recipe.validate_every == 0):
                scores = validate_model(trainer, validation_frames, run.reader)
                run.progress.temperature = recipe.temperature or scores["temperature"]
            report = StepReport(step, dict(zip(task_names, mean_losses, strict=False)), scores)
            if writer:
                _log_scalars(writer, run, report)
                if scores:
                    _save_if_best(run, scores["miou"])
                if is_last or should_stop or scores or step % recipe.checkpoint_every == 0:
                    writer.flush()
                    run.save_checkpoint(LAST_CHECKPOINT)
            yield report


def _measure_intervals() -> Iterator[float]:
    """Yield the seconds since the previous value. The first is 0, which excludes start-up."""
    previous = now = time.monotonic()
    while True:
        yield now - previous
        previous, now = now, time.monotonic()


def _open_run_directory(run: TrainingRun) -> SummaryWriter:
    """Remove partial checkpoints, and open the TensorBoard log at the run's current step."""
    for partial_path in run.directory.glob(".*.partial.safetensors"):
        partial_path.unlink()
    return SummaryWriter(run.directory / "curves", purge_step=run.trainer.step + 1)


def _generate_batch_indices(run: TrainingRun) -> Iterator[int]:
    """Yield this process's batch indices, starting at the run's current step."""
    recipe, group = run.recipe, run.process_group
    for step in range(run.trainer.step, recipe.steps):
        first_index = (step * group.size + group.rank) * recipe.accumulate
        yield from range(first_index, first_index + recipe.accumulate)


def _run_step(run: TrainingRun, batches: Sequence[Batch]) -> Tensor:
    try:
        return run.trainer.run_step(batches)
    except torch.OutOfMemoryError:
        raise LimitError(
            f"batch={run.recipe.batch} does not fit in the memory of {run.trainer.engine.device}: "
            "restart with a lower batch and a higher accumulate, or a lower completion_crop"
        ) from None


def _save_if_best(run: TrainingRun, miou: float) -> None:
    if miou > (run.progress.best or -1):
        # A directory with only the best checkpoint cannot be resumed.
        if not (run.directory / LAST_CHECKPOINT).exists():
            run.save_checkpoint(LAST_CHECKPOINT)
        run.progress.best = miou
        run.save_checkpoint(BEST_CHECKPOINT)


def _log_scalars(writer: SummaryWriter, run: TrainingRun, report: StepReport) -> None:
    scalars = {f"loss/{task}": loss for task, loss in report.losses.items()}
    scalars["learning_rate"] = run.trainer.learning_rate
    if (task_weights := run.trainer.model.task_weights) is not None:
        sigmas = task_weights.compute_sigmas().tolist()
        scalars |= {f"sigma/{task}": s for task, s in zip(report.losses, sigmas, strict=True)}
    if report.scores:
        scalars |= {f"validation/{name}": report.scores[name] for name in ("accuracy", "miou")}
        scalars |= {f"iou/{name}": row["iou"] for name, row in report.scores["classes"].items()}
    for name, value in scalars.items():
        writer.add_scalar(name, value, report.step)
