"""The `echosweep train` command."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from models.errors import EngineError
from models.runtime.options import RuntimeOptions
from service.cli import options
from service.cli.progress import show_progress, track_progress
from service.cli.signals import catch_stop_signals

if TYPE_CHECKING:
    from models.training.loop import StepReport
    from models.training.run import TrainingRequest, TrainingRun

_PROGRESS_UNITS = 10_000
_SPLIT_HELP = "Sequences or frame ranges, such as 00,03:100-249."

DatasetRoots = Annotated[
    list[Path],
    Argument(
        metavar="DATASETS...",
        help="Directories in the SemanticKITTI layout, or of clouds with --label-field.",
        exists=True,
        file_okay=False,
    ),
]
RunDirectory = Annotated[
    Path, Option("--out", "-o", help="The run directory. An existing run in it is resumed.")
]
ConfigFile = Annotated[
    Path | None, Option("--config", help="A YAML file with classes and any other settings.")
]
Preset = Annotated[str | None, Option("--preset", help="default, paper or paper-poss.")]
Classes = Annotated[str | None, Option("--classes", help="semantickitti or semanticposs.")]
ParentModel = Annotated[
    str | None, Option("--from", help="The model to fine-tune: a path, a name, or starter.")
]
TrainingSplit = Annotated[
    str | None, Option("--train", help=f"{_SPLIT_HELP} Default: all but the validation split.")
]
ValidationSplit = Annotated[
    str | None,
    Option("--val", help=f"{_SPLIT_HELP} Or none. Default: the official sequence, else the last."),
]
Steps = Annotated[int | None, Option("--steps", help="The step count. Default: the preset's.")]
MaxMinutes = Annotated[
    float | None,
    Option("--max-minutes", help="A limit on the training time. The schedule ends within it."),
]
UnlabelledRoots = Annotated[
    list[Path] | None,
    Option(
        "--unlabelled",
        help="A directory of unlabelled clouds for self-training; repeatable.",
        exists=True,
        file_okay=False,
    ),
]
LabelField = Annotated[
    str | None,
    Option(
        "--label-field",
        metavar="NAME",
        help="Read the labels from this field of each cloud. A data set may then be a plain "
        "directory of clouds in any format.",
    ),
]
Seed = Annotated[int | None, Option("--seed", help="The random seed. Default: 0.")]
Completion = Annotated[
    bool | None,
    Option(
        "--completion/--no-completion",
        help="Also train scene completion. Default: enabled if there are targets.",
    ),
]
VoxelRoot = Annotated[
    Path | None, Option("--voxels", help="The output directory of `voxelize -o`.", exists=True)
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any setting; repeatable.")
]


def train_model(
    dataset_roots: DatasetRoots,
    run_directory: RunDirectory,
    config_file: ConfigFile = None,
    preset: Preset = None,
    classes: Classes = None,
    parent_model: ParentModel = None,
    training_split: TrainingSplit = None,
    validation_split: ValidationSplit = None,
    steps: Steps = None,
    max_minutes: MaxMinutes = None,
    unlabelled_roots: UnlabelledRoots = None,
    label_field: LabelField = None,
    seed: Seed = None,
    completion: Completion = None,
    voxel_root: VoxelRoot = None,
    assignments: Assignments = None,
    sensor_file: options.SensorFile = None,
    engine: options.Engine = "auto",
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    threads: options.Threads = None,
) -> None:
    """Train a model, resume a run, or fine-tune a model."""
    from models.training.config import read_settings
    from models.training.run import TrainingRequest

    if engine == "onnx":
        raise EngineError("the onnx engine computes no gradients: train with another --engine")
    flags = {
        "preset": preset,
        "classes": classes,
        "train": training_split,
        "val": validation_split,
        "seed": seed,
        "label_field": label_field,
        "max_minutes": max_minutes,
        "completion": completion,
        "sensor": options.read_sensor(sensor_file).to_query() if sensor_file else None,
    }
    step_assignments = [] if steps is None else [f"steps={steps}"]
    settings = read_settings(config_file, [*(assignments or ()), *step_assignments])
    settings |= {name: value for name, value in flags.items() if value is not None}
    parent_directory = None
    if parent_model:
        from workers.model_registry import resolve_model

        parent_directory = resolve_model(parent_model).directory
    request = TrainingRequest(
        dataset_roots, run_directory, settings, parent_directory, voxel_root, unlabelled_roots or ()
    )
    _execute_request(request, RuntimeOptions(engine, precision, device, threads))


def _execute_request(request: "TrainingRequest", runtime: RuntimeOptions) -> None:
    from models.runtime.threads import configure_threads
    from models.sparse.registry import create_training_engine
    from models.training.data.statistics import skip_tracking
    from models.training.distributed import join_process_group, select_local_device
    from models.training.loop import run_training
    from models.training.run import TrainingRun

    configure_threads(runtime.threads)
    engine = create_training_engine(select_local_device(runtime))
    with join_process_group(engine.device) as process_group:
        track = track_progress if process_group.is_main_process else skip_tracking
        run = TrainingRun(request, engine, process_group, track)
        with catch_stop_signals() as stop_event:
            reports = run_training(run, stop_event.is_set)
            if process_group.is_main_process:
                _display_training(run, reports)
            else:
                for _ in reports:
                    pass


def _display_training(run: "TrainingRun", reports: Iterable["StepReport"]) -> None:
    """Consume `reports`, which runs the steps, and display the losses and validation scores."""
    trainer, engine = run.trainer, run.trainer.engine
    with show_progress(
        "Training", _PROGRESS_UNITS, completed=trainer.progress * _PROGRESS_UNITS
    ) as bar:
        for message in (*run.messages, f"engine: {engine.name}, {engine.precision}"):
            bar.print(message)
        averages: dict[str, float] = {}
        for report in reports:
            averages = {k: 0.95 * averages.get(k, v) + 0.05 * v for k, v in report.losses.items()}
            losses = ", ".join(f"{task} loss {loss:.3f}" for task, loss in averages.items())
            bar.update(
                min(trainer.progress, 1) * _PROGRESS_UNITS, note=f"step {report.step}, {losses}"
            )
            if scores := report.scores:
                bar.print(
                    f"step {report.step}: validation accuracy {scores['accuracy']:.1%}, "
                    f"mIoU {100 * scores['miou']:.1f}"
                )
    if trainer.progress < 1:
        sys.exit(f"stopped at step {trainer.step}: the same command resumes the run")
    print(f"Trained for {trainer.step} steps. Next: echosweep export {run.directory} -o MODEL")
