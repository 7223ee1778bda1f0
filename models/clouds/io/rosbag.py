"""Clouds and poses from ROS 1 bags, ROS 2 bags and MCAP files."""

import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from models.array_types import Array
from models.clouds.field_names import format_names
from models.clouds.io.bags.messages import (
    CLOUD_TYPES,
    FOXGLOVE_TF_TYPES,
    ODOMETRY_TYPE,
    ROS_TF_TYPES,
    Record,
    decode_cloud_message,
    decode_pose,
    decode_transforms,
    get_frame_id,
    get_stamp_ns,
)
from models.clouds.options import CloudLimits
from models.clouds.point_cloud import PointCloud
from models.errors import EchosweepError, InputError

if TYPE_CHECKING:
    from models.clouds.io.bags.storage import McapStorage, RosbagStorage
    from models.clouds.io.bags.transforms import TransformTree

BAG_SUFFIXES = (".bag", ".mcap", ".db3")
# By ROS convention (REP 105), z is up in vehicle and world frames. A sensor's frame may be tilted.
_LEVEL_FRAME_PATTERN = re.compile(r"(^|[/_])(base_link|base_footprint|chassis|vehicle)$|(^|/)base$")
_WORLD_FRAME_PATTERN = re.compile(r"(^|/)(odom|map|world)$")
_MIN_TILT_COSINE = np.cos(np.radians(3))

type Vector = tuple[float, float, float]


def is_bag(path: Path) -> bool:
    if path.is_dir():
        is_storage = (file.suffix in (*BAG_SUFFIXES, ".zstd") for file in path.iterdir())
        return (path / "metadata.yaml").is_file() and any(is_storage)
    return path.suffix in BAG_SUFFIXES


@contextmanager
def open_bag(path: Path) -> Iterator["Bag"]:
    try:
        from models.clouds.io.bags.storage import McapStorage, RosbagStorage
    except ImportError as error:
        raise EchosweepError(
            "reading bags requires the bags extra: in a clone, run "
            ".uv/bin/uv pip install --constraints constraints.txt --editable '.[bags]'"
        ) from error
    storage_type = McapStorage if path.suffix == ".mcap" and path.is_file() else RosbagStorage
    with ExitStack() as exit_stack:
        with _translate_errors():
            storage = storage_type(path, exit_stack)
        yield Bag(storage)


