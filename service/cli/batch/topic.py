"""Labelling of the cloud messages of one bag topic with the same sensor options throughout."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from models.clouds.io.rosbag import Bag
from models.clouds.labelled_cloud import LabelledCloud
from models.clouds.options import SensorOptions
from models.clouds.point_cloud import PointCloud
from models.clouds.preprocessing.consensus import MAX_SAMPLE_COUNT, estimate_sensor_orientation
from models.clouds.preprocessing.frame import DEFAULT_ORIENTATION, CoordinateFrame, format_up
from models.clouds.preprocessing.sweep import PreprocessedSweep, preprocess_cloud
from models.errors import InputError
from models.geometry.orientation.result import Orientation
from service.cli.batch.context import LabellingContext, Outcome
from service.cli.progress import ProgressBar

# The frame is estimated from every nth of the first sweeps, so a long bag is not read twice.
_SAMPLE_STEP = 5


class TopicLabeller:
    """A topic has one sensor, so all its sweeps share one frame and intensity scale."""

    def __init__(
        self,
        bag_path: Path,
        bag: Bag,
        requested_topic: str | None,
        context: LabellingContext,
        bar: ProgressBar,
    ) -> None:
        self.bag_path, self.bag, self.context, self.bar = bag_path, bag, context, bar
        self.topic = bag.select_topic(requested_topic)
        self.sensor = context.options.sensor
        self._is_intensity_ranked = False  # Rank-matched intensity has no scale to pin.
        self._is_frame_pinned = False
        bar.update(total=bag.count_messages()[self.topic])
        self._consensus = self._estimate_orientation()

    def decode_cloud(self, message: Any) -> PointCloud:
        """Decode `message`, and pin the sensor options that are still unset from it."""
        cloud = self.bag.decode_cloud(message, self.context.limits)
        needs_scale = self.sensor.intensity_scale is None and not self._is_intensity_ranked
        if len(cloud) and (needs_scale or not self._is_frame_pinned):
            sweep = self.preprocess_cloud(cloud)
            metadata = sweep.input_metadata
            if not self._is_frame_pinned and len(sweep.xyz):
                self._pin_frame(sweep.frame)
            if needs_scale:
                self._pin_intensity_scale(metadata["intensity"])
        return cloud

    def preprocess_cloud(self, cloud: PointCloud) -> PreprocessedSweep:
        return preprocess_cloud(cloud, self._get_sensor(cloud), self.context.model.manifest.data)

    def segment_cloud(self, cloud: PointCloud) -> tuple[PreprocessedSweep, LabelledCloud]:
        from models.segmentation.pipeline import segment_cloud

        options = replace(self.context.options, sensor=self._get_sensor(cloud))
        return segment_cloud(cloud, options, self.context.segmenter, self.context.model.name)

    def report_result(self, frame_index: int, result: LabelledCloud) -> None:
        self.context.outcome_counts[Outcome.LABELLED if len(result.cloud) else Outcome.EMPTY] += 1
        for warning in result.warnings:
            self.context.print_notice(self.bar, "warning", self._name_frame(frame_index), warning)

    def report_failure(self, frame_index: int, error: Exception) -> None:
        """Report `error`, or raise it for the first frame, where an option is the likely cause."""
        if frame_index == 0:
            raise error
        self.context.report_failure(self.bar, self._name_frame(frame_index), error)

    def _name_frame(self, frame_index: int) -> str:
        return f"{self.bag_path} message {frame_index}"

    def _get_sensor(self, cloud: PointCloud) -> SensorOptions:
        """An empty cloud lacks the fields that the options may name."""
        return self.sensor if len(cloud) else SensorOptions()

    def _estimate_orientation(self) -> Orientation | None:
        def read_message(message: Any) -> PointCloud:
            return self.bag.decode_cloud(message, self.context.limits)

        messages = (message for _, message in self.bag.iter_messages(self.topic))
        sample = []
        with suppress(InputError):  # A corrupt message is reported when it is labelled.
            for message in islice(messages, 0, _SAMPLE_STEP * MAX_SAMPLE_COUNT, _SAMPLE_STEP):
                sample.append(message)
        return estimate_sensor_orientation(sample, read_message, self.sensor)

    def _pin_frame(self, frame: CoordinateFrame) -> None:
        """Use what the options and the bag state in `frame`, and the consensus for the rest."""
        estimate = self._consensus or DEFAULT_ORIENTATION
        up = frame.up if frame.has_stated_up else estimate.up
        units = self.sensor.units if frame.has_stated_units else estimate.unit
        self.sensor, self._is_frame_pinned = replace(self.sensor, up=up, units=units), True
        if up != DEFAULT_ORIENTATION.up:
            self.bar.print(f"{self.bag_path}: up={format_up(up)} is used in every sweep")
        if not frame.has_stated_units and units != DEFAULT_ORIENTATION.unit:
            self.bar.print(f"{self.bag_path}: units={units} is used in every sweep")

    def _pin_intensity_scale(self, intensity_metadata: dict[str, Any]) -> None:
        self._is_intensity_ranked = intensity_metadata["ranked"]
        if scale := intensity_metadata["scale"]:
            self.sensor = replace(self.sensor, intensity_scale=scale)
            self.bar.print(f"{self.bag_path}: intensity is divided by {scale:g} in every sweep")
