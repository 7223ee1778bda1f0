"""Writing of labelled clouds and their transforms as a ROS 2 bag in one MCAP file."""

from typing import Any, BinaryIO

import numpy as np
from mcap.writer import Writer
from rosbags.typesys import Stores, get_typestore

from models.clouds.io.bags.messages import (
    MAX_FLOAT32_COORDINATE_M,
    POINT_CLOUD_TYPE,
    ROS_DTYPES,
    TF_TYPE,
    Record,
    decode_transforms,
    get_frame_id,
    get_stamp_ns,
)
from models.clouds.io.columns import flatten_fields, prepare_binary_fields, split_wide_integers
from models.clouds.labelled_cloud import LabelledCloud
from models.clouds.point_cloud import Fields, build_fields, pack_records

_DATATYPES = {dtype: datatype for datatype, dtype in ROS_DTYPES.items()}
_INFINITE_DURATION = "{sec: 9223372036, nsec: 854775807}"
# tf2 listens to /tf_static with reliable (1), transient-local (1) quality of service.
_STATIC_QOS_PROFILES = (
    f"- {{history: 1, depth: 100, reliability: 1, durability: 1, deadline: {_INFINITE_DURATION}, "
    f"lifespan: {_INFINITE_DURATION}, liveliness: 1, "
    f"liveliness_lease_duration: {_INFINITE_DURATION}, avoid_ros_namespace_conventions: false}}"
)


class LabelledBagWriter:
    """Writes CDR messages with their definitions. Call `finish_file` after the last one."""

    def __init__(self, stream: BinaryIO) -> None:
        self._typestore: Any = get_typestore(Stores.ROS2_HUMBLE)
        self._writer = Writer(stream)
        self._writer.start(profile="ros2", library="echosweep")
        self._channel_ids: dict[str, int] = {}

    def write_cloud(self, record: Record, result: LabelledCloud) -> None:
        """Write `result` as a `PointCloud2` with the topic, times and frame of `record`."""
        points = pack_records(_build_message_fields(result))
        fields = [
            self._make_message("sensor_msgs/msg/PointField", name, offset, _DATATYPES[t.str[1:]], 1)
            for name, (t, offset, *_) in (points.dtype.fields or {}).items()
        ]
        height = getattr(record.message, "height", 1) if len(points) else 1
        width = len(points) // height
        message = self._make_message(
            POINT_CLOUD_TYPE,
            header=self._make_header(get_stamp_ns(record.message), get_frame_id(record.message)),
            height=height,
            width=width,
            fields=fields,
            is_bigendian=False,
            point_step=points.itemsize,
            row_step=width * points.itemsize,
            data=points.view(np.uint8),
            is_dense=all(bool(np.isfinite(points[axis]).all()) for axis in "xyz"),
        )
        self._write_message(record.topic, record.log_time_ns, message)

    def write_transforms(self, record: Record) -> None:
        """Write the transforms of `record` as a `TFMessage` on /tf or /tf_static."""
        stamped_transforms = []
        for time_ns, parent_frame, child_frame, pose in decode_transforms(record):
            transform = self._make_message(
                "geometry_msgs/msg/Transform",
                self._make_message("geometry_msgs/msg/Vector3", *pose[:3]),
                self._make_message("geometry_msgs/msg/Quaternion", *pose[3:]),
            )
            header = self._make_header(time_ns, parent_frame)
            stamped_transforms.append(
                self._make_message(
                    "geometry_msgs/msg/TransformStamped", header, child_frame, transform
                )
            )
        topic = "/tf_static" if record.topic.endswith("tf_static") else "/tf"
        message = self._make_message(TF_TYPE, stamped_transforms)
        self._write_message(topic, record.log_time_ns, message)

    def finish_file(self) -> None:
        self._writer.finish()

    def _make_message(self, type_name: str, *values: Any, **named_values: Any) -> Any:
        return self._typestore.types[type_name](*values, **named_values)

    def _make_header(self, time_ns: int, frame_id: str) -> Any:
        stamp = self._make_message("builtin_interfaces/msg/Time", *divmod(time_ns, 10**9))
        return self._make_message("std_msgs/msg/Header", stamp, frame_id)

    def _write_message(self, topic: str, time_ns: int, message: Any) -> None:
        type_name = message.__msgtype__
        if topic not in self._channel_ids:
            definition, _ = self._typestore.generate_msgdef(type_name, ros_version=2)
            schema_id = self._writer.register_schema(type_name, "ros2msg", definition.encode())
            metadata = {"offered_qos_profiles": _STATIC_QOS_PROFILES * (topic == "/tf_static")}
            self._channel_ids[topic] = self._writer.register_channel(
                topic, "cdr", schema_id, metadata
            )
        payload = bytes(self._typestore.serialize_cdr(message, type_name))
        self._writer.add_message(self._channel_ids[topic], time_ns, payload, time_ns)


def _build_message_fields(result: LabelledCloud) -> Fields:
    fields = result.build_output_fields(result.build_packed_colour_field())
    fields = prepare_binary_fields(fields, result.cloud.get_axis_names(), result.warnings)
    # RViz requires float32 coordinates, but georeferenced ones keep their precision.
    if not any(
        (abs(fields[axis].astype(float)) > MAX_FLOAT32_COORDINATE_M).any() for axis in "xyz"
    ):
        fields |= {axis: fields[axis].astype(np.float32) for axis in "xyz"}
    # The PointField of ROS 2 Humble has no 64-bit integers.
    return build_fields(
        [
            column
            for name, values in flatten_fields(fields).items()
            for column in split_wide_integers(name, values).items()
        ]
    )
