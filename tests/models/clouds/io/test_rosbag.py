import base64
import json
from pathlib import Path

import numpy as np
import pytest
from foxglove_schemas_protobuf.FrameTransform_pb2 import FrameTransform
from foxglove_schemas_protobuf.PointCloud_pb2 import PointCloud as FoxglovePointCloud
from mcap.reader import make_reader
from mcap.writer import Writer
from mcap_protobuf.writer import Writer as ProtobufWriter
from mcap_ros2.decoder import DecoderFactory
from rosbags.typesys import get_types_from_msg
from scipy.spatial.transform import Rotation

from models.clouds.io.rosbag import open_bag
from models.clouds.options import CloudLimits
from models.datasets.semantic_kitti import find_frames, read_poses
from tests.models.clouds.bag_builder import POINTS, START_TIME_S, BagBuilder

SEQUENCE_DIRECTORY = Path("out/sequences/00")
LEFT_FACING = (0, 0, 0.5**0.5, 0.5**0.5)
PITCH = Rotation.from_euler("y", 20, degrees=True)
PITCHED_POINTS = np.column_stack([PITCH.inv().apply(POINTS[:, :3]), POINTS[:, 3]]).astype("f4")
FOXGLOVE_FIELDS = [
    {"name": name, "offset": 4 * index, "type": 7}
    for index, name in enumerate(("x", "y", "z", "intensity"))
]


def read_scan(index=0):
    return np.fromfile(SEQUENCE_DIRECTORY / f"velodyne/{index:06d}.bin", "f4").reshape(-1, 4)


def read_translations():
    return np.loadtxt(SEQUENCE_DIRECTORY / "poses.txt").reshape(-1, 3, 4)[:, :, 3]


def decode_first_cloud(path):
    with open_bag(path) as bag:
        _, message = next(bag.iter_messages(bag.select_topic(None)))
        return bag.decode_cloud(message, CloudLimits())


@pytest.mark.parametrize("bag_path", ["drive.bag", "drive", "drive/drive.db3", "drive/drive.mcap"])
def test_bag_is_converted_to_kitti_sequence(run, bag_path):
    bag, dim_points = BagBuilder(bag_path == "drive.bag"), POINTS * np.array([1, 1, 1, 0.2], "f4")
    dim_points[7, 0] = np.nan
    bag.add_cloud(1)
    bag.add_cloud(3, dim_points)
    bag.add_odometry(0, 0)
    bag.add_odometry(4, 2)
    bag.add_transform("base", "lidar", (1, 0, 2), LEFT_FACING)
    bag.write_bag(bag_path.split("/")[0], "MCAP" if bag_path.endswith("mcap") else "SQLITE3")
    run(f"segment {bag_path} -o out" + " --pose-topic odom" * (bag_path != "drive"))

    scan = np.fromfile(SEQUENCE_DIRECTORY / "velodyne/000001.bin", "f4").reshape(-1, 4)
    labels = np.fromfile(SEQUENCE_DIRECTORY / "labels/000001.label", "u4")
    dim_points[7] = 0
    np.testing.assert_allclose(scan, dim_points, atol=0.003)  # The first sweep sets the scale.
    assert np.flatnonzero(labels == 0).tolist() == [7]
    assert (
        SEQUENCE_DIRECTORY / "times.txt"
    ).read_text() == f"{START_TIME_S}.100000000\n{START_TIME_S}.300000000\n"
    poses = np.loadtxt(SEQUENCE_DIRECTORY / "poses.txt").reshape(2, 3, 4)
    np.testing.assert_allclose(poses[:, :, 3], [[0, 0, 0], [0, -1, 0]], atol=1e-6)
    frames = find_frames([Path("out")])  # Training uses the same discovery.
    assert all(frame.label_path for frame in frames)
    np.testing.assert_allclose(read_poses(frames)[:, :3], poses)


def test_topic_selection_resume_and_corrupt_message(run):
    bag = BagBuilder(is_ros1=True)
    for time_ds, removed_bytes in enumerate((0, 500, 0)):
        bag.add_cloud(time_ds, removed_bytes=removed_bytes)
    bag.add_cloud(0, topic="/rear")
    bag.write_bag("drive.bag")
    assert "'/points', '/rear'" in run("segment drive.bag -o out", fails=True)
    assert json.loads(run("inspect drive.bag --json"))["messages"] == {"/points": 3, "/rear": 1}
    assert json.loads(run("inspect drive.bag --json --topic rear"))["points"] == 400

    command = "segment drive.bag -o out --topic /points"
    assert "message 1: the header declares 400 points" in run(command, fails=True)
    sizes = [path.stat().st_size for path in sorted(SEQUENCE_DIRECTORY.glob("labels/*"))]
    assert sizes == [1600, 0, 1600] and len(np.loadtxt(SEQUENCE_DIRECTORY / "poses.txt")) == 3
    (SEQUENCE_DIRECTORY / "labels/000000.label").write_bytes(b"corrected")
    assert "1 edited and kept, 1 failed, 2 up to date" in run(command, fails=True)
    run("segment drive.bag -o out --topic /rear")
    assert Path("out/sequences/01/labels/000000.label").exists()
    assert (SEQUENCE_DIRECTORY / "labels/000000.label").read_bytes() == b"corrected"


