"""Scenes described by JSON: TransientNeRF transform files and AMS TMF882x measurements."""

import math
import pickle
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from models.array_types import Array
from models.errors import InputError
from models.spl.capture.archive import (
    Hdf5Archive,
    check_numeric_dtype,
    prefix_input_errors,
    translate_read_errors,
)
from models.spl.capture.blocks import MAX_SLAB_BYTES, Block, LazyArray
from models.spl.capture.header import SPEED_OF_LIGHT
from models.spl.convert.base import Binning, HistogramSource, PhotonEvents, accumulate_events
from models.spl.convert.options import ConversionOptions
from models.spl.convert.sidecars import parse_pose_frames, read_json

MAX_SCENE_BYTES = 2**28
# The values that the publishers' readers use. The files do not record them.
TMF882X_DEFAULTS = {"bin_width_s": 9.1e-11, "zero_bin": 1.1e-9 / 9.1e-11, "fov_deg": (33, 34)}
SIMULATED_BIN_WIDTH_S, CAPTURED_BIN_WIDTH_S = 0.01 / SPEED_OF_LIGHT, 4e-12


def open_json_scene(path: Path, options: ConversionOptions) -> HistogramSource:
    """Return the source that the content of the JSON file `path` describes."""
    document = read_json(path, MAX_SCENE_BYTES)
    if isinstance(document, dict) and "frames" in document:
        return TransientNerfSource(path, document, has_calibrated_rays=options.rays is not None)
    measurements = document if isinstance(document, list) else [document]
    if measurements and isinstance(measurements[0], dict) and "hists" in measurements[0]:
        return Tmf882xSource(path, measurements)
    raise InputError(
        f"{path} is JSON, but neither a TransientNeRF scene (an object with `frames`) nor TMF882x "
        "measurements (a list of objects with `hists`): save other histograms as .npy"
    )


class Tmf882xSource(HistogramSource):
    """One view per measurement, with 3 × 3 zones or one zone in `hists`, and an optional `pose`."""

    def __init__(self, path: Path, measurements: list[Any]) -> None:
        counts = _stack_field(path, measurements, "hists")
        if counts.ndim == 2:
            counts = counts[:, None]
        if counts.ndim != 3 or counts.shape[1] not in (1, 9):
            raise InputError(
                f"{path}: `hists` has shape {counts.shape[1:]}: it must be (9, bins) or (bins,), "
                "without the reference channel"
            )
        zones_per_side = math.isqrt(counts.shape[1])
        self._counts = counts.reshape(len(counts), zones_per_side, zones_per_side, -1)
        super().__init__(path, self._counts.shape)
        self.defaults = dict(TMF882X_DEFAULTS)
        if any("pose" in measurement for measurement in measurements):
            self.metadata["poses"] = _stack_field(path, measurements, "pose")
        if zones_per_side > 1:
            self.warnings.append(
                "assumed that `hists` lists the zones row by row from the top left "
                "(--rays overrides this)"
            )

    def iter_blocks(self, binning: Binning) -> Iterator[Block]:
        for view, counts in enumerate(self._counts):
            yield view, slice(0, len(counts)), binning.rebin_counts(counts)


def _stack_field(path: Path, measurements: list[Any], key: str) -> Array:
    arrays: list[Array] = []
    for index, measurement in enumerate(measurements):
        try:
            arrays.append(np.array(measurement[key], np.float64))
            is_valid = arrays[-1].size > 1 and arrays[-1].shape == arrays[0].shape
        except (KeyError, TypeError, ValueError, OverflowError):
            is_valid = False
        if not is_valid:
            raise InputError(
                f"{path}: measurement {index} requires `{key}`, as a numeric array with the same "
                "shape in every measurement"
            )
    return np.stack(arrays)


class TransientNerfSource(HistogramSource):
    """The frames of a transform file: simulated `.h5` views, or captured `.pt` views."""

    def __init__(self, path: Path, document: dict[str, Any], has_calibrated_rays: bool) -> None:
        poses = parse_pose_frames(path, document).matrices
        view_paths = [
            _find_view_file(path, index, frame) for index, frame in enumerate(document["frames"])
        ]
        self._view_shape = _read_view_shape(view_paths[0])
        super().__init__(path, (len(poses), *self._view_shape))
        self.view_paths, self.metadata["poses"] = view_paths, poses
        # Calibrated rays are expressed in the axes of the poses, whichever those are.
        self.pose_axes = "opencv" if has_calibrated_rays else "opengl"
        if isinstance(angle := document.get("camera_angle_x"), int | float):
            self.metadata["fov_deg"] = math.degrees(angle)
        is_captured = self.view_paths[0].suffix == ".pt"
        self.defaults["bin_width_s"] = (
            CAPTURED_BIN_WIDTH_S if is_captured else SIMULATED_BIN_WIDTH_S
        )
        if is_captured and not has_calibrated_rays:
            self.warnings.append(
                "captured TransientNeRF scenes are calibrated by intrinsics.npy, which is a pickle "
                "and is not loaded: pass its values as --rays and --zero-bin"
            )

    def iter_blocks(self, binning: Binning) -> Iterator[Block]:
        for view, path in enumerate(self.view_paths):
            iter_view = _iter_torch_view if path.suffix == ".pt" else _iter_hdf5_view
            for rows, counts in iter_view(path, self._view_shape, binning):
                yield view, rows, counts


