"""Labelling of one topic of a ROS bag into a sequence in the SemanticKITTI layout."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

from models.array_types import Array
from models.clouds.io.bags.messages import MAX_FLOAT32_COORDINATE_M, POSE_TYPES, get_frame_id
from models.clouds.io.rosbag import open_bag
from models.clouds.options import UP_AXES
from models.clouds.point_cloud import PointCloud, pack_records
from models.clouds.preprocessing.extent import rotate_to_z_up
from models.clouds.preprocessing.sweep import PreprocessedSweep
from models.errors import InputError
from service.cli.batch.context import LabellingContext
from service.cli.batch.journal import OutputJournal, OutputState, Provenance, compute_digest
from service.cli.batch.topic import TopicLabeller
from service.cli.progress import show_progress

SOURCE_FILENAME = "source.json"  # identifies the bag and the topic of a sequence


def label_bag(
    bag_path: Path,
    topic: str | None,
    pose_topic: str | None,
    journal: OutputJournal,
    context: LabellingContext,
) -> None:
    """Write the scans, labels, times and poses of `topic` under the journal's directory."""
    with show_progress(bag_path.name) as bar:
        try:
            with open_bag(bag_path) as bag:
                labeller = TopicLabeller(bag_path, bag, topic, context, bar)
                _SequenceWriter(labeller, journal).write_sequence(pose_topic)
        except InputError as error:
            context.report_failure(bar, bag_path, error)