@pytest.mark.parametrize("is_ros1", [True, False])
def test_livox_custom_message_is_decoded(run, is_ros1):
    bag, package = BagBuilder(is_ros1), "livox_ros_driver" + "2" * (not is_ros1)
    definitions = {
        "CustomPoint": "uint32 offset_time,float32 x,float32 y,float32 z,uint8 reflectivity,"
        "uint8 tag,uint8 line",
        "CustomMsg": "std_msgs/Header header,uint64 timebase,uint32 point_num,uint8 lidar_id,"
        "uint8[3] rsvd,CustomPoint[] points",
    }
    for name, text in definitions.items():
        bag.typestore.register(get_types_from_msg(text.replace(",", "\n"), f"{package}/msg/{name}"))
    points = [
        bag.make_message(f"{package}/CustomPoint", 0, *point[:3], round(point[3] * 255), 0, 0)
        for point in POINTS
    ]
    values = (bag.make_header(0, "livox"), 0, len(points), 0, np.zeros(3, "u1"), points)
    bag.entries.append(("/livox/lidar", bag.make_message(f"{package}/CustomMsg", *values)))
    path = "drive.bag" if is_ros1 else "drive"
    (bag.write_bag if is_ros1 else bag.write_humble_bag)(path)
    run(f"segment {path} -o out")
    np.testing.assert_allclose(read_scan(), POINTS, atol=0.003)


def test_georeferenced_clouds_are_rejected(run):
    bag = BagBuilder(is_ros1=True)
    bag.add_cloud(0, POINTS + np.array([4e5, 5e6, 0, 0]))
    bag.write_bag("drive.bag")
    assert "sensor's frame" in run("segment drive.bag -o out", fails=True)


def test_truncated_bag_is_rejected(run):
    bag = BagBuilder(is_ros1=True)
    bag.add_cloud(0)
    bag.write_bag("drive.bag")
    Path("drive.bag").write_bytes(Path("drive.bag").read_bytes()[:8000])
    assert "truncated" in run("segment drive.bag -o out", fails=True)


@pytest.mark.parametrize("option", ["", " --pose-topic /tf"])
def test_tf_provides_poses_and_mounting(run, option):
    bag = BagBuilder(is_ros1=False)
    bag.add_transform("base_link", "mast", (1, 0, 1))
    bag.add_transform("mast", "lidar", (0, 0, 1), PITCH.as_quat())
    for time_ds in (0, 4):
        bag.add_transform("map", "odom", (7, time_ds / 4, 0), time_ds=time_ds)
        bag.add_transform("odom", "base_link", (0, time_ds, 0), LEFT_FACING, time_ds)
    bag.add_cloud(1, PITCHED_POINTS)
    bag.add_cloud(3, PITCHED_POINTS)
    bag.write_bag("drive")
    run(f"segment drive -o out{option}")
    np.testing.assert_allclose(read_scan(1), POINTS, atol=0.003)
    np.testing.assert_allclose(read_translations(), [[0, 0, 0], [2.5, 0, 0]], atol=1e-5)


@pytest.mark.parametrize(
    ("transforms", "is_declared"),
    [
        ([("/base_link", "/lidar", (0, 0, 1), PITCH.as_quat())], True),
        ([("base_link", "lidar", (0, 0, 1), PITCH.as_quat(), time) for time in (0, 1)], True),
        ([("map", "lidar", (time, 0, 0), PITCH.as_quat(), time) for time in (0, 1)], True),
        ([("odom", "lidar", (time, 0, 0), (0, 0, 0, 1), time) for time in (0, 1)], False),
        ([("imu", "lidar", (0, 0, 1), PITCH.as_quat())], False),
        ([("base_link", "lidar", (0, 0, 0))], False),
        ([("base_link", "lidar", (0, 0, 1), (np.nan, 0, 0, 1))], False),
        ([("a", "lidar", (0, 0, 1)), ("lidar", "a", (0, 0, -1))], False),
    ],
    ids=["static", "repeated", "pose", "odometry", "unknown", "placeholder", "NaN", "cycle"],
)
def test_vertical_is_declared_only_by_level_frames(tmp_path, transforms, is_declared):
    bag = BagBuilder(is_ros1=True)
    bag.add_cloud(0)
    for transform in transforms:
        bag.add_transform(*transform)
    bag.write_bag(tmp_path / "drive.bag")
    expected = pytest.approx(PITCH.inv().apply([0, 0, 1]), abs=1e-6) if is_declared else None
    assert decode_first_cloud(tmp_path / "drive.bag").declared_up == expected


