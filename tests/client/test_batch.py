from pathlib import Path

import numpy as np
import pytest
from echosweep_client import AuthError, Client, FolderError, InputError
from echosweep_client.batch import CLOUD_SUFFIXES, assign_output_paths

from models.clouds.io.reader import TEXT_SUFFIXES
from models.clouds.options import INPUT_FORMATS
from service.cli.batch import directory
from service.cli.batch.journal import OutputJournal

pytestmark = pytest.mark.filterwarnings("ignore::echosweep_client.ServerWarning")


def write_scans(root, points, *names):
    """Write scans of distinct sizes, so that a result at the wrong path is detected."""
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        points[index:].tofile(root / name)


def list_files(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


def test_dataset_is_labelled_with_parallelism_above_tenant_limit(client, points, tmp_path):
    scans = [f"08/velodyne/{index}.bin" for index in range(5)]
    write_scans(tmp_path / "disk", points, *scans, "08/voxels/0.bin", "08/calib.txt", "08/._0.bin")
    source, output_directory = tmp_path / "data", tmp_path / "out"
    source.mkdir()
    (source / "08").symlink_to(tmp_path / "disk/08")
    (source / "loop").symlink_to(source)
    report = client.segment_folder(source, output_directory, parallel=4)
    assert list_files(output_directory) == [f"08/predictions/{index}.label" for index in range(5)]
    for scan in scans:
        result = client.segment(source / scan)
        actual_ids = np.fromfile(report.written[source / scan], "<u4")
        assert np.array_equal(actual_ids, np.take(result.raw_ids, result.labels))


def test_failed_file_is_isolated_and_existing_outputs_follow_policy(client, points, tmp_path):
    write_scans(tmp_path, points, "a.bin", "b.bin")
    (tmp_path / "bad.pcd").write_text("not a cloud")
    output_directory = tmp_path / "out"
    options = {"output": ".CSV", "parallel": 2}
    with pytest.raises(FolderError, match=r"1 of 3 files failed.*bad\.pcd") as error_info:
        client.segment_folder(tmp_path, output_directory, **options)
    assert list(error_info.value.report.failed) == [tmp_path / "bad.pcd"]
    assert list_files(output_directory) == ["a.csv", "b.csv"]

    (tmp_path / "bad.pcd").unlink()
    (output_directory / "b.csv").unlink()
    (output_directory / "a.csv").write_text("edited")
    with pytest.raises(InputError, match=r"a\.csv exists"):
        client.segment_folder(tmp_path, output_directory, **options)
    report = client.segment_folder(tmp_path, output_directory, existing="skip", **options)
    assert (report.skipped, list(report.written)) == ([tmp_path / "a.bin"], [tmp_path / "b.bin"])
    assert (output_directory / "a.csv").read_text() == "edited"
    client.segment_folder(tmp_path, output_directory, existing="replace", **options)
    assert (output_directory / "a.csv").read_text().startswith("x,y,z")


def test_outputs_never_replace_inputs(client, points, tmp_path):
    write_scans(tmp_path, points, "a.bin", "in/a.ply", "in/in/a.bin")
    with pytest.raises(InputError, match="outputs as inputs"):
        client.segment_folder(tmp_path, tmp_path, output="ply", pattern="*.bin", existing="replace")
    with pytest.raises(InputError, match="also an input"):
        client.segment_folder(tmp_path / "in", tmp_path, output="ply", existing="replace")
    with pytest.raises(InputError, match="no file"):
        client.segment_folder(tmp_path, tmp_path / "out", pattern="*.las")
    assert list_files(tmp_path) == ["a.bin", "in/a.ply", "in/in/a.bin"]


def test_output_layout_matches_command_line(points, tmp_path):
    kitti = ["velodyne_points/data/0.bin", "oxts/data/0.txt", "calib_cam_to_cam.txt", "times.txt"]
    kitti += ["o/velodyne/1.bin", "o/calib/1.txt", "o/label_2/1.txt", "other/planes/1.txt"]
    write_scans(
        source := tmp_path / "in",
        points[:1],
        *kitti,
        "1.bin",
        "1.npy",
        "2.XYZ",
        "notes.md",
        "3.pts",
    )
    cloud_paths, _ = directory.find_inputs([source], OutputJournal(tmp_path / "out"), None)
    assert len(cloud_paths) == 7
    assert assign_output_paths(source, Path(), None, "label") == directory.assign_output_paths(
        cloud_paths, "label"
    )


def test_cloud_suffixes_match_command_line():
    expected = {f".{extension}" for extension in (*INPUT_FORMATS, *TEXT_SUFFIXES)}
    assert set(CLOUD_SUFFIXES) == expected


def test_invalid_key_or_option_aborts_run(server, client, points, tmp_path):
    write_scans(tmp_path, points, "a.bin", "b.bin")
    with Client(server.url, "wrong") as unauthorised_client, pytest.raises(AuthError):
        unauthorised_client.segment_folder(tmp_path, tmp_path / "out")
    for options in ({"votes": 99}, {"vote": 1}, {"output": "obj"}, {"logits": True}):
        with pytest.raises(InputError) as error_info:
            client.segment_folder(tmp_path, tmp_path / "out", **options)
        assert error_info.value.code == "invalid_option"
