"""Builders for small captures and for the file formats that `convert` reads."""

import io
import json
import zipfile

import h5py
import numpy as np
from scipy.sparse import issparse
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

from models.spl.capture.reader import open_capture
from models.spl.convert.converter import convert_capture
from models.spl.convert.options import ConversionOptions
from service.cli.main import create_app

SHAPE = (2, 3, 4, 20)


def make_counts(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).poisson(3, shape).astype(np.uint16)


def make_poses(view_count, seed=0):
    rng = np.random.default_rng(seed)
    matrices = np.tile(np.eye(4), (view_count, 1, 1))
    matrices[:, :3, :3] = Rotation.from_rotvec(rng.normal(size=(view_count, 3))).as_matrix()
    matrices[:, :3, 3] = rng.normal(size=(view_count, 3))
    return matrices


def make_capture_arrays(**overrides):
    """Return the arrays of a valid capture. An override of None omits that array."""
    defaults = {
        "histograms": make_counts(),
        "bin_width_s": 1e-9,
        "zero_bin": 2.5,
        "intrinsics": np.array([[5, 0, 1.5], [0, 5, 1], [0, 0, 1]]),
        "poses": make_poses(SHAPE[0]),
    }
    return {name: value for name, value in (defaults | overrides).items() if value is not None}


def save_arrays(path, arrays, **histogram_options):
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
        return path
    with h5py.File(path, "w") as file:
        for name, value in arrays.items():
            file.create_dataset(
                name, data=value, **(histogram_options if name == "histograms" else {})
            )
    return path


def save_with_member(path, name, data, compression=zipfile.ZIP_DEFLATED):
    """Save a valid capture in which the ZIP member of the array `name` contains `data`."""
    save_arrays(path, make_capture_arrays(**{name: None}))
    with zipfile.ZipFile(path, "a", compression) as archive:
        archive.writestr(f"{name}.npy", data)
    return path


def make_npy_header(shape, descr="<u2"):
    stream = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()


def save_matlab73(path, variables):
    """Save a MATLAB v7.3 file: a text header, then HDF5 with column-major arrays and no scalars.

    Early MATLAB releases write "7.0" in the text, so only the version bytes identify the format.
    """
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_group("#refs#")
        for name, value in variables.items():
            _write_matlab73_variable(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.0 MAT-file, HDF5 schema".ljust(124) + b"\x00\x02IM")


def _write_matlab73_variable(group, name, value):
    if issparse(value):
        matrix, node = value.tocsc(), group.create_group(name)
        node.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(value.shape[0]))
        node["jc"] = matrix.indptr.astype(np.uint64)
        if matrix.nnz:
            node.update(ir=matrix.indices.astype(np.uint64), data=matrix.data.astype(float))
        return node
    value = np.atleast_2d(value)
    matlab_class = {"float64": "double", "float32": "single", "object": "cell"}.get(
        value.dtype.name
    )
    if value.dtype == object:
        targets, references = group.file["#refs#"], np.empty(value.shape, h5py.ref_dtype)
        for index in np.ndindex(value.shape):
            element_name = str(len(targets))
            references[index] = _write_matlab73_variable(targets, element_name, value[index]).ref
        node = group.create_dataset(name, data=references.T)
    elif value.size == 0:
        node = group.create_dataset(name, data=np.zeros(2, np.uint64))
        node.attrs["MATLAB_empty"] = np.uint8(1)
    else:
        node = group.create_dataset(name, data=value.T, compression="gzip")
    node.attrs["MATLAB_class"] = np.bytes_(matlab_class or value.dtype.name)
    return node


def convert_and_read(path, **options):
    """Convert `path`, and return the conversion's result, the capture and its counts."""
    output_path = path.parent / "converted.npz"
    result = convert_capture([path], output_path, ConversionOptions(**options))
    return result, *read_capture_file(output_path)


def format_table(values, delimiter=" ", end="\n", format_cell=str):
    return "".join(
        delimiter.join(map(format_cell, row)) + end for row in np.asarray(values).tolist()
    )


def format_pose_json(names, matrices):
    frames = zip(names, matrices.tolist(), strict=True)
    return json.dumps(
        {"frames": [{"file_path": name, "transform_matrix": matrix} for name, matrix in frames]}
    )


def read_capture_file(path, *settings):
    with open_capture(path, *settings) as capture:
        return capture, np.stack(list(capture.iter_views()))


def run_command(*arguments):
    result = CliRunner().invoke(
        create_app(), [str(word) for word in arguments], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result