class _SequenceWriter:
    def __init__(self, labeller: TopicLabeller, journal: OutputJournal) -> None:
        self.labeller, self.journal = labeller, journal
        self.bag, self.context, self.bar = labeller.bag, labeller.context, labeller.bar
        start_ns, first_message = next(self.bag.iter_messages(labeller.topic))
        self.frame_id = get_frame_id(first_message)
        source = {
            "format_version": 1,
            "bag": labeller.bag_path.resolve().name,
            "topic": labeller.topic,
            "start_ns": start_ns,
        }
        self.source_json = json.dumps(source) + "\n"
        self.directory = self._find_sequence_directory()

    def write_sequence(self, pose_topic: str | None) -> None:
        pose_topic = pose_topic and self.bag.select_topic(pose_topic, POSE_TYPES)
        self._write_text(SOURCE_FILENAME, self.source_json)
        timestamps_ns: list[int] = []
        try:
            for timestamp_ns, message in self.bag.iter_messages(self.labeller.topic):
                self._process_message(len(timestamps_ns), message)
                timestamps_ns.append(timestamp_ns)
                self.bar.advance()
        finally:
            # An interrupted run also writes these, unless an earlier run wrote more frames.
            if timestamps_ns and not self._get_scan_path(len(timestamps_ns)).exists():
                self._write_times_and_calibration(timestamps_ns)
        if pose_topic:
            self._write_poses(pose_topic, timestamps_ns)
        elif not (self.directory / "poses.txt").exists():
            self._write_default_poses(timestamps_ns)

    def _find_sequence_directory(self) -> Path:
        """Return the sequence of an earlier run on this topic, or else the first unused one."""
        parent = self.journal.directory / "sequences"
        for source_path in sorted(parent.glob(f"*/{SOURCE_FILENAME}")):
            if source_path.read_text() == self.source_json:
                return source_path.parent
        candidates = (parent / f"{index:02d}" for index in itertools.count())
        return next(path for path in candidates if not path.exists())

    def _get_scan_path(self, frame_index: int) -> Path:
        return self.directory / "velodyne" / f"{frame_index:06d}.bin"

    def _process_message(self, frame_index: int, message: Any) -> None:
        try:
            self._write_frame(frame_index, self.labeller.decode_cloud(message))
        except InputError as error:
            self.labeller.report_failure(frame_index, error)
            # An empty frame keeps later frames aligned with their timestamps and poses.
            self._write_frame(frame_index, PointCloud("bag", {axis: np.empty(0) for axis in "xyz"}))

    def _write_frame(self, frame_index: int, cloud: PointCloud) -> None:
        context, journal = self.context, self.journal
        scan_path = self._get_scan_path(frame_index)
        label_path = self.directory / "labels" / f"{frame_index:06d}.label"
        input_digest = compute_digest(pack_records(cloud.fields).view(np.uint8).data)
        provenance = Provenance(self.source_json, input_digest, context.settings_digest)
        state = journal.get_state(label_path, provenance)
        if (
            state is OutputState.PENDING
            and journal.get_state(scan_path, provenance) is OutputState.EDITED
        ):
            state = OutputState.EDITED
        if not context.is_writable(state):
            context.report_skipped(self.bar, label_path, state)
            if not scan_path.exists():
                sweep = self.labeller.preprocess_cloud(cloud)
                journal.write_output(scan_path, _encode_kitti_scan(sweep), provenance)
            return
        sweep, result = self.labeller.segment_cloud(cloud)
        journal.write_output(scan_path, _encode_kitti_scan(sweep), provenance)
        journal.write_output(label_path, result.get_raw_ids().tobytes(), provenance)
        self.labeller.report_result(frame_index, result)

    def _write_times_and_calibration(self, timestamps_ns: list[int]) -> None:
        lines = (f"{time_ns // 10**9}.{time_ns % 10**9:09d}\n" for time_ns in timestamps_ns)
        self._write_text("times.txt", "".join(lines))
        identity = _format_pose(np.eye(4))
        matrix_names = ("P0", "P1", "P2", "P3", "Tr")
        self._write_text("calib.txt", "".join(f"{name}: {identity}" for name in matrix_names))

    def _write_default_poses(self, timestamps_ns: list[int]) -> None:
        """Use the first default pose topic that covers the clouds, or else identity poses."""
        errors = []
        for pose_topic in self.bag.list_default_pose_topics():
            try:
                self._write_poses(pose_topic, timestamps_ns)
            except InputError as error:
                errors.append(str(error))
                continue
            bag_path = self.labeller.bag_path
            self.bar.print(f"{bag_path}: poses are read from the topic {pose_topic!a:.60}")
            return
        # Annotation tools cannot open a sequence that has no poses.txt.
        self._write_text("poses.txt", _format_pose(np.eye(4)) * len(timestamps_ns))
        cause = "; ".join(errors) or "the bag has neither /tf nor exactly one odometry topic"
        self.bar.print(
            f"warning: {self.directory / 'poses.txt'} contains identity poses. If the sensor "
            f"moved, pass --pose-topic before you merge or voxelize the sweeps ({cause})"
        )

    def _write_poses(self, pose_topic: str, timestamps_ns: list[int]) -> None:
        """Write poses relative to the first one, in the z-up frame of the written scans."""
        z_up_transform = np.eye(4)
        z_up_transform[:3, :3] = rotate_to_z_up(np.eye(3), self.labeller.sensor.up or UP_AXES["z"])
        poses = self.bag.interpolate_poses(pose_topic, timestamps_ns, self.frame_id)
        poses = poses @ z_up_transform
        self._write_text("poses.txt", "".join(map(_format_pose, np.linalg.inv(poses[0]) @ poses)))

    def _write_text(self, filename: str, text: str) -> None:
        path, content = self.directory / filename, text.encode()
        provenance = Provenance(self.source_json, compute_digest(content), settings_digest="")
        state = self.journal.get_state(path, provenance)
        if self.context.is_writable(state):
            self.journal.write_output(path, content, provenance)
        elif state is not OutputState.UP_TO_DATE:
            self.context.print_notice(self.bar, "kept", path, f"the file {state.value}")


def _encode_kitti_scan(sweep: PreprocessedSweep) -> bytes:
    """Encode float32 rows. Invalid points become zeros, which preserves the point indices."""
    if sweep.geometry and np.abs(sweep.geometry.centre).max() > MAX_FLOAT32_COORDINATE_M:
        raise InputError(
            f"the coordinates exceed {MAX_FLOAT32_COORDINATE_M:,} m and would lose precision in "
            "SemanticKITTI's float32: pass a --topic whose clouds are in the sensor's frame"
        )
    rows = np.zeros((len(sweep.xyz), 4), "<f4")
    rows[:, :3] = sweep.xyz
    if sweep.intensity is not None:
        rows[:, 3] = sweep.intensity
    return sweep.scatter_to_input_rows(rows, 0).tobytes()


def _format_pose(pose: Array) -> str:
    return " ".join(f"{value:.9e}" for value in pose[:3].ravel()) + "\n"
