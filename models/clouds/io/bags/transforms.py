"""Interpolation of poses, and lookup of transforms in a tree of coordinate frames."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from models.array_types import Array
from models.clouds.io.bags.messages import Pose, Transform
from models.errors import InputError

MAX_POSE_GAP_NS = 10**9  # How far a cloud may precede the first pose or follow the last.


class PoseTrack:
    """The poses of one frame in another, over time. `name` describes them in error messages."""

    def __init__(self, name: str, poses_by_time: dict[int, Pose], is_static: bool = False) -> None:
        self.name, self.is_static = name, is_static
        self.times_ns = np.array(sorted(poses_by_time), np.int64)
        self._poses = np.array(
            [poses_by_time[time_ns] for time_ns in self.times_ns.tolist()], float
        )

    def interpolate_poses(self, times_ns: Array) -> Array:
        """Return the (T, 4, 4) poses at `times_ns`."""
        if not np.isfinite(self._poses).all():
            raise InputError(f"{self.name} contain values that are not finite")
        matrices = np.tile(np.eye(4), (len(times_ns), 1, 1))
        if self.is_static:
            matrices[:, :3, :3] = Rotation.from_quat(self._poses[-1, 3:]).as_matrix()
            matrices[:, :3, 3] = self._poses[-1, :3]
            return matrices
        if (
            len(self.times_ns) < 2
            or times_ns.min() < self.times_ns[0] - MAX_POSE_GAP_NS
            or times_ns.max() > self.times_ns[-1] + MAX_POSE_GAP_NS
        ):
            raise InputError(f"{self.name} do not cover the clouds' timestamps")
        key_times = self.times_ns - self.times_ns[0]
        query_times = (times_ns - self.times_ns[0]).clip(0, key_times[-1])
        slerp = Slerp(key_times, Rotation.from_quat(self._poses[:, 3:]))
        matrices[:, :3, :3] = slerp(query_times).as_matrix()
        for axis in range(3):
            matrices[:, axis, 3] = np.interp(query_times, key_times, self._poses[:, axis])
        return matrices


class Edge(NamedTuple):
    parent_frame: str
    track: PoseTrack


class TransformTree:
    """The parent of each frame, as in tf2. `transforms` pairs each with whether it is static."""

    def __init__(self, transforms: Iterable[tuple[Transform, bool]]) -> None:
        samples: dict[tuple[str, str], dict[int, Pose]] = defaultdict(dict)
        static_keys = set()
        for transform, is_static in transforms:
            key = transform.child_frame, transform.parent_frame
            samples[key][transform.time_ns] = transform.pose
            if is_static:
                static_keys.add(key)
        self._edges: dict[str, Edge] = {}
        # If a frame has several parents, the one with the most samples takes precedence.
        for (child, parent), poses in sorted(samples.items(), key=lambda item: len(item[1])):
            # ROS 1 programs also repeat constant transforms on /tf.
            is_static = (child, parent) in static_keys or len(set(poses.values())) == 1
            name = f"the transforms from {child!a:.60} to {parent!a:.60}"
            self._edges[child] = Edge(parent, PoseTrack(name, poses, is_static))

    def list_ancestors(self, frame: str) -> list[Edge]:
        """Return the edges from `frame` up to the root of its tree."""
        edges, visited = [], {frame}
        while (edge := self._edges.get(frame)) and edge.parent_frame not in visited:
            edges.append(edge)
            visited.add(frame := edge.parent_frame)
        return edges

    def look_up_transforms(self, target_frame: str, source_frame: str, times_ns: Array) -> Array:
        """Return the (T, 4, 4) transforms from `source_frame` to `target_frame` at `times_ns`."""
        source_edges, target_edges = map(self.list_ancestors, (source_frame, target_frame))
        source_path = [source_frame, *(edge.parent_frame for edge in source_edges)]
        target_path = [target_frame, *(edge.parent_frame for edge in target_edges)]
        ancestor = next((frame for frame in source_path if frame in target_path), None)
        if ancestor is None:
            raise InputError(
                f"the poses are for frame {target_frame!a:.60} and the clouds are in frame "
                f"{source_frame!a:.60}, but no transform in the bag connects them: set "
                "--pose-topic to the LiDAR's odometry"
            )
        source_poses = compose_edges(source_edges[: source_path.index(ancestor)], times_ns)
        target_poses = compose_edges(target_edges[: target_path.index(ancestor)], times_ns)
        transforms: Array = np.linalg.inv(target_poses) @ source_poses
        return transforms


def compose_edges(edges: list[Edge], times_ns: Array) -> Array:
    """Return the (T, 4, 4) transforms along `edges`, from the first child to the last parent."""
    matrices = np.tile(np.eye(4), (len(times_ns), 1, 1))
    for edge in edges:
        matrices = edge.track.interpolate_poses(times_ns) @ matrices
    return matrices
