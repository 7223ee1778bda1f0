"""File discovery and pose reading for the SemanticKITTI layout, which SemanticPOSS shares."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import numpy as np

from models.array_types import Array
from models.clouds.io.reader import infer_format_from_name
from models.datasets.options import DatasetOptions
from models.errors import InputError

_METADATA_FILENAMES = ("poses.txt", "calib.txt", "times.txt")


@dataclass(frozen=True)
class Frame:
    """The paths of one scan and of its annotations."""

    scan_path: Path  # SEQUENCE/velodyne/NAME.bin, or a cloud in another format.
    name: str
    number: int
    label_path: Path | None
    voxel_stem: Path  # The path of the frame's voxel files, without a suffix.
    options: DatasetOptions = field(default=DatasetOptions(), compare=False)
    tile: int | None = None  # The index of a tile, if the file is a map.

    @property
    def sequence_directory(self) -> Path:
        directory = self.scan_path.parent
        return directory.parent if directory.name == "velodyne" else directory

    @property
    def is_cloud_file(self) -> bool:
        """Whether it has a label field or is outside the layout, and so may be a large map."""
        return bool(self.options.label_field) or self.scan_path.parent.name != "velodyne"

    @property
    def sequence(self) -> str:
        """The sequence's name, prefixed with the data set's if that has options of its own."""
        return "/".join(filter(None, [self.options.name, self.sequence_directory.name]))

    @property
    def has_target(self) -> bool:
        """Whether the frame has a scene-completion target."""
        return self.get_voxel_path("label").is_file()

    def get_voxel_path(self, suffix: str) -> Path:
        return self.voxel_stem.with_name(f"{self.name}.{suffix}")


def find_frames(
    roots: Sequence[Path],
    voxel_root: Path | None = None,
    named_options: Mapping[str, DatasetOptions] | None = None,
    default_options: DatasetOptions = DatasetOptions(),
) -> list[Frame]:
    """Return every frame, by sequence and time.

    `voxel_root` is a separate tree of voxel files. `named_options` is keyed by directory name.
    """
    frames: list[Frame] = []
    for root, name in {root.resolve(): get_dataset_name(root) for root in roots}.items():
        options = (named_options or {}).get(name, default_options)
        root_frames = [
            frame
            for directory in _find_sequence_directories(root)
            for frame in _list_frames(directory, voxel_root, options)
        ]
        if not root_frames and (options.label_field or options.pseudo_labels):
            directories = [root, *sorted(path for path in root.glob("[!.]*") if path.is_dir())]
            root_frames = [f for d in directories for f in _list_frames(d, voxel_root, options)]
        if not root_frames:
            raise InputError(
                f"{root} contains no scans: expected sequences/00/velodyne/000000.bin, with "
                "labels in sequences/00/labels/000000.label, or clouds with a --label-field"
            )
        frames += root_frames
    if len({frame.voxel_stem for frame in frames}) < len(frames):
        raise InputError("two scans of one sequence have the same name: rename or remove one")
    return frames


def get_dataset_name(root: Path) -> str:
    """Return the last component of `root`, without following a symbolic link."""
    return root.absolute().name


def group_by_sequence(frames: Sequence[Frame]) -> list[list[Frame]]:
    return [list(group) for _, group in groupby(frames, lambda frame: frame.sequence_directory)]


def read_poses(frames: Sequence[Frame]) -> Array | None:
    """Return (frames, 4, 4) sensor-to-world poses in one sequence, or None without `poses.txt`."""
    directory = frames[0].sequence_directory
    path = directory / "poses.txt"
    if not path.is_file():
        return None
    poses = np.array([parse_pose(line, path) for line in _read_lines(path)])
    all_frames = _list_frames(directory, None, frames[0].options)
    # The file has one line per scan (SemanticPOSS numbers frames from 1), or one per frame number.
    number_to_line = {frame.number: index for index, frame in enumerate(all_frames)}
    if len(poses) != len(all_frames):
        number_to_line = {number: number for number in number_to_line}
        is_numbered = all(f.name.isdecimal() and int(f.name) == f.number for f in all_frames)
        if all_frames[-1].number >= len(poses) or not is_numbered:
            raise InputError(
                f"{path} has {len(poses)} poses for {len(all_frames)} scans: "
                "provide one line per scan"
            )
    sensor_to_camera = _read_calibration(directory / "calib.txt")
    camera_poses = poses[[number_to_line[frame.number] for frame in frames]]
    return np.asarray(np.linalg.inv(sensor_to_camera) @ camera_poses @ sensor_to_camera, np.float64)


def _read_calibration(path: Path) -> Array:
    """Return the transform from the sensor to the frame of the poses; the identity by default."""
    if not path.is_file():
        return np.eye(4)
    for line in _read_lines(path):
        if re.match(r"Tr\s*:", line):
            return parse_pose(line.partition(":")[2], path)
    raise InputError(
        f"{path} has no `Tr:` line, the transform from the sensor to the frame of the poses: use "
        "SemanticKITTI's copy or, if poses.txt contains sensor poses, remove the file"
    )


def _find_sequence_directories(root: Path) -> list[Path]:
    if (root / "velodyne").is_dir():
        return [root]
    for parent in (root / "sequences", root / "dataset/sequences", root):
        if directories := sorted(path.parent for path in parent.glob("*/velodyne")):
            return directories
    return []


def _list_cloud_files(directory: Path) -> list[Path]:
    """Return the point cloud files of `directory` in natural sort order."""
    paths = [
        path
        for path in directory.iterdir()
        if infer_format_from_name(path.name) and not path.name.startswith(".") and path.is_file()
    ]
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda m: m[0].zfill(24), path.name))


def _list_frames(directory: Path, voxel_root: Path | None, options: DatasetOptions) -> list[Frame]:
    has_layout = (directory / "velodyne").is_dir()
    scan_paths = _list_cloud_files(directory / "velodyne" if has_layout else directory)
    if not has_layout:
        scan_paths = [path for path in scan_paths if path.name not in _METADATA_FILENAMES]
    names = [path.stem.removesuffix(".pcd") for path in scan_paths]  # nuScenes writes .pcd.bin.
    is_numbered = all(name.isdecimal() and len(name) < 10 for name in names)  # Not timestamps.
    label_paths = {path.stem: path for path in (directory / "labels").glob("*.label")}
    voxel_parent = (
        voxel_root / options.name / "sequences" / directory.name if voxel_root else directory
    )
    return [
        Frame(
            path,
            name,
            int(name) if is_numbered else index,
            path if options.label_field else label_paths.get(name),
            voxel_parent / "voxels" / name,
            options,
        )
        for index, (path, name) in enumerate(zip(scan_paths, names, strict=True))
    ]


def _read_lines(path: Path) -> list[str]:
    lines = (line.strip() for line in path.read_text("utf-8-sig", "replace").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def parse_pose(text: str, source: Path | str) -> Array:
    """Parse 12 or 16 numbers as a (4, 4) rigid transform. Errors name `source`."""
    try:
        values = np.array(text.replace(",", " ").split(), np.float64)
    except ValueError:
        values = np.empty(0)
    if len(values) in (12, 16) and np.isfinite(values).all():
        matrix = np.vstack([values[:12].reshape(3, 4), [0, 0, 0, 1]])
        if np.allclose(matrix[:3, :3] @ matrix[:3, :3].T, np.eye(3), atol=0.02):
            return matrix
    raise InputError(
        f"{source} has {text!a:.60}, where 12 numbers are expected: a rotation and a translation "
        "as a row-major 3×4 matrix"
    )
