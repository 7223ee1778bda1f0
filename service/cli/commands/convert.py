"""The `echosweep convert` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from models.errors import InputError
from models.spl.convert.options import ConversionOptions, PoseUnits
from models.spl.settings import CaptureLimits, PoseAxes
from service.cli import options as flags
from service.cli.batch.journal import Provenance
from service.cli.overwrite import protect_outputs
from service.cli.progress import show_progress

InputPaths = Annotated[
    list[Path],
    Argument(
        metavar="INPUT...",
        help="Arrays or time tags (.mat, .npy, .npz, .h5), TCSPC scans (.ptu, .sdt), a "
        "TransientNeRF or TMF882x JSON file, sensor text files, or a directory.",
    ),
]
OutputPath = Annotated[Path, Option("--out", "-o", help="The capture to write: .npz or .h5.")]
Axes = Annotated[
    str | None, Option("--axes", help="A cube's axis order, such as rows,columns,bins or vbhw.")
]
Variable = Annotated[str | None, Option("--variable", help="The name of the histogram array.")]
Channel = Annotated[
    int | None, Option("--channel", help="The zero-based detector channel of a .ptu or .sdt file.")
]
BinRange = Annotated[
    str | None,
    Option("--bin-range", help="The input bins to keep, as START,STOP with STOP excluded."),
]
MergeBins = Annotated[
    int, Option("--merge-bins", min=1, help="The number of input bins to sum into each bin.")
]
Rows = Annotated[
    int, Option("--rows", min=1, help="The image height of a text file or a sparse matrix.")
]
Columns = Annotated[
    int, Option("--columns", min=1, help="The image width of a text file or a sparse matrix.")
]
BinWidth = Annotated[
    float | None,
    Option("--bin-width-s", help="The input's bin width or time tag unit, in seconds."),
]
ZeroBin = Annotated[
    float | None,
    Option("--zero-bin", help="The input's bin position of range 0. Default: by format."),
]
Cycles = Annotated[
    float | None, Option("--cycles", help="The number of laser cycles per histogram.")
]
DeadTime = Annotated[
    float | None, Option("--dead-time-s", help="The detector's dead time in seconds.")
]
FieldOfView = Annotated[
    str | None,
    Option("--fov-deg", help="The field of view in degrees: horizontal, or horizontal,vertical."),
]
Intrinsics = Annotated[
    str | None, Option("--intrinsics", help="The pinhole intrinsics fx,fy,cx,cy, in pixels.")
]
Distortion = Annotated[
    str | None, Option("--distortion", help="The OpenCV distortion coefficients k1,k2,p1,p2.")
]
RaysPath = Annotated[
    Path | None, Option("--rays", help="Per-pixel ray directions, as an .npy array (H, W, 3).")
]
ConfigPath = Annotated[
    Path | None, Option("--config", help="A YAML file with lens parameters, such as config.yaml.")
]
Lens = Annotated[
    str | None, Option("--lens", help="The section of --config to use, such as p1 or p2.")
]
PosesPath = Annotated[
    Path | None,
    Option("--poses", help="Sensor-to-world poses: JSON with a frames list, .npy or text."),
]
QueryPosesPath = Annotated[
    Path | None, Option("--query-poses", help="The poses of additional views to render.")
]
PoseAxesOption = Annotated[
    PoseAxes | None,
    Option(
        "--pose-axes", help="The sensor axes of the input poses. Default: by format, or opencv."
    ),
]
InvertPoses = Annotated[
    bool, Option("--invert-poses", help="The input poses are world-to-sensor transforms.")
]
PoseUnitsOption = Annotated[
    PoseUnits, Option("--pose-units", help="The length unit of the input poses.")
]
OffsetPath = Annotated[
    Path | None,
    Option("--offset", help="Per-pixel range offsets to subtract, in metres, such as offset.txt."),
]
ResponsePath = Annotated[
    Path | None,
    Option("--response", help="The measured impulse response, such as IRF_global.csv."),
]
MaxBins = Annotated[int, Option("--max-bins", help="The maximum number of bins over all views.")]


def convert_files(
    input_paths: InputPaths,
    output_path: OutputPath,
    axes: Axes = None,
    variable: Variable = None,
    channel: Channel = None,
    bin_range: BinRange = None,
    merge_bins: MergeBins = 1,
    row_count: Rows = 192,
    column_count: Columns = 256,
    bin_width_s: BinWidth = None,
    zero_bin: ZeroBin = None,
    cycles: Cycles = None,
    dead_time_s: DeadTime = None,
    fov_deg: FieldOfView = None,
    intrinsics: Intrinsics = None,
    distortion: Distortion = None,
    rays_path: RaysPath = None,
    config_path: ConfigPath = None,
    lens: Lens = None,
    poses_path: PosesPath = None,
    query_poses_path: QueryPosesPath = None,
    pose_axes: PoseAxesOption = None,
    invert_poses: InvertPoses = False,
    pose_units: PoseUnitsOption = "m",
    offset_path: OffsetPath = None,
    response_path: ResponsePath = None,
    max_bins: MaxBins = CaptureLimits.max_bins,
    overwrite: flags.Overwrite = False,
) -> None:
    """Convert histograms, time tags or a published scene into a single-photon capture."""
    options = ConversionOptions(
        axes=axes,
        variable=variable,
        channel=channel,
        bin_range=_parse_numbers("--bin-range", bin_range),
        merge_bins=merge_bins,
        rows=row_count,
        columns=column_count,
        bin_width_s=bin_width_s,
        zero_bin=zero_bin,
        cycles=cycles,
        dead_time_s=dead_time_s,
        fov_deg=_parse_numbers("--fov-deg", fov_deg),
        intrinsics=_parse_numbers("--intrinsics", intrinsics),
        distortion=_parse_numbers("--distortion", distortion),
        rays=rays_path,
        config=config_path,
        lens=lens,
        poses=poses_path,
        query_poses=query_poses_path,
        pose_axes=pose_axes,
        invert_poses=invert_poses,
        pose_units=pose_units,
        offset=offset_path,
        response=response_path,
    )
    with protect_outputs([output_path], Provenance.from_inputs("convert", *input_paths), overwrite):
        _run_conversion(input_paths, output_path, options, CaptureLimits(max_bins=max_bins))


def _run_conversion(
    input_paths: list[Path], output_path: Path, options: ConversionOptions, limits: CaptureLimits
) -> None:
    from models.spl.convert.converter import convert_capture

    with show_progress("converting") as bar:
        result = convert_capture(input_paths, output_path, options, limits, bar.update)
    for warning in result.warnings:
        echo(f"note: {warning}", err=True)
    header = result.header
    echo(
        f"{output_path}: {header.view_count} view{'s' * (header.view_count > 1)} of "
        f"{header.row_count} × {header.column_count} × {header.bin_count} bins"
    )


def _parse_numbers(flag: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(token) for token in text.replace(",", " ").split()] or None
    except ValueError:
        raise InputError(f"{flag} is {text!r}: expected comma-separated numbers") from None
