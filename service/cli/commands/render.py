"""The `echosweep render` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, echo

from models.errors import InputError
from models.runtime.options import RuntimeOptions
from models.spl.settings import PoseAxes, ReconstructionSettings
from service.cli import options as flags
from service.cli.batch.journal import Provenance
from service.cli.overwrite import protect_outputs
from service.cli.progress import show_progress

ResultDirectory = Annotated[
    Path,
    Argument(
        metavar="RESULT", help="The output directory of reconstruct.", exists=True, file_okay=False
    ),
]
PosesPath = Annotated[
    Path,
    Option(
        "--poses",
        help="The poses to render: JSON with a frames list, .npy or text.",
        exists=True,
        dir_okay=False,
    ),
]
OutputDirectory = Annotated[
    Path, Option("--out", "-o", metavar="DIR", help="The output directory.", file_okay=False)
]
Transients = Annotated[
    bool, Option("--transients", help="Also write the expected histograms to transients.npz.")
]
PoseAxesOption = Annotated[PoseAxes, Option("--pose-axes", help="The sensor axes of the poses.")]
InvertPoses = Annotated[
    bool, Option("--invert-poses", help="The poses are world-to-sensor transforms.")
]
Engine = Annotated[
    Literal["auto", "torch", "cpu", "triton"],
    Option("--engine", help="The rendering engine. auto selects the fastest available."),
]


def render_result(
    result_directory: ResultDirectory,
    poses_path: PosesPath,
    output_directory: OutputDirectory,
    transients: Transients = False,
    pose_axes: PoseAxesOption = "opencv",
    invert_poses: InvertPoses = False,
    engine: Engine = "auto",
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Render the depth and intensity images of a finished reconstruction from new poses."""
    if output_directory.resolve() == result_directory.resolve():
        raise InputError(
            f"--out is the result directory {result_directory}, whose depth.npz it would replace: "
            "choose a different directory"
        )
    from models.spl.convert.sidecars import read_poses

    poses = read_poses(poses_path).matrices
    depth_path = output_directory / "depth.npz"
    transients_path = output_directory / "transients.npz" if transients else None

    from models.spl.view_rendering import render_views

    output_paths = [path for path in (depth_path, transients_path) if path]
    provenance = Provenance.from_inputs("render", result_directory, poses_path)
    with protect_outputs(output_paths, provenance, overwrite), show_progress("rendering", 1) as bar:
        warnings = render_views(
            result_directory,
            poses,
            depth_path,
            transients_path,
            convention=ReconstructionSettings(pose_axes=pose_axes, invert_poses=invert_poses),
            runtime=RuntimeOptions(engine, device=device, threads=threads),
            report_progress=bar.update,
        )
    for warning in warnings:
        echo(f"warning: {warning}", err=True)
    echo(f"{depth_path}: {len(poses)} view{'s' * (len(poses) > 1)}")
