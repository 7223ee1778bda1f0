# ruff: noqa: F811
import json
import os
from pathlib import Path

import numpy as np
import pytest

from models.clouds.io.reader import read_cloud
from models.datasets.synthetic.street import simulate_sweep
from service.cli import progress
from tests.models.clouds.conftest import run  # noqa: F401
from tests.models.clouds.samples import ENCODERS, make_street_points

POINTS = make_street_points()[::8]


def write_cloud(name, points=POINTS):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(ENCODERS[path.suffix[1:]](points))
    return path


def list_outputs(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return sorted(str(p.relative_to(directory)) for p in paths if "ledger" not in p.name)


def test_output_suffix_selects_format(run):
    write_cloud("scan.csv", POINTS * (1000, 1000, 1000, 1))
    assert "units=mm was estimated" in run("segment scan.csv -o out.ply")
    Path("roof.yaml").write_text("units: mm")
    run("segment scan.csv -o out.laz --sensor roof.yaml")
    assert len(read_cloud(Path("out.laz").read_bytes()).fields["label"]) == len(POINTS)
    run("segment scan.csv -o out.npz --units mm --logits --votes 2")
    assert np.load("out.npz")["logits"].shape == (len(POINTS), 19)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.bin -o out", "does not exist"),
        ("empty -o out", "no clouds in empty"),
        ("a.ply -o a.ply", "is the input"),
        ("a.ply -o out.obj", "no known extension"),
        ("a.ply -o out.json --output npz", "contradicts"),
        ("a.ply a.ply -o out.json", "must be a directory"),
        ("a.ply -o out.json --votes 99", "votes"),
        ("a.ply -o out.json --max-points 10", "limit is 10"),
    ],
)
def test_invalid_arguments_are_reported(run, arguments, message):
    write_cloud("a.ply")
    Path("empty").mkdir()
    assert message in run(f"segment {arguments}", fails=True)
    assert list_outputs(".") == ["a.ply"]


def test_invalid_file_does_not_abort_batch(run):
    for name in ("log/a.bin", "log/c.bin", "log/c.pcd", "log/day2/a.npy"):
        write_cloud(name)
    Path("log/b.bin").write_bytes(POINTS.tobytes()[:-4])
    output = run("segment log -o out", fails=True)
    assert "log/b.bin" in output and "truncated" in output and "4 labelled, 1 failed" in output
    assert list_outputs("out") == ["a.json", "c.bin.json", "c.pcd.json", "day2/a.json"]


def test_second_run_resumes_and_preserves_edits(run):
    for name in "abcd":
        write_cloud(f"log/{name}.bin")
    command = "segment log -o out --output label"
    run(command)
    original_mtime_ns = Path("out/a.label").stat().st_mtime_ns
    Path("out/b.label").unlink()
    Path("out/c.label").write_bytes(b"corrected")
    write_cloud("log/d.bin", POINTS[:100])
    with Path("out/.echosweep-ledger.jsonl").open("a") as journal:
        journal.write('\n{"format_version": 1, "outp')
    assert "1 up to date, 2 labelled, 1 edited and kept" in run(command)
    assert Path("out/d.label").stat().st_size == 400

    assert "other settings" in run(f"{command} --votes 7", fails=True)
    write_cloud("other/a.bin", POINTS[:50])
    assert "another input" in run("segment other -o out --output label", fails=True)
    assert Path("out/a.label").stat().st_mtime_ns == original_mtime_ns
    assert Path("out/c.label").read_bytes() == b"corrected"
    assert "3 up to date, 1 labelled" in run(f"{command} --overwrite")
    assert Path("out/c.label").read_bytes() == Path("out/a.label").read_bytes()


def test_outputs_in_input_directory(run):
    write_cloud("log/a.bin")
    write_cloud("log/b.bin")
    Path("log/b.json").write_text("mine")
    assert "not written by an earlier run" in run("segment log -o log", fails=True)
    assert Path("log/b.json").read_text() == "mine"
    run("segment log -o log --output ply")
    assert "log: 2 up to date\n" in run("segment log -o log --output ply")


def test_previous_outputs_are_not_inputs(run):
    write_cloud("log/a.bin")
    run("segment log -o log/first --output ply")
    run("segment log -o log/second")
    assert list_outputs("log/second") == ["a.json"]
    assert "1 labelled" in run("segment log/first -o again")


def test_symlink_cannot_overwrite_input(run):
    original_bytes = write_cloud("log/day/a.ply").read_bytes()
    Path("out").mkdir()
    Path("out/day").symlink_to("../log/day")
    assert "replace an input" in run("segment log -o out --output ply --overwrite", fails=True)
    assert Path("log/day/a.ply").read_bytes() == original_bytes


def test_unreadable_directory_does_not_abort_batch(run, monkeypatch):
    write_cloud("disk/a.bin")
    Path("disk/lost+found").mkdir()

    def scan_directory(path, original_scandir=os.scandir):  # Root ignores file modes.
        if str(path).endswith("lost+found"):
            raise PermissionError(13, "Permission denied", path)
        return original_scandir(path)

    monkeypatch.setattr(os, "scandir", scan_directory)
    output = run("segment disk -o out", fails=True)
    assert "lost+found" in output and "1 failed, 1 labelled" in output


def test_kitti_predictions_use_standard_layout(run):
    write_cloud("kitti/sequences/08/velodyne/000000.bin")
    write_cloud("kitti/sequences/08/voxels/000000.bin")
    write_cloud("kitti/sequences/08/calib/000000.txt")
    Path("kitti/sequences/08/timestamps_end.txt").write_text("2011-09-26 13:02:25.9\n")
    Path("kitti/sequences/08/poses.txt").write_text("1 0 0 0 0 1 0 0 0 0 1 0\n")
    run("segment kitti -o out --output label")
    assert list_outputs("out") == ["sequences/08/predictions/000000.label"]


def test_inspect_reports_intensity_and_extent(run):
    write_cloud("scan.pcd", POINTS * np.array([1, 1, 1, 255], "f4"))
    assert "divided by 255" in run("inspect scan.pcd")
    report = json.loads(run("inspect scan.pcd --json --intensity-field none"))
    assert report["against_training_data"]["points"]["cloud"] == report["points"] == len(POINTS)
    assert report["intensity"]["field"] is None
    assert report["extent_m"] == pytest.approx(np.ptp(POINTS[:, :3], axis=0), abs=1e-3)


def test_progress_without_terminal_prints_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_S", 0)
    assert list(progress.track_progress("ab", "[b]Scans", 2)) == ["a", "b"]
    captured = capsys.readouterr()
    assert captured.out == "" and captured.err.startswith("[b]Scans: 50%")


def test_directory_shares_one_estimated_frame(run):
    Path("camera").mkdir()
    rotated = simulate_sweep(0, 32, 512).points[:, [1, 2, 0, 3]] * (1000, 1000, 1000, 1)
    for name, points in ("a", rotated), ("b", rotated[1::2]), ("sparse", rotated[::100]):
        np.save(f"camera/{name}.npy", points)
    run("segment camera -o out --output json")
    for path in Path("out").glob("[!.]*"):
        metadata = json.loads(path.read_text())["input"]
        assert (metadata["up"], metadata["units"]) == ("y", "mm")
    assert len(list_outputs("out")) == 3
