"""Discovery of histogram and sidecar files, and matching of poses to files."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from models.array_types import Array
from models.errors import InputError
from models.spl.convert.sidecars import PoseList, normalise_stem
from models.spl.convert.sources import CUBE_SUFFIXES

type InputFormat = Literal["array", "ptu", "sdt", "json", "text"]

_FORMATS_BY_SUFFIX: dict[str, InputFormat] = {
    **dict.fromkeys(CUBE_SUFFIXES, "array"),
    ".ptu": "ptu",
    ".sdt": "sdt",
    ".json": "json",
}
_SIGNATURES: dict[InputFormat, bytes] = {
    "array": rb"MATLAB [57]\.|\x93NUMPY|\x89HDF",
    "ptu": rb"PQTTTR",
    "json": rb'\s*(\{\s*"|\[\s*[\[{])',
}
# The first pattern that matches any file in a directory selects its histogram files.
_HISTOGRAM_PATTERNS = (
    r"rawdatahistogrammap.*\.(txt|csv)",
    r"[^.].*\.(mat|npy|ptu|sdt)",
    r"[0-9]+\.txt",
)


def list_histogram_files(inputs: Sequence[Path], excluded_paths: Sequence[Path]) -> list[Path]:
    """Return `inputs`, with each directory expanded to its histogram files in natural order."""
    files = []
    for path in inputs:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        files += _list_directory(path, excluded_paths) if path.is_dir() else [path]
    return files


def _list_directory(directory: Path, excluded_paths: Sequence[Path]) -> list[Path]:
    excluded = {path.resolve() for path in excluded_paths}
    candidates = [
        path for path in directory.iterdir() if path.is_file() and path.resolve() not in excluded
    ]
    for pattern in _HISTOGRAM_PATTERNS:
        if matches := [path for path in candidates if re.fullmatch(pattern, path.name.lower())]:
            return sorted(matches, key=_get_natural_sort_key)
    raise InputError(
        f"{directory} has no RawDataHistogramMap_*.txt, .mat, .npy, .ptu or .sdt files: list the "
        "input files explicitly (for a TransientNeRF scene, its transforms JSON file)"
    )


def _get_natural_sort_key(path: Path) -> str:
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(32), path.name)


def detect_input_format(path: Path) -> InputFormat:
    """Return the format of the histogram file `path`, from its suffix or its first bytes."""
    if input_format := _FORMATS_BY_SUFFIX.get(path.suffix.lower()):
        return input_format
    with path.open("rb") as file:
        prefix = file.read(256)
    for input_format, signature in _SIGNATURES.items():
        if re.match(signature, prefix):
            return input_format
    if b"\0" in prefix and not prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(
            f"{path} is binary or UTF-16, and not in a supported format: provide .mat, .npy, .npz, "
            ".h5, .ptu, .sdt, JSON (TransientNeRF or TMF882x) or UTF-8 text"
        )
    return "text"


def find_sidecar(histogram_path: Path, name: str) -> Path | None:
    """Find the file `name`, ignoring case, in `.`, `config` or `../config` of `histogram_path`."""
    parent = histogram_path.absolute().parent
    for directory in (parent, parent / "config", parent.parent / "config"):
        for path in sorted(directory.iterdir()) if directory.is_dir() else ():
            if path.name.lower() == name.lower():
                return path
    return None


def find_pose_file(files: Sequence[Path]) -> Path | None:
    """Return the only JSON pose file in the directory of the histogram `files`, if there is one."""
    first_stem = normalise_stem(files[0].name).encode(errors="replace")
    matches = [
        path
        for path in sorted(files[0].parent.glob("*.[jJ][sS][oO][nN]"))
        if not path.name.startswith(".")
        and b"transform_matrix" in (content := path.read_bytes().lower())
        and (len(files) > 1 or first_stem in content)
    ]
    if len(matches) > 1:
        names = " and ".join(path.name for path in matches)
        raise InputError(f"{names} all contain poses: select with --poses and --query-poses")
    return matches[0] if matches else None


def match_poses(
    files: list[Path], poses: PoseList, pose_path: Path, from_directory: bool
) -> tuple[list[Path], Array]:
    """Match `poses` to `files` by stem, and return the selected files and their matrices.

    If `from_directory` is true, the poses select and order the files. Otherwise the files select
    and order the poses. Poses without stems are matched by index.
    """
    if poses.stems is None:
        return files, poses.matrices
    paths_by_stem = {normalise_stem(path.name): path for path in files}
    pose_indices = {stem: index for index, stem in enumerate(poses.stems)}
    if len(paths_by_stem) < len(files) or len(pose_indices) < len(poses.stems):
        raise InputError(
            f"two frames of {pose_path}, or two input files, have the same name: rename one"
        )
    if from_directory:
        if missing_stems := [stem for stem in pose_indices if stem not in paths_by_stem]:
            raise InputError(
                f"{pose_path} has a frame for {missing_stems[0]!a}, but the directory has no such "
                "histogram file: add the file, or list the input files explicitly"
            )
        return [paths_by_stem[stem] for stem in pose_indices], poses.matrices
    if unmatched := [path for stem, path in paths_by_stem.items() if stem not in pose_indices]:
        raise InputError(f"{pose_path} has no frame whose `file_path` names {unmatched[0].name}")
    return files, poses.matrices[[pose_indices[stem] for stem in paths_by_stem]]