class Bag:
    """An open bag. Use `open_bag` to create one."""

    def __init__(self, storage: "McapStorage | RosbagStorage") -> None:
        self._storage = storage
        self._up_by_frame: dict[str, Vector | None] = {}

    @cached_property
    def transform_topics(self) -> list[str]:
        """The topics that define the tree of coordinate frames."""
        names = self.count_messages(ROS_TF_TYPES)
        standard_names = [name for name in names if name.rpartition("/")[2] in ("tf", "tf_static")]
        return [*standard_names, *self.count_messages(FOXGLOVE_TF_TYPES)]

    def count_messages(self, message_types: tuple[str, ...] = CLOUD_TYPES) -> dict[str, int]:
        """Return the message count of each non-empty topic that has one of `message_types`."""
        return {
            name: topic.message_count
            for name, topic in sorted(self._storage.topics.items())
            if topic.message_type in message_types and topic.message_count
        }

    def select_topic(self, topic: str | None, message_types: tuple[str, ...] = CLOUD_TYPES) -> str:
        """Return the full name of `topic` or, if it is None, the only topic of `message_types`."""
        candidates = self.count_messages(message_types)
        is_cloud = message_types == CLOUD_TYPES
        content, flag = ("point clouds", "--topic") if is_cloud else ("poses", "--pose-topic")
        if not candidates:
            all_topics = format_names(self._storage.topics)
            raise InputError(f"the bag has no {content}: its topics are {all_topics}")
        matches = [
            name for name in candidates if topic is None or name.lstrip("/") == topic.lstrip("/")
        ]
        if len(matches) != 1:
            raise InputError(
                f"the bag has {content} on {format_names(candidates)}: select one with {flag}"
            )
        return matches[0]

    def iter_records(self, topics: Collection[str]) -> Iterator[Record]:
        """Yield the messages of `topics` in recording order."""
        with _translate_errors():
            yield from self._storage.iter_records(topics)

    def iter_messages(self, topic: str) -> Iterator[tuple[int, Any]]:
        """Yield (time in ns, message), using the message's stamp or, if zero, the bag's time."""
        with _translate_errors():
            for record in self._storage.iter_records([topic]):
                yield get_stamp_ns(record.message) or record.log_time_ns, record.message

    def decode_cloud(self, message: Any, limits: CloudLimits) -> PointCloud:
        """Decode a cloud message, with the vertical that the bag's transforms declare for it."""
        cloud, frame = decode_cloud_message(message, limits), get_frame_id(message)
        if frame not in self._up_by_frame:
            self._up_by_frame[frame] = None
            with suppress(InputError):  # Labelling does not require valid transforms.
                self._up_by_frame[frame] = self._find_mounting_up(frame) or self._find_pose_up(
                    frame
                )
        cloud.declared_up = self._up_by_frame[frame]
        return cloud

    def list_default_pose_topics(self) -> list[str]:
        """Return the topics that can be assumed to describe the sensor's motion, best first.

        Other pose types than odometry may describe a goal or another vehicle.
        """
        odometry_topics = list(self.count_messages((ODOMETRY_TYPE,)))
        tf_topics = [name for name in self.transform_topics if not name.endswith("tf_static")]
        return (odometry_topics if len(odometry_topics) == 1 else []) + tf_topics[:1]

    def interpolate_poses(self, topic: str, times_ns: list[int], sensor_frame: str) -> Array:
        """Return the (T, 4, 4) transforms from `sensor_frame` to the world at `times_ns`."""
        return self._compute_poses(topic, sensor_frame.lstrip("/"), np.array(times_ns))[1]

    @cached_property
    def _transform_tree(self) -> "TransformTree":
        return self._read_transform_tree(self.transform_topics)

    def _read_transform_tree(self, topics: list[str]) -> "TransformTree":
        from models.clouds.io.bags.transforms import TransformTree

        with _translate_errors():
            return TransformTree(
                (transform, record.topic.endswith("tf_static"))
                for record in self._storage.iter_records(topics)
                for transform in decode_transforms(record)
            )

    def _compute_poses(
        self, topic: str, sensor_frame: str, times_ns: Array | None
    ) -> tuple[str, Array]:
        """Return the world frame's name and the sensor's poses, by default over the entire bag."""
        from models.clouds.io.bags.transforms import Edge, PoseTrack, compose_edges

        tree, body_frame = self._transform_tree, sensor_frame
        if topic in self.count_messages(ROS_TF_TYPES + FOXGLOVE_TF_TYPES):
            if topic not in self.transform_topics:
                tree = self._read_transform_tree([*self.transform_topics, topic])
            edges = tree.list_ancestors(sensor_frame)
        else:
            poses_by_time, world_frame = {}, ""
            for time_ns, message in self.iter_messages(topic):
                pose = getattr(message.pose, "pose", message.pose)
                poses_by_time[time_ns] = decode_pose(pose.position, pose.orientation)
                body_frame = getattr(message, "child_frame_id", "").lstrip("/") or sensor_frame
                world_frame = get_frame_id(message)
            edges = [Edge(world_frame, PoseTrack(f"the poses on {topic!a:.60}", poses_by_time))]
        moving_tracks = [edge.track for edge in edges if not edge.track.is_static]
        if not moving_tracks:
            raise InputError(f"no transform on {topic!a:.60} moves the frame {sensor_frame!a:.60}")
        if times_ns is None:
            all_times_ns = moving_tracks[0].times_ns
            times_ns = all_times_ns[:: len(all_times_ns) // 256 + 1]
        with _translate_errors():
            extrinsics = tree.look_up_transforms(body_frame, sensor_frame, times_ns)
            return edges[-1].parent_frame, compose_edges(edges, times_ns) @ extrinsics

    def _find_mounting_up(self, frame: str) -> Vector | None:
        """Return up in `frame`, if static transforms attach it to a vehicle or world frame."""
        from models.clouds.io.bags.transforms import compose_edges

        ancestors = self._transform_tree.list_ancestors(frame)
        edges = list(takewhile(lambda edge: edge.track.is_static, ancestors))
        while edges and not (
            _LEVEL_FRAME_PATTERN.search(edges[-1].parent_frame)
            or _WORLD_FRAME_PATTERN.search(edges[-1].parent_frame)
        ):
            edges.pop()
        with _translate_errors():
            (mounting,) = compose_edges(edges, np.zeros(1))
        # An identity transform is usually a placeholder for a mounting that was never measured.
        return None if np.allclose(mounting, np.eye(4)) else _round_vector(mounting[2, :3])

    def _find_pose_up(self, frame: str) -> Vector | None:
        """Return up in `frame`, if the sensor keeps one tilt in a gravity-aligned world frame."""
        for topic in self.list_default_pose_topics():
            with suppress(InputError):
                world_frame, poses = self._compute_poses(topic, frame, None)
                up_vectors = poses[:, 2, :3]
                mean_up = up_vectors.mean(axis=0)
                # LiDAR odometry uses the first pose as its world frame, whatever the sensor's tilt.
                is_aligned = max(up_vectors[0, 2], mean_up[2]) < _MIN_TILT_COSINE
                is_stable = np.linalg.norm(mean_up) > _MIN_TILT_COSINE
                if _WORLD_FRAME_PATTERN.search(world_frame) and is_aligned and is_stable:
                    return _round_vector(mean_up / np.linalg.norm(mean_up))
        return None


def _round_vector(vector: Array) -> Vector:
    """Remove rounding errors, so that an axis-aligned mounting gives exactly that axis."""
    x, y, z = (vector.round(6) + 0.0).tolist()
    return x, y, z


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert the errors of the bag libraries, SQLite and the decompressors to `InputError`."""
    try:
        yield
    except (EchosweepError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"the bag cannot be decoded ({type(error).__name__}: {error!s:.200}): if it is "
            "truncated, `rosbag reindex` or `mcap recover` may repair it"
        ) from error