def _find_view_file(scene_path: Path, index: int, frame: dict[str, Any]) -> Path:
    """Return the view whose number ends the frame's `file_path`, where the publisher stores it."""
    match = re.search(r"([0-9]{1,9})(\.h5|\.pt)?$", file_path := str(frame.get("file_path")))
    if not match:
        raise InputError(
            f"{scene_path}: frames[{index}] requires a `file_path` that ends in a number"
        )
    number, directory = f"{int(match[1]):03d}", scene_path.resolve().parent
    split = next((name for name in ("train", "val") if name in scene_path.name), "test")
    candidates = [
        directory / split / f"{split}_{number}.h5",
        directory.parent.parent / f"transient{number}.pt",
        directory / f"transient{number}.pt",
        *(directory / f"{file_path.removesuffix(suffix)}{suffix}" for suffix in (".h5", ".pt")),
    ]
    if view_path := next((path for path in candidates if path.is_file()), None):
        return view_path
    raise InputError(
        f"{scene_path}: the view of frames[{index}] does not exist: expected {candidates[0]} or "
        f"{candidates[1]}"
    )


def _read_view_shape(path: Path) -> tuple[int, ...]:
    if path.suffix == ".pt":
        return tuple(_load_tensor(path).shape)
    with path.open("rb") as file, prefix_input_errors(path):
        return _open_hdf5_view(file).shape[:3]


def _check_view_shape(actual: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if actual != expected:
        raise InputError(
            f"the view has (rows, columns, bins) of {actual}, but the first view has {expected}"
        )


def _open_hdf5_view(file: Any) -> LazyArray:
    with translate_read_errors("the file"):
        archive = Hdf5Archive(file)
    if "data" not in archive.names:
        raise InputError("the file has no dataset `data`")
    array = archive.open_array("data")
    check_numeric_dtype(array, "data")
    if len(array.shape) not in (3, 4) or 0 in array.shape:
        raise InputError(
            f"`data` has shape {array.shape}: it must be (rows, columns, bins, channels) or "
            "(rows, columns, bins)"
        )
    return array


def _iter_hdf5_view(
    path: Path, shape: tuple[int, ...], binning: Binning
) -> Iterator[tuple[slice, Array]]:
    with path.open("rb") as file, prefix_input_errors(path):
        array = _open_hdf5_view(file)
        _check_view_shape(array.shape[:3], shape)
        chunk_height = array.chunk_shape[0] if array.chunk_shape else 1
        chunk_row_bytes = chunk_height * math.prod(array.shape[1:]) * array.dtype.itemsize
        block_height = chunk_height * max(1, MAX_SLAB_BYTES // chunk_row_bytes)
        for first_row in range(0, shape[0], block_height):
            rows = slice(first_row, min(first_row + block_height, shape[0]))
            # The renderer's reconstruction filter leaves small negative values.
            counts = np.maximum(array.read_slab((rows,)), 0)
            if counts.ndim == 4:  # Sum red, green and blue. A fourth channel is alpha.
                counts = counts[..., :3].sum(-1, dtype=np.float32)
            yield rows, binning.rebin_counts(counts)


def _load_tensor(path: Path) -> Any:
    """Load a dense or sparse tensor (H, W, B), without executing code from the file."""
    import torch

    with prefix_input_errors(path):
        with translate_read_errors("the file", AttributeError, IndexError, AssertionError):
            try:
                with (
                    torch.sparse.check_sparse_tensor_invariants(),
                    warnings.catch_warnings(action="ignore"),  # A notice about that check's cost.
                ):
                    tensor = torch.load(path, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:
                tensor = None
        if not isinstance(tensor, torch.Tensor) or tensor.ndim != 3 or tensor.is_complex():
            raise InputError("the file must contain one real tensor of (rows, columns, bins)")
    return tensor.detach()


def _iter_torch_view(
    path: Path, shape: tuple[int, ...], binning: Binning
) -> Iterator[tuple[slice, Array]]:
    tensor = _load_tensor(path)
    with prefix_input_errors(path):
        _check_view_shape(tuple(tensor.shape), shape)
    if tensor.is_sparse and tensor.sparse_dim() == 3:
        rows, columns, bins = tensor._indices().numpy()
        events = PhotonEvents(rows * shape[1] + columns, bins, tensor._values().double().numpy())
        yield from accumulate_events(path, events, shape[:2], binning)
        return
    for row, counts in enumerate(tensor.to_dense()):
        yield slice(row, row + 1), binning.rebin_counts(counts[None].double().numpy())
