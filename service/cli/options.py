"""Parameter types for the flags that several commands share.

Each type states its flag, so the name of a Python parameter is not part of the public interface.
These are plain assignments because Typer reads the `Annotated` metadata at run time.
"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from models.clouds.options import SensorOptions
from models.runtime import options as runtime_options
from models.segmentation.options import OPTION_HELP

# Reading point clouds
SensorFile = Annotated[
    Path | None,
    Option(
        "--sensor",
        metavar="FILE",
        help="A YAML or JSON file with any of columns, intensity_field, intensity_scale, units, "
        "up and ego_box.",
    ),
]
Format = Annotated[str | None, Option("--format", help=OPTION_HELP["format"])]
Columns = Annotated[str | None, Option("--columns", help=OPTION_HELP["columns"])]
IntensityField = Annotated[
    str | None,
    Option("--intensity-field", "--intensity_field", help=OPTION_HELP["intensity_field"]),
]
IntensityScale = Annotated[
    str | None,
    Option(
        "--intensity-scale",
        "--intensity_scale",
        metavar="NUMBER",
        help=OPTION_HELP["intensity_scale"],
    ),
]
Units = Annotated[str | None, Option("--units", help=OPTION_HELP["units"])]
Up = Annotated[str | None, Option("--up", help=OPTION_HELP["up"])]
EgoBox = Annotated[str | None, Option("--ego-box", "--ego_box", help=OPTION_HELP["ego_box"])]
Topic = Annotated[
    str | None, Option("--topic", help="The point cloud topic to read, if a bag has several.")
]
MaxBytes = Annotated[
    int,
    Option(
        "--max-bytes",
        envvar="ECHOSWEEP_MAX_CLOUD_BYTES",
        min=1,
        help="The maximum size of an input file, in bytes.",
    ),
]
MaxPoints = Annotated[
    int,
    Option(
        "--max-points",
        envvar="ECHOSWEEP_MAX_CLOUD_POINTS",
        min=1,
        help="The maximum number of points in one cloud.",
    ),
]

# Inference
Model = Annotated[
    str | None,
    Option(
        "--model",
        envvar="ECHOSWEEP_DEFAULT_MODEL",
        help="An exported model: a path, or a name or name@digest in ECHOSWEEP_MODELS. "
        "Default: the bundled starter.",
    ),
]
Votes = Annotated[int | None, Option("--votes", help=OPTION_HELP["votes"])]
Engine = Annotated[
    runtime_options.EngineName,
    Option(
        "--engine",
        envvar="ECHOSWEEP_ENGINE",
        help="The sparse convolution engine. auto selects the fastest available one.",
    ),
]
ReconstructionEngine = Annotated[
    Literal["auto", "torch", "cpu", "triton"],
    Option(
        "--engine",
        help="The kernel backend. auto selects the fastest available one; torch is the reference.",
    ),
]
Precision = Annotated[
    runtime_options.Precision,
    Option(
        "--precision",
        envvar="ECHOSWEEP_PRECISION",
        help="The precision of the products. auto selects the fastest floating-point one. "
        "int8 is for segmentation on the cpu engine.",
    ),
]
Device = Annotated[
    str,
    Option("--device", envvar="ECHOSWEEP_DEVICE", help="The device: auto, cpu, cuda or cuda:N."),
]
Threads = Annotated[
    int | None,
    Option(
        "--threads",
        envvar="ECHOSWEEP_THREADS",
        min=1,
        help="The number of CPU threads. Default: one per core.",
    ),
]
Overwrite = Annotated[
    bool,
    Option(
        "--overwrite",
        help="Replace existing files that this command did not write from the same input.",
    ),
]
JsonOutput = Annotated[bool, Option("--json", help="Print the report as JSON.")]

# `serve` and `worker`. `service.settings` reads the environment variables of these flags.
MetricsPort = Annotated[
    int | None,
    Option(
        "--metrics-port",
        help="A separate port for /healthz, /readyz and /metrics, which requires no API key.",
    ),
]
RedisUrl = Annotated[str | None, Option("--redis-url", help="The URL of the cluster's Redis.")]
Store = Annotated[
    str | None, Option("--store", help="The object store for jobs: a directory or an s3:// URL.")
]
Models = Annotated[
    str | None,
    Option("--models", help="The location of exported models: a directory or an s3:// URL."),
]
DefaultModel = Annotated[
    str | None, Option("--default-model", help="The model for requests that do not specify one.")
]


def read_sensor(sensor_file: Path | None, **flag_values: str | None) -> SensorOptions:
    """Return the options in `sensor_file`, overridden by the `flag_values` that are not None."""
    file_values = SensorOptions.from_file(sensor_file).to_query() if sensor_file else {}
    overrides = {name: value for name, value in flag_values.items() if value is not None}
    return SensorOptions.from_mapping(file_values | overrides)
