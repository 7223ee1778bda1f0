"""Set-up of a new or resumed training run, up to its first step."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from models.clouds.preprocessing.training_statistics import TrainingData
from models.datasets.cloud_files import find_stale_label_files
from models.datasets.completion.voxel_io import TARGET_SWEEP_COUNT, supports_completion
from models.datasets.label_space import LabelSpace
from models.datasets.options import DatasetOptions
from models.datasets.scans import ScanReader
from models.datasets.semantic_kitti import Frame, find_frames, get_dataset_name
from models.datasets.splits import Splits, format_split, split_frames
from models.errors import InputError
from models.js3c.network import SegmentationNet
from models.js3c.serialisation.checkpoint import Checkpoint, save_checkpoint
from models.js3c.serialisation.manifest import Manifest
from models.js3c.serialisation.model_directory import load_model
from models.sparse.engine import Engine
from models.training import resume
from models.training.config import Settings, build_config, flatten_recipe
from models.training.data.frame_pool import FramePool
from models.training.data.sampler import BatchSampler
from models.training.data.statistics import (
    DatasetStatistics,
    ProgressTracker,
    compute_statistics,
    count_labels,
    count_target_labels,
    skip_tracking,
)
from models.training.distributed import ProcessGroup
from models.training.losses import compute_class_weights
from models.training.model import TrainingModel
from models.training.recipe import Recipe
from models.training.resume import BEST_CHECKPOINT, LAST_CHECKPOINT, Progress
from models.training.trainer import AVERAGE_PREFIX, Trainer


@dataclass(frozen=True)
class TrainingRequest:
    dataset_roots: Sequence[Path]
    run_directory: Path
    settings: Settings  # Only the settings that the user provided.
    parent_directory: Path | None = None  # An exported model to fine-tune.
    voxel_root: Path | None = None
    unlabelled_roots: Sequence[Path] = ()  # Clouds for self-training.


class TrainingRun:
    """A new run, or the run whose checkpoint is in the request's directory."""

    def __init__(
        self,
        request: TrainingRequest,
        engine: Engine[Any],
        process_group: ProcessGroup = ProcessGroup(),
        track: ProgressTracker = skip_tracking,
    ) -> None:
        self.directory, self.process_group = request.run_directory, process_group
        self.messages: list[str] = []  # Information for the user.
        self._track = track
        checkpoint = resume.load_last_checkpoint(self.directory)
        stored = Progress.from_checkpoint(checkpoint) if checkpoint else None
        self._parent, parent_network = _load_parent(request.parent_directory, stored)
        settings = stored.merge_settings(request.settings) if stored else request.settings
        self.config = build_config(settings, self._parent)

        self.splits = self._split_frames(self._find_frames(request))
        self._unlabelled_frames = self._find_unlabelled_frames(request.unlabelled_roots)
        target_frames = self._select_target_frames(request.voxel_root)
        self.recipe = self._resolve_recipe(len(target_frames))
        target_frames = target_frames if self.recipe.completion else []
        self.progress = self._create_progress(request.settings, stored, target_frames)
        if not process_group.is_equal_across_ranks(self.progress.step, engine.device):
            raise InputError(
                f"the processes read different checkpoints from {self.directory}: put it on a "
                f"shared volume, or copy {LAST_CHECKPOINT} to every machine"
            )

        self.reader, statistics = self._analyse_data()
        self.manifest = self._create_manifest(statistics.training_data)
        if checkpoint and stored:
            resume.require_same_run(stored, self.progress, self.directory)  # With label counts.
            is_out_of_time = 0 < 60 * self.recipe.max_minutes <= stored.elapsed_s
            steps = stored.step if is_out_of_time else self.recipe.steps
            resume.require_remaining_steps(stored.step, steps, checkpoint.manifest, self.manifest)
        pool = FramePool(self.splits.train, self._unlabelled_frames, self.reader, self.recipe)
        self.sampler = BatchSampler(pool, self.recipe, statistics, target_frames)
        model = self._create_model(statistics, target_frames, parent_network)
        self.trainer = Trainer(model, engine, process_group)
        if checkpoint:
            self.trainer.load_state_dict(checkpoint.training_state, self.progress.step)
            self.trainer.elapsed_s = self.progress.elapsed_s
            self.messages.append(f"resuming from step {self.progress.step}")

    def save_checkpoint(self, filename: str) -> None:
        self.progress.step, self.progress.elapsed_s = self.trainer.step, self.trainer.elapsed_s
        state = self.trainer.state_dict()
        if filename == BEST_CHECKPOINT:  # It is evaluated and exported, but never resumed.
            state = {key: value for key, value in state.items() if key.startswith(AVERAGE_PREFIX)}
        segmentation_state = self.trainer.averaged_model.segmentation.state_dict()
        for key in ("classifier.weight", "classifier.bias"):
            segmentation_state[key] = segmentation_state[key] / self.progress.temperature
        checkpoint = Checkpoint(self.manifest, segmentation_state, state, self.progress.to_json())
        save_checkpoint(self.directory / filename, checkpoint)

    def _find_frames(self, request: TrainingRequest) -> list[Frame]:
        names = [get_dataset_name(root) for root in request.dataset_roots]
        for name in self.config.datasets:
            if names.count(name) != 1:
                raise InputError(
                    f"datasets.{name} must match exactly one data set directory, but the directory "
                    f"names are {', '.join(names)}"
                )
        return find_frames(
            request.dataset_roots,
            request.voxel_root,
            self.config.datasets,
            self.config.default_dataset,
        )

    def _find_unlabelled_frames(self, roots: Sequence[Path]) -> list[Frame]:
        """Return the frames for self-training, without any labels and any validation scans."""
        options = DatasetOptions("unlabelled", pseudo_labels=True)
        validation_paths = {frame.scan_path for frame in self.splits.val}
        frames = [
            replace(frame, label_path=None)
            for frame in find_frames(roots, default_options=options)
            if frame.scan_path not in validation_paths
        ]
        if roots:
            self.messages.append(f"self-training: {len(frames)} unlabelled scans")
        return frames

    def _split_frames(self, frames: Sequence[Frame]) -> Splits:
        splits = split_frames(frames, self.config.scheme, self.config.train, self.config.val)
        if not splits.train:
            raise InputError("the training split is empty: change --train or --val")
        self.messages += [
            f"{name}: {len(split)} scans ({format_split(split, frames)})"
            for name, split in zip(("training", "validation"), splits, strict=True)
        ]
        self.messages += find_stale_label_files(frames, self.config.sensor)
        return splits

    def _select_target_frames(self, voxel_root: Path | None) -> list[Frame]:
        """Return the training frames that have a usable completion target."""
        if self.config.recipe.completion is False:
            return []
        frames = [
            frame for frame in self.splits.train if frame.has_target and not frame.options.label_map
        ]
        if voxel_root and not frames:
            raise InputError(
                f"{voxel_root} contains no target for these scans: pass the output directory of "
                "`echosweep voxelize`"
            )
        if frames and not supports_completion(self.config.scheme):
            self.messages.append("voxel targets are unused: a class has id 0, which means empty")
            return []
        # A target contains the labels of the following frames, which may be validation frames.
        validation_keys = {(frame.sequence_directory, frame.number) for frame in self.splits.val}
        usable_frames = [
            frame
            for frame in frames
            if validation_keys.isdisjoint(
                (frame.sequence_directory, frame.number + i) for i in range(TARGET_SWEEP_COUNT)
            )
        ]
        if unused_count := len(frames) - len(usable_frames):
            self.messages.append(
                f"{unused_count} voxel targets are unused: they include validation frames"
            )
        return usable_frames

    def _resolve_recipe(self, target_count: int) -> Recipe:
        """Resolve the settings that depend on the data: `completion` and `epochs`."""
        recipe = self.config.recipe
        if recipe.completion and not target_count:
            raise InputError(
                "completion requires voxel targets that include no validation frame, and classes "
                "without id 0: run `echosweep voxelize` first, or pass --no-completion"
            )
        if recipe.temperature is None and not self.splits.val:
            raise InputError("temperature=null is fitted on the validation split, which is empty")
        completion = bool(target_count) if recipe.completion is None else recipe.completion
        uses_only_targets = completion and recipe.completion_samples >= recipe.batch
        scan_count = target_count if uses_only_targets else len(self.splits.train)
        samples_per_step = recipe.batch * recipe.accumulate * self.process_group.size
        steps = recipe.epochs * math.ceil(scan_count / samples_per_step) or recipe.steps
        return replace(recipe, completion=completion, steps=steps, epochs=0)

    def _create_progress(
        self, settings: Settings, stored: Progress | None, target_frames: Sequence[Frame]
    ) -> Progress:
        settings = (stored.settings if stored else {}) | settings
        fixed = {
            resume.PRESET_KEY: settings.get("preset", "default"),
            resume.TRAINING_SCANS_KEY: resume.compute_fingerprint(self.splits.train),
            resume.VALIDATION_SCANS_KEY: resume.compute_fingerprint(self.splits.val),
            resume.TARGETS_KEY: resume.compute_fingerprint(target_frames),
            resume.CLASSES_KEY: asdict(self.config.scheme),
            resume.SENSOR_KEY: self.config.sensor.to_query(),
            resume.PARENT_KEY: self._parent.digest if self._parent else None,
            resume.BATCHES_PER_STEP_KEY: self.process_group.size * self.recipe.accumulate,
            resume.DATASETS_KEY: settings.get("datasets") or {},
            resume.LABEL_FIELD_KEY: settings.get("label_field"),
            resume.UNLABELLED_SCANS_KEY: resume.compute_fingerprint(self._unlabelled_frames),
        }
        parent_json = self._parent.to_json() if self._parent else None
        progress = Progress(settings, flatten_recipe(self.recipe), fixed, parent_json)
        progress.temperature = self.recipe.temperature or (stored.temperature if stored else 1.0)
        if stored:
            resume.require_same_run(stored, progress, self.directory)
            progress.step, progress.elapsed_s = stored.step, stored.elapsed_s
            if stored.recipe["validation_scans"] == self.recipe.validation_scans:
                progress.best = stored.best
        return progress

    def _analyse_data(self) -> tuple[ScanReader, DatasetStatistics]:
        """Validate the data, and return the reader for the new model and the statistics."""
        # The parent's weights expect the parent's intensity scale.
        initial_data = self._parent.data if self._parent else TrainingData()
        scheme, sensor = self.config.scheme, self.config.sensor
        all_options = self.config.default_dataset, *self.config.datasets.values()
        label_maps = [options.label_map for options in all_options]
        label_space = LabelSpace.from_label_maps(scheme, label_maps)
        reader = ScanReader(label_space, sensor, replace(initial_data, intensity_optional=True))
        self.splits = Splits(*map(reader.split_into_tiles, self.splits))
        self._unlabelled_frames = reader.split_into_tiles(self._unlabelled_frames)
        count_labels(self.splits.val, reader, self._track)
        statistics = compute_statistics(self.splits.train, reader, self.recipe, self._track)
        self.progress.fixed[resume.LABEL_COUNTS_KEY] = statistics.label_counts.tolist()
        class_counts = zip(scheme.names, statistics.effective_counts, strict=False)
        if absent_names := [name for name, count in class_counts if not count]:
            self.messages.append(f"classes without training points: {', '.join(absent_names)}")
        training_data = replace(statistics.training_data, intensity_optional=True)
        return replace(reader, training_data=training_data), statistics

    def _create_manifest(self, training_data: TrainingData) -> Manifest:
        return Manifest(
            self.recipe.architecture,
            self.config.scheme,
            training_data,
            self.recipe.votes,
            self.config.notice,
            self._parent.digest if self._parent else None,
        )

    def _create_model(
        self,
        statistics: DatasetStatistics,
        target_frames: Sequence[Frame],
        parent_network: SegmentationNet | None,
    ) -> TrainingModel:
        torch.manual_seed(self.recipe.seed)
        class_names, power = self.config.scheme.names, self.recipe.class_weight_power
        model = TrainingModel(self.recipe, self.reader.label_space)
        model.segmentation_weights.copy_(compute_class_weights(statistics.effective_counts, power))
        if target_frames:
            voxel_counts, z_offset, self.progress.ground_z_m = count_target_labels(
                target_frames, self.reader, self._track
            )
            model.completion_weights.copy_(compute_class_weights(voxel_counts, power))
            self.messages.append(
                f"completing {len(target_frames)} scans that have voxel targets"
                + "; they are one voxel too high, which is compensated" * z_offset
            )
        if self._parent and parent_network:
            parent_names = self._parent.scheme.names
            _copy_parent_weights(model.segmentation, class_names, parent_network, parent_names)
        return model


def _load_parent(
    directory: Path | None, stored: Progress | None
) -> tuple[Manifest | None, SegmentationNet | None]:
    """Load the parent model. A resumed run needs only the manifest in its checkpoint."""
    if directory:
        return load_model(directory)
    return Manifest.from_json(stored.parent) if stored and stored.parent else None, None


def _copy_parent_weights(
    network: SegmentationNet, names: list[str], parent: SegmentationNet, parent_names: list[str]
) -> None:
    """Copy every weight of `parent`, matching the classifier's rows by class name."""
    state = parent.state_dict()
    for key, tensor in network.classifier.state_dict(prefix="classifier.").items():
        for row, name in enumerate(names):
            if name in parent_names:
                tensor[row] = state[key][parent_names.index(name)]
        state[key] = tensor
    network.load_state_dict(state)
