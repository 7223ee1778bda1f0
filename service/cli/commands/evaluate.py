"""The `echosweep evaluate` command."""

import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from models.clouds.options import SensorOptions
from models.errors import InputError
from models.js3c.serialisation.manifest import COMPLETION_FILENAME, MAX_VOTES
from models.runtime.options import RuntimeOptions
from service.cli import options
from service.cli.batch.journal import Provenance
from service.cli.commands.train import LabelField, VoxelRoot
from service.cli.overwrite import protect_outputs
from service.cli.progress import track_progress

if TYPE_CHECKING:
    from models.datasets.options import DatasetOptions
    from models.datasets.semantic_kitti import Frame
    from models.js3c.serialisation.checkpoint import Checkpoint
    from models.segmentation.completion import Completer
    from models.segmentation.segmenter import Segmenter
    from models.training.config import TrainingConfig

DatasetRoot = Annotated[
    Path,
    Argument(
        metavar="DATASET",
        help="A directory in the SemanticKITTI layout, or of clouds with --label-field.",
        exists=True,
        file_okay=False,
    ),
]
Model = Annotated[
    str | None,
    Option(
        "--model",
        help="A model's path or name, a run directory or a checkpoint. Default: the default model.",
    ),
]
Split = Annotated[
    str,
    Option("--split", help="val, train, test, all, or sequences and ranges such as 00,03:100-249."),
]
Votes = Annotated[
    int | None,
    Option("--votes", min=1, max=MAX_VOTES, help="The number of votes. Default: the model's."),
]
BeamStride = Annotated[
    int, Option("--beam-step", min=1, max=16, help="Keep one beam in this many.")
]
PredictionDirectory = Annotated[
    Path | None,
    Option("--predictions", help="Write labels to this directory, in the benchmark's layout."),
]
CompletionDirectory = Annotated[
    Path | None,
    Option("--completions", help="Write completed scenes to this directory, in the same layout."),
]
LabelMapName = Annotated[
    str | None,
    Option(
        "--label-map",
        help="The data set's own label ids: asprs, kitti360, mcd, nuscenes, pandaset, oakland, "
        "or a YAML file with `labels`. Default: the model's ids.",
    ),
]
_COMPLETION_METRICS = {"IoU": "iou", "precision": "precision", "recall": "recall", "mIoU": "miou"}


@dataclass(frozen=True)
class _LoadedModel:
    segmenter: "Segmenter"
    completer: "Completer | None" = None
    checkpoint: "Checkpoint | None" = None  # Only for the checkpoint of a training run.
    config: "TrainingConfig | None" = None  # The configuration of that run.


