"""Labelling of one topic of a ROS bag into an MCAP file."""

from pathlib import Path
from typing import TYPE_CHECKING

from models.atomic_file import write_atomically
from models.clouds.io.rosbag import open_bag
from models.errors import InputError
from service.cli.batch.context import LabellingContext
from service.cli.batch.topic import TopicLabeller
from service.cli.progress import show_progress

if TYPE_CHECKING:
    from models.clouds.io.bags.mcap_writer import LabelledBagWriter


def label_bag_into_mcap(
    bag_path: Path, topic: str | None, output_path: Path, context: LabellingContext
) -> None:
    """Write the labelled clouds of `topic`, and the bag's transforms, to `output_path`."""
    try:
        with show_progress(bag_path.name) as bar, open_bag(bag_path) as bag:
            # `open_bag` has checked that the libraries of this module are installed.
            from models.clouds.io.bags.mcap_writer import LabelledBagWriter

            labeller = TopicLabeller(bag_path, bag, topic, context, bar)
            with write_atomically(output_path) as temporary_path, temporary_path.open("wb") as file:
                _write_messages(labeller, LabelledBagWriter(file))
    except InputError as error:
        raise InputError(f"{bag_path}: {error}") from error


def _write_messages(labeller: TopicLabeller, writer: "LabelledBagWriter") -> None:
    frame_index = 0
    for record in labeller.bag.iter_records([labeller.topic, *labeller.bag.transform_topics]):
        if record.topic != labeller.topic:
            writer.write_transforms(record)
            continue
        try:
            _, result = labeller.segment_cloud(labeller.decode_cloud(record.message))
            writer.write_cloud(record, result)
            labeller.report_result(frame_index, result)
        except InputError as error:
            labeller.report_failure(frame_index, error)
        frame_index += 1
        labeller.bar.advance()
    writer.finish_file()
