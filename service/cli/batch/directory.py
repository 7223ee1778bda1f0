"""Discovery of input files, and their labelling into one output directory."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from models.clouds.io.reader import infer_format_from_name, read_cloud, read_cloud_bytes
from models.clouds.io.rosbag import is_bag
from models.clouds.options import INPUT_FORMATS
from models.clouds.point_cloud import PointCloud
from models.clouds.preprocessing.consensus import estimate_sensor_orientation
from models.errors import InputError
from models.geometry.orientation.result import Orientation
from service.cli.batch.context import LabellingContext, Outcome
from service.cli.batch.journal import JOURNAL_FILENAME, OutputJournal
from service.cli.memory import translate_memory_errors
from service.cli.progress import show_progress

# KITTI data sets have metadata files with point cloud extensions. Discovery skips these filenames
# everywhere, and these directories when they are siblings of a scan directory.
METADATA_FILENAME_PATTERN = re.compile(
    r"(?i)(calib(_\w+)?|poses|times|timestamps(_start|_end)?|readme|license)\.txt"
)
METADATA_DIRECTORIES = {"voxels", "calib", "label_2", "oxts", "planes"}
SCAN_DIRECTORIES = {"velodyne", "velodyne_points"}


def find_inputs(
    input_paths: Sequence[Path], journal: OutputJournal, context: LabellingContext
) -> tuple[dict[Path, Path], list[Path]]:
    """Return the clouds, each with its path relative to the output directory, and the bags."""
    relative_paths: dict[Path, Path] = {}
    bag_paths: list[Path] = []

    def report_error(error: OSError) -> None:
        with show_progress("Searching") as bar:
            context.report_failure(bar, error.filename, error)

    for input_path in input_paths:
        is_single_input = input_path.is_file() or is_bag(input_path)
        matches = [input_path]
        if not is_single_input:
            matches = list(_walk_inputs(input_path, journal, report_error))
        if not matches:
            raise InputError(
                f"there are no clouds in {input_path}: it and its subdirectories contain no bag "
                f"and no file with the extension .{', .'.join(INPUT_FORMATS)}"
            )
        for path in matches:
            if is_bag(path):
                bag_paths.append(path)
            elif is_single_input:
                relative_paths[path] = Path(path.name)
            else:
                prefix = input_path.resolve().name if len(input_paths) > 1 else ""
                relative_paths[path] = prefix / path.relative_to(input_path)
    return relative_paths, bag_paths


def _walk_inputs(
    root: Path, journal: OutputJournal, report_error: Callable[[OSError], None]
) -> Iterator[Path]:
    """Yield the clouds and bags under `root`, following symlinks and skipping earlier outputs."""
    visited = {journal.directory} - {root.resolve()}
    earlier_outputs: set[Path] = set()  # written from this tree into one of its subdirectories
    for parent, subdirectories, filenames in os.walk(root, followlinks=True, onerror=report_error):
        directory, resolved = Path(parent), Path(parent).resolve()
        if resolved in visited or is_bag(directory):
            if resolved not in visited:
                yield directory
            subdirectories.clear()
            continue
        visited.add(resolved)
        if JOURNAL_FILENAME in filenames:
            earlier_outputs |= OutputJournal(resolved).list_derived_outputs(root.resolve())
        excluded = METADATA_DIRECTORIES if SCAN_DIRECTORIES & set(subdirectories) else set()
        subdirectories[:] = sorted(
            name for name in subdirectories if name not in excluded and not name.startswith(".")
        )
        for name in sorted(filenames):
            is_output = resolved / name in earlier_outputs or journal.has_output(resolved / name)
            if name.startswith(".") or is_output:
                continue
            is_cloud = infer_format_from_name(name) and not METADATA_FILENAME_PATTERN.fullmatch(
                name
            )
            if is_cloud or is_bag(directory / name):
                yield directory / name


def assign_output_paths(relative_paths: dict[Path, Path], output_format: str) -> dict[Path, Path]:
    """Map each input to a relative output path that mirrors the input tree.

    Inputs whose outputs collide keep their extensions and, if necessary, their parent directories.
    """
    outputs = {}
    for path, relative_path in relative_paths.items():
        if output_format == "label" and relative_path.parent.name == "velodyne":
            # SemanticKITTI's evaluation scripts read this directory.
            relative_path = relative_path.parent.with_name("predictions") / relative_path.name
        outputs[path] = relative_path.with_suffix(f".{output_format}")
    for path in _find_collisions(outputs):
        outputs[path] = outputs[path].with_name(f"{path.name}.{output_format}")
    if collisions := _find_collisions(outputs):
        common_parent = os.path.commonpath([path.resolve().parent for path in collisions])
        for path in collisions:
            outputs[path] = path.resolve().parent.relative_to(common_parent) / outputs[path].name
    if collisions := _find_collisions(outputs):
        raise InputError(
            f"{collisions[0]} and {collisions[1]} have the same output path: pass only one of them"
        )
    return outputs


def _find_collisions(outputs: dict[Path, Path]) -> list[Path]:
    """Return the inputs whose output paths are equal on a case-insensitive file system."""
    counts = Counter(str(output).casefold() for output in outputs.values())
    return [path for path, output in outputs.items() if counts[str(output).casefold()] > 1]


def _create_consensus_lookup(
    paths: Sequence[Path], context: LabellingContext
) -> Callable[[Path], Orientation | None]:
    """Return a function from a file to its sensor's orientation, which is estimated on demand.

    Files with the same parent directory and extension are assumed to be from one sensor.
    """
    options, groups = context.options, defaultdict[tuple[Path, str], list[Path]](list)
    for path in paths:
        groups[path.parent, path.suffix].append(path)

    def read_file(path: Path) -> PointCloud:
        data = read_cloud_bytes(path, context.limits)
        return read_cloud(
            data, options.sensor, format=options.format, filename=path.name, limits=context.limits
        )

    @cache
    def estimate_group(key: tuple[Path, str]) -> Orientation | None:
        if len(groups[key]) == 1:
            return None
        return estimate_sensor_orientation(groups[key], read_file, options.sensor)

    return lambda path: estimate_group((path.parent, path.suffix))


def label_files(
    relative_paths: dict[Path, Path], journal: OutputJournal, context: LabellingContext
) -> None:
    """Label each cloud into the journal's directory. One failed file does not stop the others."""
    outputs = assign_output_paths(relative_paths, context.options.output)
    resolved_inputs = {path.resolve() for path in relative_paths}
    intensity_scales = set()
    get_consensus = _create_consensus_lookup(list(outputs), context)
    with show_progress("Labelling", len(outputs)) as bar:
        for path, relative_output in outputs.items():
            output_path = journal.directory / relative_output
            try:
                if output_path.resolve() in resolved_inputs:
                    raise InputError(
                        f"the output {output_path} would replace an input: pass another --out"
                    )
                with translate_memory_errors(path):
                    data = read_cloud_bytes(path, context.limits)
                provenance = context.get_provenance(path, data)
                if context.is_writable(state := journal.get_state(output_path, provenance)):
                    with translate_memory_errors(path):
                        result = context.segment_file(data, path.name, get_consensus(path))
                    journal.write_output(output_path, result.body, provenance)
                    context.outcome_counts[Outcome.LABELLED] += 1
                    intensity_scales.add(result.input_metadata["intensity"]["scale"])
                    for warning in result.warnings:
                        context.print_notice(bar, "warning", path, warning)
                else:
                    context.report_skipped(bar, output_path, state)
            except (InputError, OSError) as error:
                context.report_failure(bar, path, error)
            bar.advance()
        if len(scales := intensity_scales - {None}) > 1:
            bar.print(
                f"warning: the estimated intensity scales range from {min(scales):g} to "
                f"{max(scales):g}: if the files are from one sensor, set --intensity-scale"
            )
