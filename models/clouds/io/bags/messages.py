"""Decoding of the ROS, Livox and Foxglove messages that hold clouds and transforms."""

import base64
from typing import Any, NamedTuple

import numpy as np

from models.array_types import Array, DType
from models.clouds.io.size_checks import check_declared_size
from models.clouds.options import CloudLimits
from models.clouds.point_cloud import Fields, PointCloud, build_fields
from models.errors import InputError

MAX_FLOAT32_COORDINATE_M = 2**17  # Above this, the spacing of float32 values exceeds 1 cm.
LIVOX_PACKAGES = ("livox_ros_driver", "livox_ros_driver2", "livox_interfaces")
POINT_CLOUD_TYPE = "sensor_msgs/msg/PointCloud2"
CLOUD_TYPES = (
    POINT_CLOUD_TYPE,
    *(f"{package}/msg/CustomMsg" for package in LIVOX_PACKAGES),
    "foxglove.PointCloud",
    "foxglove_msgs/msg/PointCloud",
)
TF_TYPE = "tf2_msgs/msg/TFMessage"
ROS_TF_TYPES = (TF_TYPE, "tf/msg/tfMessage")
FOXGLOVE_TF_TYPES = tuple(
    prefix + name
    for prefix in ("foxglove.", "foxglove_msgs/msg/")
    for name in ("FrameTransform", "FrameTransforms")
)
ODOMETRY_TYPE = "nav_msgs/msg/Odometry"
POSE_TYPES = (
    ODOMETRY_TYPE,
    "geometry_msgs/msg/PoseStamped",
    "geometry_msgs/msg/PoseWithCovarianceStamped",
    *ROS_TF_TYPES,
    *FOXGLOVE_TF_TYPES,
)
# The two specifications number the signed and unsigned types in opposite order.
ROS_DTYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8"), 1))
_FOXGLOVE_DTYPES = dict(enumerate(("u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"), 1))
_LIVOX_DTYPES = {
    **dict.fromkeys(("x", "y", "z", "reflectivity"), "f4"),
    **{"offset_time": "u4", "tag": "u1", "line": "u1"},
}

type Pose = tuple[float, ...]  # The translation x, y, z, and the quaternion x, y, z, w.


class Record(NamedTuple):
    topic: str
    log_time_ns: int  # When the bag recorded the message.
    message: Any


class Transform(NamedTuple):
    """The pose of `child_frame` in `parent_frame`."""

    time_ns: int
    parent_frame: str
    child_frame: str
    pose: Pose


def get_stamp_ns(message: Any) -> int:
    """Return the timestamp in `message`, which is 0 if it is unset."""
    stamp = message.header.stamp if hasattr(message, "header") else message.timestamp
    if hasattr(stamp, "nanos"):  # Protobuf
        return int(stamp.seconds * 10**9 + stamp.nanos)
    return int(stamp.sec * 10**9 + (stamp.nsec if hasattr(stamp, "nsec") else stamp.nanosec))


def get_frame_id(message: Any) -> str:
    """Return the frame of `message`, without the leading slash that ROS 1 allowed."""
    return str(getattr(message, "header", message).frame_id).lstrip("/")


def decode_pose(position: Any, rotation: Any) -> Pose:
    """Return a `Pose`. An unset rotation, which is all zeros, is the identity."""
    quaternion = (rotation.x, rotation.y, rotation.z, rotation.w)
    return (position.x, position.y, position.z, *(quaternion if any(quaternion) else (0, 0, 0, 1)))


def decode_transforms(record: Record) -> list[Transform]:
    """Decode a `TFMessage`, or Foxglove's `FrameTransform` or `FrameTransforms`."""
    transforms = []
    for entry in getattr(record.message, "transforms", [record.message]):
        is_ros = hasattr(entry, "header")
        parent_frame = get_frame_id(entry) if is_ros else entry.parent_frame_id.lstrip("/")
        transform = entry.transform if is_ros else entry
        pose = decode_pose(transform.translation, transform.rotation)
        time_ns = get_stamp_ns(entry) or record.log_time_ns
        transforms.append(Transform(time_ns, parent_frame, entry.child_frame_id.lstrip("/"), pose))
    return transforms