@pytest.mark.parametrize("is_chunked", [True, False])
def test_mcap_with_ros1_profile(run, is_chunked):
    bag = BagBuilder(is_ros1=True)
    for time_ds in (0, 2):
        bag.add_cloud(time_ds)
        bag.add_transform("odom", "lidar", (time_ds, 0, 0), time_ds=time_ds)
    bag.write_ros1_mcap("drive.mcap", is_chunked)
    run("segment drive.mcap -o out")
    np.testing.assert_allclose(read_scan(1), POINTS, atol=0.003)
    np.testing.assert_allclose(read_translations(), [[0, 0, 0], [2, 0, 0]])


def test_foxglove_protobuf_cloud_with_pose_and_transform(run):
    with Path("drive.mcap").open("wb") as file, ProtobufWriter(file) as writer:
        rotation = dict(zip("xyzw", PITCH.as_quat(), strict=True))
        mounting = FrameTransform(
            parent_frame_id="base_link", child_frame_id="lidar", rotation=rotation
        )
        writer.write_message("/transforms", mounting, 1, 1)
        cloud = FoxglovePointCloud(
            timestamp={"seconds": START_TIME_S, "nanos": 5},
            frame_id="lidar",
            pose={"position": {"x": 2}},
            point_stride=16,
            fields=FOXGLOVE_FIELDS,
            data=(PITCHED_POINTS - np.array([2, 0, 0, 0], "f4")).tobytes(),
        )
        writer.write_message("/points", cloud, 2, 2)
    run("segment drive.mcap -o out")
    np.testing.assert_allclose(read_scan(), POINTS, atol=0.003)
    assert (SEQUENCE_DIRECTORY / "times.txt").read_text() == f"{START_TIME_S}.000000005\n"


def test_foxglove_json_is_read_and_flatbuffer_is_reported(run):
    zeros = dict.fromkeys("xyz", 0)
    document = {
        "timestamp": {"sec": START_TIME_S, "nsec": 0},
        "frame_id": "lidar",
        "pose": {"position": zeros, "orientation": zeros | {"w": 1}},
        "point_stride": 16,
        "fields": FOXGLOVE_FIELDS,
        "data": base64.b64encode(POINTS.tobytes()).decode(),
    }
    with Path("drive.mcap").open("wb") as file:
        writer = Writer(file)
        writer.start()
        for encoding in ("json", "flatbuffer"):
            schema_id = writer.register_schema("foxglove.PointCloud", encoding, b"{}")
            channel_id = writer.register_channel(f"/{encoding}", encoding, schema_id)
            writer.add_message(channel_id, 1, json.dumps(document).encode(), 1)
        writer.finish()
    run("segment drive.mcap -o out --topic json")
    np.testing.assert_allclose(read_scan(), POINTS, atol=1e-6)
    output = run("segment drive.mcap -o out --topic flatbuffer", fails=True)
    assert "unsupported encoding 'flatbuffer'" in output


def test_mcap_output_has_labelled_clouds_and_transforms(run):
    bag = BagBuilder(is_ros1=True)
    bag.add_transform("base_link", "lidar", (0, 0, 2), PITCH.as_quat())
    for time_ds, removed_bytes in enumerate((0, 500, 0)):
        bag.add_cloud(time_ds, PITCHED_POINTS, removed_bytes=removed_bytes)
    bag.write_bag("drive.bag")
    run("segment drive.bag -o out", fails=True)
    assert "2 labelled, 1 failed" in run("segment drive.bag -o labelled.mcap", fails=True)

    with Path("labelled.mcap").open("rb") as file:  # This decoder does not use rosbags.
        reader = make_reader(file, validate_crcs=True, decoder_factories=[DecoderFactory()])
        assert reader.get_header().profile == "ros2"
        transforms, _, cloud = (entry.decoded_message for entry in reader.iter_decoded_messages())
    assert transforms.transforms[0].transform.translation.z == 2
    assert (cloud.header.frame_id, cloud.header.stamp.nanosec) == ("lidar", 2 * 10**8)
    assert (cloud.height, cloud.width) == (2, 200)
    dtypes = {2: "u1", 6: "u4", 7: "f4"}
    fields = {
        field.name: np.ndarray(
            400, dtypes[field.datatype], cloud.data, field.offset, cloud.point_step
        )
        for field in cloud.fields
    }
    assert list(fields) == ["x", "y", "z", "intensity", "label", "confidence", "rgb"]
    np.testing.assert_array_equal(fields["z"], PITCHED_POINTS[:, 2])
    expected_labels = np.fromfile(SEQUENCE_DIRECTORY / "labels/000002.label", "u4")
    np.testing.assert_array_equal(fields["label"], expected_labels)


def test_mcap_output_is_validated_and_protected(run):
    bag = BagBuilder(is_ros1=True)
    bag.add_cloud(0)
    bag.write_bag("drive.bag")
    POINTS.tofile("scan.bin")
    Path("other.mcap").write_bytes(b"recording")
    assert "requires one bag" in run("segment scan.bin -o out.mcap", fails=True)
    assert "--overwrite" in run("segment drive.bag -o other.mcap", fails=True)
    assert Path("other.mcap").read_bytes() == b"recording"
    run("segment drive.bag -o out --output mcap")
    assert "label" in decode_first_cloud(Path("out/drive.mcap")).fields
