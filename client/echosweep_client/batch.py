"""Discovery of the point cloud files in a directory, and their concurrent labelling."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import copy_context
from pathlib import Path
from typing import Literal, TypeAlias

from echosweep_client.cancellation import raise_if_cancelled
from echosweep_client.errors import ClientError, InputError
from echosweep_client.progress import ProgressBar
from echosweep_client.results import FolderReport

ExistingPolicy: TypeAlias = Literal["refuse", "skip", "replace"]

# The server's package ships separately, so these rules duplicate those of `echosweep segment`.
# A test checks that both discover the same files.
CLOUD_SUFFIXES = (
    *(".bin", ".pcd", ".ply", ".las", ".laz", ".npy", ".csv", ".xyz", ".txt"),
    *(".e57", ".ptx", ".pts", ".asc", ".tsv", ".xyzi", ".xyzn", ".xyzrgb"),
)
# KITTI data sets have metadata files with point cloud extensions.
_METADATA_FILENAME_PATTERN = re.compile(
    r"(?i)(calib(_\w+)?|poses|times|timestamps(_start|_end)?|readme|license)\.txt"
)
_METADATA_DIRECTORIES = ("voxels", "calib", "label_2", "oxts", "planes")
_SCAN_DIRECTORIES = ("velodyne", "velodyne_points")
# These statuses can be specific to one file. Any other error would recur for every file.
_PER_FILE_STATUSES = (413, 422, 500, 504)


def assign_output_paths(
    input_directory: Path, output_directory: Path, pattern: str | None, output_format: str
) -> dict[Path, Path]:
    """Map each input file to its output path, in the same layout as `echosweep segment`."""
    if not input_directory.is_dir():
        raise InputError(f"source {input_directory} is not a directory")
    resolved_input, resolved_output = input_directory.resolve(), output_directory.resolve()
    if resolved_output == resolved_input and f".{output_format}" in CLOUD_SUFFIXES:
        raise InputError(
            f"out is the same directory as source, so a rerun would read the .{output_format} "
            "outputs as inputs: pass another directory"
        )
    outputs = {}
    for path in _walk_files(input_directory, {resolved_output} - {resolved_input}):
        relative_path = path.relative_to(input_directory)
        if relative_path.match(pattern) if pattern else _is_cloud(input_directory, relative_path):
            if output_format == "label" and relative_path.parent.name == "velodyne":
                relative_path = relative_path.parent.with_name("predictions") / relative_path.name
            outputs[path] = output_directory / relative_path.with_suffix(f".{output_format}")
    if not outputs:
        expected = pattern or ", ".join(CLOUD_SUFFIXES)
        raise InputError(f"no file in {input_directory} matches {expected}")
    for path in _find_collisions(outputs):  # Inputs with the same stem keep their extensions.
        outputs[path] = outputs[path].with_name(f"{path.name}.{output_format}")
    if collisions := _find_collisions(outputs):
        raise InputError(f"{collisions[0]} has the same output path as another file: pass pattern")
    resolved_inputs = {path.resolve() for path in outputs}
    for output_path in outputs.values():
        if output_path.resolve() in resolved_inputs:
            raise InputError(f"the output {output_path} is also an input: pass another out")
    return outputs


def _find_collisions(outputs: dict[Path, Path]) -> list[Path]:
    """Return the inputs whose output paths are equal on a case-insensitive file system."""
    counts = Counter(str(output).casefold() for output in outputs.values())
    return [path for path, output in outputs.items() if counts[str(output).casefold()] > 1]


def _walk_files(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the non-hidden files under `directory`, following each directory symlink once."""
    if directory.resolve() not in visited:
        visited.add(directory.resolve())
        for path in sorted(directory.iterdir()):
            if not path.name.startswith("."):
                yield from _walk_files(path, visited) if path.is_dir() else [path]


def _is_cloud(root: Path, relative_path: Path) -> bool:
    is_metadata = _METADATA_FILENAME_PATTERN.fullmatch(relative_path.name) or any(
        (root / parent).with_name(scan_directory).is_dir()
        for parent in relative_path.parents
        for scan_directory in _SCAN_DIRECTORIES
        if parent.name in _METADATA_DIRECTORIES
    )
    return relative_path.suffix.lower() in CLOUD_SUFFIXES and not is_metadata


def label_files(
    label_file: Callable[[Path, Path], list[str]],
    outputs: dict[Path, Path],
    existing: ExistingPolicy,
    thread_count: int,
    show_progress: bool,
) -> FolderReport:
    """Call `label_file(input_path, output_path)`, which returns warnings, in a thread pool."""
    existing_inputs = [path for path, output in outputs.items() if output.exists()]
    if existing_inputs and existing not in ("skip", "replace"):
        raise InputError(
            f"{outputs[existing_inputs[0]]} exists: pass existing='skip' or existing='replace'"
        )
    report = FolderReport(skipped=existing_inputs if existing == "skip" else [])
    pending_paths = sorted(outputs.keys() - report.skipped)
    executor = ThreadPoolExecutor(thread_count)
    bar = ProgressBar(show_progress, desc="labelling", total=len(pending_paths), unit="file")
    try:
        futures = {
            executor.submit(copy_context().run, label_file, path, outputs[path]): path
            for path in pending_paths
        }
        for future in as_completed(futures):
            raise_if_cancelled()
            path = futures[future]
            try:
                if warnings := future.result():
                    report.warnings[path] = warnings
                report.written[path] = outputs[path]
            except (FileNotFoundError, PermissionError) as error:
                report.failed[path] = str(error)
            except ClientError as error:
                if error.status not in _PER_FILE_STATUSES or error.code == "invalid_option":
                    raise
                report.failed[path] = str(error)
            bar.update()
    finally:
        bar.close()
        executor.shutdown(cancel_futures=True)
    return report
