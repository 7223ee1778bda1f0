"""PTX, PTS and E57 files, which may contain several scans."""

import numpy as np
import pye57
import pytest
from pye57 import libe57
from scipy.spatial.transform import Rotation

from models.clouds.io.reader import read_cloud
from models.clouds.io.writer import encode_labelled_cloud
from models.clouds.options import CloudLimits
from models.errors import InputError, LimitError
from tests.models.clouds.samples import assign_labels, make_street_points, preprocess_bytes

POINTS = make_street_points()[::16][:200].astype(float)
MISSING_ROW = 130  # A ray with no return, in the second scan.
SCAN_ROWS = (slice(0, 120), slice(120, 200))
POSES = (
    (Rotation.from_euler("z", 40, degrees=True), np.array([5.0, -2, 1])),
    (Rotation.from_euler("zyx", [-100, 12, 5], degrees=True), np.array([-8.0, 3, 0.5])),
)


def iter_scans():
    """Yield each scan's rotation, translation and (N, 4) points in the scanner's frame."""
    points = POINTS.copy()
    for rows, (rotation, translation) in zip(SCAN_ROWS, POSES, strict=True):
        points[rows, :3] = rotation.inv().apply(points[rows, :3] - translation)
    points[MISSING_ROW, :3] = 0
    for rows, pose in zip(SCAN_ROWS, POSES, strict=True):
        yield *pose, points[rows]


def format_rows(rows, suffix=""):
    return "".join(" ".join(f"{value:.7f}" for value in row) + f"{suffix}\n" for row in rows)


def format_ptx():
    text = ""
    for rotation, translation, points in iter_scans():
        axes = rotation.as_matrix().T
        transform = np.column_stack([np.vstack([axes, translation]), [0, 0, 0, 1]])
        text += f"{len(points) // 4}\n4\n" + format_rows([translation, *axes, *transform])
        text += "".join(format_rows([p], " 10 20 30" if p[:3].any() else "") for p in points)
    return text


def write_e57(path):
    with pye57.E57(str(path), "w") as file:
        for index, (rotation, translation, points) in enumerate(iter_scans()):
            columns = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), points.T, strict=False))
            columns["intensity"] = points[:, 3]
            columns["cartesianInvalidState"] = np.where(points[:, :3].any(axis=1), 0, 2)
            quaternion = rotation.as_quat(scalar_first=True)
            file.write_scan_raw(
                columns, name=f"station {index}", rotation=quaternion, translation=translation
            )
    return path.read_bytes()


def assert_scans_are_registered(data, filename=None):
    sweep = preprocess_bytes(data, filename)
    expected = np.delete(POINTS, MISSING_ROW, axis=0)
    assert np.flatnonzero(~sweep.valid_mask).tolist() == [MISSING_ROW]
    np.testing.assert_allclose(sweep.xyz, expected[:, :3], atol=1e-4)
    np.testing.assert_allclose(sweep.intensity, expected[:, 3], atol=1e-6)
    scan_indices = read_cloud(data, filename=filename).fields["scan_index"]
    assert scan_indices.tolist() == [0] * 120 + [1] * 80


@pytest.mark.parametrize("filename", ["scan.ptx", "scan.txt", None])
@pytest.mark.parametrize(("old", "new"), [("", ""), ("\n", " \r\n"), (".", ",")])
def test_ptx_scans_are_registered(filename, old, new):
    assert_scans_are_registered(format_ptx().replace(old, new).encode(), filename)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_ptx()[:3000], "declares 120 points, but the scan has"),
        (format_ptx().replace("30\n4\n", "29\n4\n", 1), "line 127 .* PTX header"),
        (format_ptx().replace("30\n4\n", "31\n4\n", 1), "line 131 has 1 values"),
        (format_ptx().replace("30\n4\n", "4000000\n1\n", 1), "declares 4,000,000 points"),
        (format_ptx().replace(" 10 20", " ten 20", 1), "line 11 .* only numbers"),
    ],
    ids=range(5),
)
def test_invalid_ptx_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        read_cloud(text.encode(), format="ptx")


@pytest.mark.parametrize("filename", ["scan.pts", None])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_pts_scans_are_concatenated(filename, line_ending):
    points = POINTS.copy()
    points[MISSING_ROW, :3] = 0
    # Grey colours that follow the intensity must not be mistaken for the first of three channels.
    table = np.hstack([points, np.rint(points[:, [3, 3, 3]] * 255)])
    text = "".join(f"{len(table[rows])}\n" + format_rows(table[rows]) for rows in SCAN_ROWS)
    assert_scans_are_registered(text.replace("\n", line_ending).encode(), filename)


def test_pts_with_wrong_count_produces_warning():
    cloud = read_cloud(f"300\n{format_rows(POINTS)}".encode(), format="pts")
    assert cloud.warnings == ["the PTS file declares 300 points, but contains 200"]


def test_e57_scans_are_registered(tmp_path):
    assert_scans_are_registered(write_e57(tmp_path / "input.e57"))


def test_e57_output_preserves_scans_and_poses(tmp_path):
    result = assign_labels(read_cloud(write_e57(tmp_path / "input.e57")))
    body = encode_labelled_cloud(result, "e57")
    assert_scans_are_registered(body)
    np.testing.assert_array_equal(read_cloud(body).fields["label"], result.get_raw_ids())
    (tmp_path / "output.e57").write_bytes(body)
    with pye57.E57(str(tmp_path / "output.e57")) as file:
        assert file.get_header(1)["name"].value() == "station 1"
        np.testing.assert_array_equal(file.get_header(1).translation, POSES[1][1])
        scan = file.read_scan(0, colors=True)
    np.testing.assert_allclose(scan["cartesianY"], POINTS[:120, 1], atol=1e-4)
    np.testing.assert_array_equal(scan["colorRed"], result.get_class_colours()[:120, 0])


def test_e57_with_spherical_scaled_integers(tmp_path):
    x, y, z = POINTS[:, :3].T
    columns = {
        "sphericalRange": np.linalg.norm(POINTS[:, :3], axis=1),
        "sphericalAzimuth": np.arctan2(y, x),
        "sphericalElevation": np.arctan2(z, np.hypot(x, y)),
    }
    with pye57.E57(str(tmp_path / "input.e57"), "w") as file:
        image_file, buffers = file.image_file, libe57.VectorSourceDestBuffer()
        scan, prototype = libe57.StructureNode(image_file), libe57.StructureNode(image_file)
        for name, values in columns.items():
            prototype.set(name, libe57.ScaledIntegerNode(image_file, 0, -(2**40), 2**40, 1e-7))
            buffers.append(libe57.SourceDestBuffer(image_file, name, values, 200, True, True))
        codecs = libe57.VectorNode(image_file, True)
        scan.set("points", points := libe57.CompressedVectorNode(image_file, prototype, codecs))
        file.data3d.append(scan)
        writer = points.writer(buffers)
        writer.write(200)
        writer.close()
    sweep = preprocess_bytes((tmp_path / "input.e57").read_bytes())
    np.testing.assert_allclose(sweep.xyz, POINTS[:, :3], atol=1e-4)


def test_e57_corruption_and_limits_are_reported(tmp_path):
    data = write_e57(tmp_path / "input.e57")
    for corrupt in (data[:20], data[:-1024], data[:100] + b"\xff" * 8 + data[108:]):
        with pytest.raises(InputError, match="corrupt or truncated"):
            read_cloud(corrupt)
    with pytest.raises(LimitError, match="200 points"):
        read_cloud(data, limits=CloudLimits(max_points=199))