def decode_cloud_message(message: Any, limits: CloudLimits) -> PointCloud:
    """Decode a message of one of `CLOUD_TYPES`."""
    if hasattr(message, "points"):
        return PointCloud("bag", _decode_livox_fields(message, limits))
    if not hasattr(message, "point_stride"):
        return PointCloud("bag", _decode_ros_fields(message, limits))
    try:
        return PointCloud("bag", _decode_foxglove_fields(message, limits))
    except (AttributeError, TypeError, ValueError) as error:  # JSON has no enforced schema.
        raise InputError(f"the foxglove.PointCloud message is invalid: {error!s:.200}") from error


def _decode_ros_fields(message: Any, limits: CloudLimits) -> Fields:
    height, width, point_step = message.height, message.width, message.point_step
    # Rows may be padded, but many drivers set row_step to 0 or to the size of the entire cloud.
    is_padded = width * point_step < message.row_step <= len(message.data) // max(height, 1)
    row_step = message.row_step if is_padded else width * point_step
    byte_order = ">" if message.is_bigendian else "<"
    layout = [
        (field.name, field.offset, np.dtype(byte_order + ROS_DTYPES[field.datatype]))
        for field in message.fields
        if field.datatype in ROS_DTYPES and field.count <= 1
    ]
    return _view_fields(message.data, layout, (height, width), (row_step, point_step), limits)


def _decode_foxglove_fields(message: Any, limits: CloudLimits) -> Fields:
    data = base64.b64decode(message.data) if isinstance(message.data, str) else message.data
    stride = message.point_stride
    if len(data) and (stride <= 0 or len(data) % stride):
        raise InputError(f"the message's {len(data):,} bytes are not a multiple of {stride=}")
    layout = [
        (field.name, field.offset, np.dtype("<" + _FOXGLOVE_DTYPES[field.type]))
        for field in message.fields
        if field.type in _FOXGLOVE_DTYPES
    ]
    shape = (1, len(data) // max(stride, 1))
    fields = _view_fields(data, layout, shape, (len(data), stride), limits)
    pose = decode_pose(message.pose.position, message.pose.orientation)
    if any(pose[:6]) and fields.keys() >= set("xyz"):  # The points are relative to this pose.
        from scipy.spatial.transform import Rotation

        local_xyz = np.column_stack([fields[axis] for axis in "xyz"]).astype(float)
        xyz = Rotation.from_quat(pose[3:]).apply(local_xyz) + pose[:3]
        xyz[~local_xyz.any(axis=1)] = 0
        fields |= dict(zip("xyz", xyz.T, strict=True))
    return fields


def _view_fields(
    data: Any,
    layout: list[tuple[str, int, DType]],
    shape: tuple[int, int],
    strides: tuple[int, int],
    limits: CloudLimits,
) -> Fields:
    """Return each (name, offset, dtype) of `layout` from a grid of points in the buffer `data`."""
    if not (point_count := shape[0] * shape[1]):
        return {axis: np.empty(0, np.float32) for axis in "xyz"}
    check_declared_size(point_count, shape[0] * strides[0], len(data))
    limits.check_points(point_count)
    columns = []
    for name, offset, dtype in layout:
        if not 0 <= offset <= strides[1] - dtype.itemsize:
            raise InputError(f"the field {name!a:.40} extends beyond a point's {strides[1]} bytes")
        values: Array = np.ndarray(shape, dtype, data, offset, strides)
        columns.append((name, values.reshape(-1)))
    if not columns:
        raise InputError("the message has no fields: it needs x, y and z")
    return build_fields(columns)


def _decode_livox_fields(message: Any, limits: CloudLimits) -> Fields:
    points = message.points
    limits.check_points(len(points))
    return {
        name: np.array([getattr(point, name) for point in points], dtype)
        for name, dtype in _LIVOX_DTYPES.items()
        if not points or hasattr(points[0], name)
    }
