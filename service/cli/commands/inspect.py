"""The `echosweep inspect` command."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, echo

from models.clouds.options import CloudLimits
from models.errors import InputError
from models.segmentation.options import SegmentOptions
from service.cli import options as flags

InputPath = Annotated[
    Path, Argument(metavar="FILE", help="A point cloud, a ROS bag or a single-photon capture.")
]


def inspect_file(
    path: InputPath,
    as_json: flags.JsonOutput = False,
    model: flags.Model = None,
    input_format: flags.Format = None,
    sensor_file: flags.SensorFile = None,
    columns: flags.Columns = None,
    intensity_field: flags.IntensityField = None,
    intensity_scale: flags.IntensityScale = None,
    units: flags.Units = None,
    up: flags.Up = None,
    ego_box: flags.EgoBox = None,
    topic: flags.Topic = None,
    max_bytes: flags.MaxBytes = CloudLimits.max_bytes,
    max_points: flags.MaxPoints = CloudLimits.max_points,
) -> None:
    """Show a file's contents, how it will be read, and how it differs from the training data."""
    from models.spl.capture.describe import describe_capture, is_capture

    sensor = flags.read_sensor(
        sensor_file,
        columns=columns,
        intensity_field=intensity_field,
        intensity_scale=intensity_scale,
        units=units,
        up=up,
        ego_box=ego_box,
    )
    query = {"format": input_format, "model": model}
    options = SegmentOptions.from_query(query | sensor.to_query())
    if not path.exists():
        raise InputError(f"{path} does not exist")
    try:
        if path.is_file() and is_capture(path):
            report = describe_capture(path)
        else:
            report = _describe_cloud_file(path, options, topic, CloudLimits(max_bytes, max_points))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    echo(json.dumps(report, indent=1) if as_json else "\n".join(_format_report(report)))


def _describe_cloud_file(
    path: Path, options: SegmentOptions, topic: str | None, limits: CloudLimits
) -> dict[str, Any]:
    """Describe a point cloud file, or the first cloud of a bag's topic."""
    from models.clouds.io.reader import read_cloud, read_cloud_bytes
    from models.clouds.io.rosbag import is_bag, open_bag
    from models.segmentation.describe import describe_cloud
    from workers.model_registry import resolve_model

    model, bag_metadata = resolve_model(options.model), {}
    if is_bag(path):
        with open_bag(path) as bag:
            bag_metadata = {"kind": "bag", "messages": bag.count_messages()}
            if topic is None and len(bag.count_messages()) > 1:
                return bag_metadata | {"warnings": ["pass --topic to inspect one topic's clouds"]}
            _, first_message = next(bag.iter_messages(bag.select_topic(topic)))
            cloud = bag.decode_cloud(first_message, limits)
    elif path.is_dir():
        raise InputError("FILE is a directory: pass one of its files")
    else:
        data = read_cloud_bytes(path, limits)
        cloud = read_cloud(
            data, options.sensor, format=options.format, filename=path.name, limits=limits
        )
    report = describe_cloud(cloud, options.sensor, model.manifest)
    warnings = report.pop("warnings")  # Reinserting the key moves it to the end of the report.
    return report | bag_metadata | {"model": f"{model.name}@{model.digest}", "warnings": warnings}


def _format_report(report: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in report.items():
        label = indent + _format_value(key)
        if key == "warnings" and not indent:
            yield from (f"warning: {warning}" for warning in value)
        elif isinstance(value, dict) and indent:
            cells = (f"{name} {_format_value(item):<9}" for name, item in value.items())
            yield f"{label:<23} " + "  ".join(cells).rstrip()
        elif isinstance(value, dict):
            yield label
            yield from _format_report(value, "  ")
        else:
            yield f"{label:<23} {_format_value(value)}"


def _format_value(value: Any) -> str:
    """Format `value`, escaping control characters, because strings come from the input file."""
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_value, value))
    text = "-" if value is None else str(value)
    return text if text.isprintable() else ascii(text)
