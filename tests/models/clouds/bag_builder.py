"""Small bags, written with the rosbags and mcap libraries."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
from mcap.writer import Writer
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from tests.models.clouds.samples import make_street_points

POINTS = make_street_points()[::8][:400]
START_TIME_S = 1_700_000_000
TF_MESSAGE_TYPE = "tf2_msgs/msg/TFMessage"


class BagBuilder:
    def __init__(self, is_ros1):
        self.is_ros1, self.entries = is_ros1, []
        self.typestore = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
        if is_ros1:
            self.typestore.register(
                get_types_from_msg("geometry_msgs/TransformStamped[] transforms", TF_MESSAGE_TYPE)
            )

    def make_message(self, name, *values):
        return self.typestore.types[name.replace("/", "/msg/")](*values)

    def make_header(self, time_ds, frame):
        stamp = self.make_message(
            "builtin_interfaces/Time", START_TIME_S + time_ds // 10, time_ds % 10 * 10**8
        )
        return self.make_message("std_msgs/Header", *[0] * self.is_ros1, stamp, frame)

    def add_cloud(self, time_ds, points=POINTS, topic="/points", removed_bytes=0):
        """Add a cloud of two rows, with row padding, point padding and uint8 intensity."""
        layout = {"names": ["x", "y", "z", "intensity"], "formats": ["f4"] * 3 + ["u1"]}
        rows = np.zeros((2, 201), layout | {"offsets": [0, 4, 8, 16], "itemsize": 24})
        for name, values in zip("xyz", points.T, strict=False):
            rows[name][:, :200] = values.reshape(2, 200)
        rows["intensity"][:, :200] = np.rint(points[:, 3] * 255).reshape(2, 200)
        field_specs = [("x", 0, 7), ("y", 4, 7), ("z", 8, 7), ("intensity", 16, 2)]
        fields = [self.make_message("sensor_msgs/PointField", *field, 1) for field in field_specs]
        data = rows.view("u1").ravel()[removed_bytes:]
        values = (
            self.make_header(time_ds, "lidar"),
            2,
            200,
            fields,
            False,
            24,
            201 * 24,
            data,
            False,
        )
        self.entries.append((topic, self.make_message("sensor_msgs/PointCloud2", *values)))

    def add_odometry(self, time_ds, x):
        rotation = self.make_message("geometry_msgs/Quaternion", 0, 0, 0, 1)
        pose = self.make_message(
            "geometry_msgs/Pose", self.make_message("geometry_msgs/Point", x, 0, 0), rotation
        )
        zero_twist = self.make_message(
            "geometry_msgs/Twist", *[self.make_message("geometry_msgs/Vector3", 0, 0, 0)] * 2
        )
        message = self.make_message(
            "nav_msgs/Odometry",
            self.make_header(time_ds, "map"),
            "base",
            self.make_message("geometry_msgs/PoseWithCovariance", pose, np.zeros(36)),
            self.make_message("geometry_msgs/TwistWithCovariance", zero_twist, np.zeros(36)),
        )
        self.entries.append(("/odom", message))

    def add_transform(self, parent, child, translation, quaternion=(0, 0, 0, 1), time_ds=None):
        """Add a transform to /tf at `time_ds`, or by default to /tf_static."""
        transform = self.make_message(
            "geometry_msgs/Transform",
            self.make_message("geometry_msgs/Vector3", *translation),
            self.make_message("geometry_msgs/Quaternion", *quaternion),
        )
        header = self.make_header(time_ds or 0, parent)
        stamped = self.make_message("geometry_msgs/TransformStamped", header, child, transform)
        topic = "/tf_static" if time_ds is None else "/tf"
        self.entries.append((topic, self.make_message("tf2_msgs/TFMessage", [stamped])))

    def write_ros1_mcap(self, path, is_chunked=True):
        with Path(path).open("wb") as file:
            writer, channel_ids = Writer(file, use_chunking=is_chunked), {}
            writer.start(profile="ros1")
            for index, (topic, message) in enumerate(self.entries):
                name = message.__msgtype__
                if topic not in channel_ids:
                    definition = self.typestore.generate_msgdef(name)[0].encode()
                    schema_id = writer.register_schema(
                        name.replace("/msg", ""), "ros1msg", definition
                    )
                    channel_ids[topic] = writer.register_channel(topic, "ros1", schema_id)
                time_ns, payload = (
                    START_TIME_S * 10**9 + index,
                    self.typestore.serialize_ros1(message, name),
                )
                writer.add_message(channel_ids[topic], time_ns, bytes(payload), time_ns)
            writer.finish()

    def write_humble_bag(self, path):
        """Write a `.db3` bag without message definitions, as ROS 2 Humble does."""
        self.write_bag(path)
        with closing(sqlite3.connect(f"{path}/{Path(path).name}.db3")) as database:
            database.executescript(
                "DROP TABLE message_definitions; UPDATE schema SET schema_version = 3;"
                "ALTER TABLE topics DROP COLUMN type_description_hash;"
            )

    def write_bag(self, path, plugin="SQLITE3"):
        if self.is_ros1:
            writer, serialise = rosbag1.Writer(path), self.typestore.serialize_ros1
        else:
            writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[plugin])
            serialise = self.typestore.serialize_cdr
        with writer:
            connections = {}
            for index, (topic, message) in enumerate(self.entries):
                message_type = message.__msgtype__
                if topic not in connections:
                    connections[topic] = writer.add_connection(
                        topic, message_type, typestore=self.typestore
                    )
                writer.write(
                    connections[topic],
                    START_TIME_S * 10**9 + index,
                    serialise(message, message_type),
                )
