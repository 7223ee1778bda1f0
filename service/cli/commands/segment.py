"""The `echosweep segment` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from models.atomic_file import write_atomically
from models.clouds.options import OUTPUT_FORMATS, CloudLimits
from models.errors import InputError
from models.runtime.options import RuntimeOptions
from models.segmentation.options import OPTION_HELP, SegmentOptions
from service.cli import options as flags
from service.cli.overwrite import protect_outputs

if TYPE_CHECKING:
    from service.cli.batch.context import LabellingContext

InputPaths = Annotated[
    list[Path],
    Argument(metavar="INPUT...", help="Point cloud files, directories of them, or ROS bags."),
]
# This is a string because `Path` drops the trailing slash that marks a directory.
Destination = Annotated[
    str,
    Option(
        "-o",
        "--out",
        metavar="OUT",
        help="A file, whose extension selects the format, or a directory.",
    ),
]
OutputFormat = Annotated[
    str | None,
    Option(
        "--output",
        help=f"{OPTION_HELP['output']} For a bag: mcap. Default: the extension of OUT, else json.",
    ),
]
Logits = Annotated[bool, Option("--logits", help=OPTION_HELP["logits"])]
PoseTopic = Annotated[
    str | None,
    Option(
        "--pose-topic",
        help="A bag's topic for poses.txt. Default: its only odometry topic, else /tf.",
    ),
]


def segment_clouds(
    input_paths: InputPaths,
    destination: Destination,
    output_format: OutputFormat = None,
    model: flags.Model = None,
    votes: flags.Votes = None,
    logits: Logits = False,
    input_format: flags.Format = None,
    sensor_file: flags.SensorFile = None,
    columns: flags.Columns = None,
    intensity_field: flags.IntensityField = None,
    intensity_scale: flags.IntensityScale = None,
    units: flags.Units = None,
    up: flags.Up = None,
    ego_box: flags.EgoBox = None,
    topic: flags.Topic = None,
    pose_topic: PoseTopic = None,
    overwrite: flags.Overwrite = False,
    engine: flags.Engine = "auto",
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    max_bytes: flags.MaxBytes = CloudLimits.max_bytes,
    max_points: flags.MaxPoints = CloudLimits.max_points,
) -> None:
    """Label every point of point cloud files, directories or ROS bags, without a server."""
    from service.cli.batch.context import LabellingContext
    from workers.model_registry import resolve_model

    if missing_paths := [path for path in input_paths if not path.exists()]:
        raise InputError(f"{missing_paths[0]} does not exist")
    if mcap_path := _resolve_mcap_path(input_paths, destination, output_format):
        is_file, output_format = True, None
    else:
        is_file, output_format = _resolve_destination(input_paths, destination, output_format)
    sensor = flags.read_sensor(
        sensor_file,
        columns=columns,
        intensity_field=intensity_field,
        intensity_scale=intensity_scale,
        units=units,
        up=up,
        ego_box=ego_box,
    )
    query = {"format": input_format, "votes": votes, "output": output_format, "logits": logits}
    options = SegmentOptions.from_query(query | sensor.to_query())
    runtime = RuntimeOptions(engine, precision, device, threads)
    limits = CloudLimits(max_bytes, max_points)
    context = LabellingContext(resolve_model(model), options, runtime, limits, overwrite)
    if mcap_path:
        _label_into_mcap(input_paths[0], topic, mcap_path, context)
    elif is_file:
        _label_into_file(input_paths[0], Path(destination), context)
    else:
        _label_into_directory(input_paths, destination, output_format, topic, pose_topic, context)


def _resolve_mcap_path(
    input_paths: list[Path], destination: str, output_format: str | None
) -> Path | None:
    """Return the MCAP file to write, or None if the output has another format."""
    from models.clouds.io.rosbag import is_bag

    path = Path(destination)
    is_directory = path.is_dir() or destination.endswith(("/", "\\"))
    has_extension = path.suffix.lower() == ".mcap" and not is_directory
    if (output_format or "").lower() != "mcap" and not has_extension:
        return None
    if len(input_paths) != 1 or not is_bag(input_paths[0]):
        raise InputError("mcap output requires one bag as the input: use another output format")
    if output_format and output_format.lower() != "mcap":
        raise InputError(f"--output {output_format} contradicts the extension of {destination}")
    if not has_extension and not is_directory and (path.suffix or path.exists()):
        raise InputError(f"--out {destination} must be a directory, or end in .mcap")
    return path if has_extension else path / f"{input_paths[0].resolve().stem}.mcap"


def _resolve_destination(
    input_paths: list[Path], destination: str, output_format: str | None
) -> tuple[bool, str | None]:
    """Return whether `destination` is a file rather than a directory, and the output format."""
    from models.clouds.io.rosbag import is_bag

    path, first_input = Path(destination), input_paths[0]
    is_single_cloud = len(input_paths) == 1 and not first_input.is_dir() and not is_bag(first_input)
    extension = path.suffix[1:].lower()
    has_file_extension = extension in OUTPUT_FORMATS or (is_single_cloud and extension.isalpha())
    is_directory = path.is_dir() or destination.endswith(("/", "\\"))
    if is_directory or not (has_file_extension or path.exists()):
        return False, output_format
    if not is_single_cloud:
        raise InputError(
            f"--out is the file {destination}, but it must be a directory when the input is a "
            "directory, a bag or several files"
        )
    if path.exists() and not path.is_file():
        raise InputError(f"--out {destination} is not a regular file: pass a file or a directory")
    if extension not in OUTPUT_FORMATS and output_format is None:
        raise InputError(
            f"--out {destination} has no known extension: use one of .{', .'.join(OUTPUT_FORMATS)}"
        )
    if extension in OUTPUT_FORMATS and output_format and output_format.lower() != extension:
        raise InputError(
            f"--output {output_format} contradicts the extension of {destination}: omit --output "
            "or change the extension"
        )
    return True, output_format or extension


@contextmanager
def _prefix_input_errors(input_path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{input_path}: {error}") from error


def _label_into_file(input_path: Path, output_path: Path, context: "LabellingContext") -> None:
    from models.clouds.io.reader import read_cloud_bytes

    if output_path.exists() and output_path.samefile(input_path) and not context.overwrite:
        raise InputError(f"--out {output_path} is the input: pass another path, or --overwrite")
    with _prefix_input_errors(input_path):
        data = read_cloud_bytes(input_path, context.limits)
    provenance = context.get_provenance(input_path, data)
    with protect_outputs([output_path], provenance, context.overwrite):
        with _prefix_input_errors(input_path):
            result = context.segment_file(data, input_path.name)
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_bytes(result.body)
    for warning in result.warnings:
        echo(f"warning: {warning}", err=True)
    echo(f"{output_path}: {result.point_count:,} points")


def _label_into_mcap(
    bag_path: Path, topic: str | None, output_path: Path, context: "LabellingContext"
) -> None:
    from service.cli.batch.journal import Provenance
    from service.cli.batch.mcap import label_bag_into_mcap

    provenance = Provenance.from_inputs("segment", bag_path, (topic or "").lstrip("/"))
    with protect_outputs([output_path], provenance, context.overwrite):
        label_bag_into_mcap(bag_path, topic, output_path, context)
    echo(f"{output_path}: {context.summarise_outcomes()}")


def _label_into_directory(
    input_paths: list[Path],
    destination: str,
    output_format: str | None,
    topic: str | None,
    pose_topic: str | None,
    context: "LabellingContext",
) -> None:
    from service.cli.batch.directory import find_inputs, label_files
    from service.cli.batch.journal import OutputJournal
    from service.cli.batch.rosbag import label_bag

    journal = OutputJournal(Path(destination).resolve())
    cloud_paths, bag_paths = find_inputs(input_paths, journal, context)
    if bag_paths and output_format not in (None, "label"):
        raise InputError(
            f"{bag_paths[0]} is a bag, which is written in the SemanticKITTI layout: omit "
            f"--output {output_format}, or use --output mcap"
        )
    if cloud_paths:
        label_files(cloud_paths, journal, context)
    for bag_path in bag_paths:
        label_bag(bag_path, topic, pose_topic, journal, context)
    echo(f"{destination}: {context.summarise_outcomes()}")