def evaluate_model(
    dataset_root: DatasetRoot,
    model: Model = None,
    split: Split = "val",
    votes: Votes = None,
    beam_stride: BeamStride = 1,
    prediction_directory: PredictionDirectory = None,
    completion_directory: CompletionDirectory = None,
    voxel_root: VoxelRoot = None,
    label_map_name: LabelMapName = None,
    label_field: LabelField = None,
    as_json: options.JsonOutput = False,
    sensor_file: options.SensorFile = None,
    intensity_field: options.IntensityField = None,
    engine: options.Engine = "auto",
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Score a model or a checkpoint: IoU per class, and completion where there are targets."""
    from models.datasets.cloud_files import find_stale_label_files
    from models.datasets.semantic_kitti import find_frames
    from models.datasets.splits import format_split
    from models.training.evaluation.evaluator import (
        EvaluationOptions,
        Evaluator,
        get_prediction_path,
    )

    loaded = _load_model(model, RuntimeOptions(engine, precision, device, threads))
    dataset_options = _resolve_dataset_options(dataset_root, loaded, label_field, label_map_name)
    all_frames = find_frames(
        [dataset_root], voxel_root, None, replace(dataset_options, sensor=None)
    )
    label_map = dataset_options.label_map
    sensor = _resolve_sensor(loaded, dataset_options, sensor_file, intensity_field)
    frames = _select_frames(all_frames, split, loaded, is_default_model=model is None)
    _require_inputs(frames, voxel_root, prediction_directory, completion_directory)
    for warning in find_stale_label_files(frames, sensor):
        print(warning, file=sys.stderr)
    evaluator = Evaluator(
        loaded.segmenter,
        loaded.completer,
        EvaluationOptions(
            sensor, votes, beam_stride, prediction_directory, completion_directory, label_map
        ),
    )
    with ExitStack() as stack:
        for task, root in (("labels", prediction_directory), ("completion", completion_directory)):
            if root:
                paths = (get_prediction_path(root, frame) for frame in frames)
                provenance = Provenance.from_inputs("evaluate", dataset_root, task)
                stack.enter_context(protect_outputs(paths, provenance, overwrite, root))
        for frame in track_progress(frames, "Evaluating", len(frames)):
            evaluator.add_frame(frame)
    scores = {"split": format_split(frames, all_frames), **evaluator.compute_scores()}
    print(json.dumps(scores, indent=1) if as_json else "\n".join(_format_scores(scores)))


def _load_model(model: str | None, runtime: RuntimeOptions) -> _LoadedModel:
    from models.js3c.serialisation.completion_file import read_completion_file
    from models.js3c.serialisation.export import read_checkpoint
    from models.js3c.serialisation.weights import build_network
    from models.segmentation.completion import Completer
    from models.segmentation.segmenter import Segmenter
    from models.training.resume import (
        BEST_CHECKPOINT,
        LAST_CHECKPOINT,
        read_checkpoint_config,
        read_completion_branch,
    )

    filenames = ("", LAST_CHECKPOINT, BEST_CHECKPOINT)
    if not model or not any(Path(model, filename).is_file() for filename in filenames):
        from workers.model_registry import resolve_model

        resolved, completer = resolve_model(model), None
        if COMPLETION_FILENAME in resolved.manifest.files and runtime.engine != "onnx":
            stored_branch = read_completion_file(resolved.directory, resolved.manifest)
            completer = Completer(resolved.manifest, *stored_branch, runtime)
        return _LoadedModel(Segmenter(resolved.directory, runtime), completer)
    checkpoint = read_checkpoint(Path(model))
    network = build_network(checkpoint.manifest, checkpoint.segmentation_state)
    segmenter = Segmenter((checkpoint.manifest, network), runtime)
    if not checkpoint.training_state:
        return _LoadedModel(segmenter)
    config = read_checkpoint_config(checkpoint)
    branch = read_completion_branch(checkpoint)
    completer = Completer(checkpoint.manifest, *branch, runtime) if branch else None
    return _LoadedModel(segmenter, completer, checkpoint, config)


def _resolve_dataset_options(
    root: Path, loaded: _LoadedModel, label_field: str | None, label_map_name: str | None
) -> "DatasetOptions":
    """Apply the flags to the options that a run's checkpoint stores for the data set."""
    from models.datasets.options import DatasetOptions, apply_label_field
    from models.datasets.semantic_kitti import get_dataset_name
    from models.training.config import load_label_map

    result = DatasetOptions()
    if config := loaded.config:
        result = config.datasets.get(get_dataset_name(root), config.default_dataset)
    if label_field and label_field != result.label_field:
        result = replace(result, label_field=label_field, label_map=None)
    if label_map_name:
        result = replace(result, label_map=load_label_map(label_map_name))
    return apply_label_field(result, None, loaded.segmenter.manifest.scheme)


def _resolve_sensor(
    loaded: _LoadedModel,
    dataset_options: "DatasetOptions",
    sensor_file: Path | None,
    intensity_field: str | None,
) -> SensorOptions:
    """Apply the flags to the sensor options of a run's checkpoint. `sensor_file` replaces those."""
    run_sensor = {}
    if loaded.config and not sensor_file:
        run_sensor = (dataset_options.sensor or loaded.config.sensor).to_query()
    flag_sensor = options.read_sensor(sensor_file, intensity_field=intensity_field).to_query()
    return SensorOptions.from_mapping(run_sensor | flag_sensor)


def _select_frames(
    all_frames: Sequence["Frame"], split: str, loaded: _LoadedModel, is_default_model: bool
) -> list["Frame"]:
    from models.training.evaluation import selection

    scheme = loaded.segmenter.manifest.scheme
    frames = selection.select_evaluation_frames(all_frames, split, scheme, loaded.config)
    if loaded.checkpoint:
        selection.require_run_split(loaded.checkpoint, frames, split)
    elif not is_default_model and split in selection.VALIDATION_SPLIT_NAMES:
        print(
            "note: an exported model does not record its split, so this is the default validation "
            "split: if the model was trained on it, select other scans with --split",
            file=sys.stderr,
        )
    return frames


def _require_inputs(
    frames: Sequence["Frame"],
    voxel_root: Path | None,
    prediction_directory: Path | None,
    completion_directory: Path | None,
) -> None:
    """Reject options for which `frames` lack the necessary files."""
    has_occupancy = any(frame.get_voxel_path("bin").exists() for frame in frames)
    if voxel_root and not has_occupancy and not any(frame.has_target for frame in frames):
        raise InputError(
            f"{voxel_root} contains no voxel file for these scans: pass the output directory of "
            "`echosweep voxelize`"
        )
    if completion_directory and not has_occupancy:
        raise InputError("only scans with a voxels/*.bin file are completed: run `voxelize` first")
    if not (prediction_directory or completion_directory or any(f.label_path for f in frames)):
        raise InputError("these scans have no labels to score: pass --predictions to label them")


def _format_scores(scores: dict[str, Any]) -> list[str]:
    lines = [f"{scores['scans']} scans ({scores['split']}), votes: {scores['votes']}"]
    if scores["segmentation"]:
        lines += _format_segmentation(scores["segmentation"], scores["completion"])
    for key, title in (("completion", "completion"), ("input_completion", "the input alone")):
        if result := scores[key]:
            metrics = (f"{name} {100 * result[k]:.1f}" for name, k in _COMPLETION_METRICS.items())
            lines.append(f"{title}, on {scores['targets']} targets: {', '.join(metrics)}")
    if scores["targets"] and not scores["completion"]:
        lines.append("this model has no completion branch")
    return lines


def _format_segmentation(scores: dict[str, Any], completion: dict[str, Any] | None) -> list[str]:
    width = max(map(len, [*scores["classes"], "class"]))
    lines = [f"{'class':{width}} {'points':>12} {'IoU':>6}" + "  completion" * bool(completion)]
    for name, row in scores["classes"].items():
        suffix = f"{100 * completion['classes'][name]['iou']:12.1f}" if completion else ""
        lines.append(f"{name:{width}} {row['count']:12,} {100 * row['iou']:6.1f}{suffix}")
    lines.append(f"accuracy: {scores['accuracy']:.1%} of labelled points")
    lines.append(f"mIoU: {100 * scores['miou']:.1f} over all classes")
    if (miou := scores["miou_well_measured"]) is not None:
        lines.append(f"mIoU: {100 * miou:.1f} over classes with at least 500 points")
    lines.append(f"expected calibration error: {scores['calibration_error']:.3f}")
    return lines
