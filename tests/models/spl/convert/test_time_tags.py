"""Conversion of MATLAB cell arrays and sparse matrices, and isolation of the v7 parser."""

import os

import numpy as np
import pytest
from scipy.io import savemat
from scipy.sparse import csc_array

from models.errors import InputError, LimitError
from models.spl.convert import base
from models.spl.convert.isolation import call_isolated
from tests.models.spl.capture_files import convert_and_read, make_counts, make_poses, save_matlab73

HISTOGRAMS = make_counts()
HISTOGRAMS[0, 1, 2] = 0
OPTIONS = {"bin_width_s": 1e-9, "fov_deg": [60]}
SPARSE_OPTIONS = OPTIONS | {"rows": 3, "columns": 4}


@pytest.fixture(params=[savemat, save_matlab73], ids=["v7", "v7.3"])
def save_matlab(request, tmp_path):
    def save_variables(**variables):
        request.param(tmp_path / "a.mat", variables)
        return tmp_path / "a.mat"

    return save_variables


def make_cell(shape, make_element):
    cell = np.empty(shape, object)
    for index in np.ndindex(shape):
        cell[index] = make_element(*index)
    return cell


def make_tag_cell(histograms):
    tags = np.arange(histograms.shape[-1], dtype=float)
    return make_cell(histograms.shape[:-1], lambda *index: tags.repeat(histograms[index]))


def make_sparse(view):
    """Return MATLAB's sparse(reshape(view, [], bins))."""
    return csc_array(view.reshape(12, -1, order="F").astype(float))


def test_time_tags_round_trip(save_matlab, monkeypatch):
    monkeypatch.setattr(base, "EVENT_BLOCK_BINS", 160)
    path = save_matlab(tags=make_tag_cell(np.moveaxis(HISTOGRAMS, 0, 2)), poses=make_poses(2))
    result, _, actual = convert_and_read(path, **OPTIONS)
    np.testing.assert_array_equal(actual, HISTOGRAMS)
    assert result.header.dtype == "uint16"


def test_time_tags_are_cropped_and_merged(save_matlab):
    cell = make_tag_cell(HISTOGRAMS[0])
    path = save_matlab(tags=make_cell(cell.shape, lambda *index: 10**6 + 8 * cell[index] + 7))
    with pytest.raises(LimitError, match="--bin-range or --merge-bins"):
        convert_and_read(path, **OPTIONS)
    options = {"bin_range": [10**6 + 8, 10**6 + 8 * 24], "merge_bins": 8}
    _, _, actual = convert_and_read(path, **OPTIONS | options)
    np.testing.assert_array_equal(
        actual[0], np.pad(HISTOGRAMS[0, ..., 1:], [(0, 0)] * 2 + [(0, 4)])
    )


@pytest.mark.parametrize("transpose", [False, True])
def test_cell_of_sparse_matrices_round_trips(save_matlab, transpose):
    matrices = [make_sparse(view).T if transpose else make_sparse(view) for view in HISTOGRAMS]
    path = save_matlab(
        frames=make_cell((1, 2), lambda _, view: matrices[view]),
        images=make_cell((1, 2), lambda *_: np.ones((3, 4))),
        poses=make_poses(2),
    )
    np.testing.assert_array_equal(convert_and_read(path, **SPARSE_OPTIONS)[2], HISTOGRAMS)


def test_axes_select_row_major_pixels(save_matlab):
    path = save_matlab(spad=csc_array(HISTOGRAMS[0].reshape(12, 20).astype(float)))
    actual = convert_and_read(path, axes="columns,rows,bins", **SPARSE_OPTIONS)[2]
    np.testing.assert_array_equal(actual, HISTOGRAMS[:1])


def test_cell_of_sparse_histograms_round_trips(save_matlab):
    cell = make_cell((3, 4), lambda *index: csc_array(HISTOGRAMS[0][index][None].astype(float)))
    actual = convert_and_read(save_matlab(spad=cell), **OPTIONS)[2]
    np.testing.assert_array_equal(actual, HISTOGRAMS[:1])


def test_dense_ground_truth_is_not_preferred_to_sparse_counts(save_matlab):
    path = save_matlab(spad=make_sparse(HISTOGRAMS[0]), rates=HISTOGRAMS[0] / 7)
    with pytest.raises(InputError, match=r"--variable.*'rates'.*'spad'"):
        convert_and_read(path, axes="hwb", **SPARSE_OPTIONS)
    actual = convert_and_read(path, variable="spad", **SPARSE_OPTIONS)[2]
    np.testing.assert_array_equal(actual, HISTOGRAMS[:1])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (make_cell((3, 4), lambda *_: np.array([30, 2e-8])), "time tag 2e-08"),
        (make_cell((3, 4), lambda *_: np.array([30.0, -1])), "time tag -1"),
        (make_cell((3, 4), lambda *_: np.zeros(0)), "no photons"),
        (make_cell((3, 4), lambda *_: np.ones((2, 2))), "not a supported container"),
        (-make_sparse(HISTOGRAMS[0]), "non-negative"),
        (csc_array(np.eye(11, 20)), "--rows and --columns"),
        (csc_array(np.eye(12)), "is square"),
    ],
    ids=range(7),
)
def test_invalid_container_is_rejected(save_matlab, value, message):
    with pytest.raises(InputError, match=message):
        convert_and_read(save_matlab(spad=value), variable="spad", **SPARSE_OPTIONS)


def test_corrupt_v7_element_type_is_rejected(tmp_path):
    savemat(path := tmp_path / "a.mat", {"a": HISTOGRAMS[0].astype(float)})
    data = bytearray(path.read_bytes())
    data[-HISTOGRAMS[0].size * 8 - 8] = 200  # SciPy uses the type code as an unchecked index.
    path.write_bytes(data)
    with pytest.raises(InputError, match="corrupt or truncated"):
        convert_and_read(path, axes="hwb", **OPTIONS)


def test_parser_process_is_replaced_after_it_dies():
    with pytest.raises(RuntimeError, match="crashed"):
        call_isolated(os._exit, 1)
    assert call_isolated(os.getpid) != os.getpid()
