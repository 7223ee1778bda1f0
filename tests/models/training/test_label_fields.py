"""Training and evaluation on clouds that store their labels in a field."""

import shutil

import laspy
import numpy as np
import pytest

from models.datasets.synthetic.street import simulate_drive
from models.errors import InputError
from models.js3c.serialisation.manifest import STARTER_DIRECTORY
from models.sparse.backends.cpu.engine import CpuEngine
from models.training.run import TrainingRequest, TrainingRun
from tests.models.training.runs import TINY_SETTINGS, create_run, finish_run, parse_scores


def write_ply(path, points, labels):
    """Write a cloud as CloudCompare does, with float scalar fields."""
    names = ("x", "y", "z", "scalar_intensity", "scalar_label")
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(points)}\n"
    header += "".join(f"property float {name}\n" for name in names) + "end_header\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header.encode() + np.column_stack([points, labels]).astype("<f4").tobytes())


@pytest.fixture
def sweep(dataset):
    points = np.fromfile(dataset / "sequences/00/velodyne/000000.bin", "<f4").reshape(-1, 4)
    return points, np.fromfile(dataset / "sequences/00/labels/000000.label", "<u4") & 0xFFFF


def test_corrected_output_of_segment_fine_tunes_the_model(dataset, tmp_path, run):
    (tmp_path / "clouds").mkdir()
    scan = dataset / "sequences/00/velodyne/000000.bin"
    run(f"segment {scan} -o clouds/a.las --votes 1")
    cloud = laspy.read(tmp_path / "clouds/a.las")
    is_edited = np.asarray(cloud.z) < -1.5
    original_fraction = (cloud["label"][is_edited] == 44).mean()  # The scene has no parking.
    cloud["label"] = np.where(is_edited, 44, cloud["label"])
    cloud.write(tmp_path / "clouds/a.las")

    flags = "--label-field label --from starter --steps 30 --set batch=1 --set learning_rate=0.01"
    for name in ("paste", "mix", "drop_beams", "thin", "drop_intensity", "look_higher"):
        flags += f" --set augmentation.{name}=0"
    run(f"train clouds -o run {flags} --set sector_deg=360")
    run("export run -o model --compact")
    run(f"segment {scan} -o result.label --model model --votes 1")
    result = np.fromfile(tmp_path / "result.label", "<u4")
    assert (result[is_edited] == 44).mean() > original_fraction + 0.15
    output = run("evaluate clouds --model run --split train --votes 1 --json")
    assert parse_scores(output)["segmentation"]["classes"]["parking"]["count"] == is_edited.sum()


def test_float_fields_are_read_and_invalid_values_are_rejected(sweep, tmp_path):
    points, labels = sweep
    write_ply(tmp_path / "clouds/a.ply", points, np.where(labels == 40, np.nan, labels))
    training_run = create_run(tmp_path / "clouds", tmp_path / "run", label_field="label")
    assert training_run.sampler.statistics.label_counts.sum() == (labels != 40).sum()
    with pytest.raises(InputError, match=r"a\.ply: label_field is 'class'.*scalar_label"):
        create_run(tmp_path / "clouds", tmp_path / "run", label_field="class")
    with pytest.raises(InputError, match="--label-field"):
        create_run(tmp_path / "clouds", tmp_path / "run")
    write_ply(tmp_path / "clouds/b.ply", points, labels + 0.5)
    with pytest.raises(InputError, match=r"b\.ply.*integer ids, not \d+\.5"):
        create_run(tmp_path / "clouds", tmp_path / "run", label_field="label")


def test_a_georeferenced_map_with_asprs_codes_is_tiled(tmp_path, run):
    sweeps = list(simulate_drive(4, 0, 16, 360, step=50))
    xyz = np.vstack([s.points[:, :3] @ s.pose[:3, :3].T + s.pose[:3, 3] for s in sweeps])
    raw_ids = np.concatenate([s.labels & 0xFFFF for s in sweeps])
    cloud = laspy.create(point_format=6)
    cloud.header.offsets, cloud.header.scales = [450_000, 5_400_000, 0], [0.001] * 3
    cloud.x, cloud.y, cloud.z = (xyz + np.array([450_000, 5_400_000, 300])).T
    codes = np.select([raw_ids == 40, raw_ids == 50, raw_ids == 70], [11, 6, 5], 1)
    cloud.classification = codes.astype("u1")
    (tmp_path / "maps").mkdir()
    cloud.write(tmp_path / "maps/street.las")

    training_run = create_run(tmp_path / "maps", tmp_path / "run", label_field="classification")
    pool = training_run.sampler.pool
    scans = [pool.load_scan(index) for index in range(len(pool.frames))]
    assert len(scans) >= 4 and max(np.abs(scan.xyz).max() for scan in scans) < 50
    assert sum((scan.label >= 0).sum() for scan in scans) > 0.95 * (codes != 1).sum()
    assert len(finish_run(training_run)) == 4
    scores = parse_scores(run("evaluate maps --model run --split train --json"))["segmentation"]
    assert scores["classes"]["road"]["count"] == (codes == 11).sum()


def test_a_label_file_that_contradicts_the_field_is_reported(dataset, sweep, tmp_path):
    points, labels = sweep
    shutil.copytree(dataset / "sequences/00/labels", tmp_path / "data/labels")
    for field_labels, is_stale in ((labels, False), (np.full_like(labels, 40), True)):
        write_ply(tmp_path / "data/velodyne/000000.ply", points, field_labels)
        messages = create_run(tmp_path / "data", tmp_path / "run").messages
        assert any("pass --label-field label" in message for message in messages) == is_stale


def test_self_training_accepts_a_plain_directory(dataset, sweep, tmp_path):
    write_ply(tmp_path / "unlabelled/a.ply", *sweep)
    settings = {"steps": 1, "batch": TINY_SETTINGS["batch"], "val": "none"}
    request = TrainingRequest(
        [dataset], tmp_path / "run", settings, STARTER_DIRECTORY, None, [tmp_path / "unlabelled"]
    )
    pool = TrainingRun(request, CpuEngine("fp32")).sampler.pool
    assert pool.probabilities[-1] == 0.5 and (pool.load_scan(6).label == -1).all()
