"""The `echosweep reconstruct` command."""

import shutil
from dataclasses import fields
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, echo

from models.errors import InputError
from models.runtime.options import RuntimeOptions
from models.spl.job import (
    RESULT_FILES,
    DirectoryCheckpointStore,
    JobPaused,
    Progress,
    ReconstructionResult,
)
from models.spl.settings import CaptureLimits, PoseAxes, ReconstructionSettings
from service.cli import options as flags
from service.cli.batch.journal import Provenance
from service.cli.overwrite import protect_outputs
from service.cli.progress import show_progress
from service.cli.signals import catch_stop_signals

CHECKPOINT_DIRECTORY_NAME = ".echosweep-checkpoints"
INTERRUPTED_EXIT_CODE = 130
HELP = {field.name: field.metadata["help"] for field in fields(ReconstructionSettings)}

CapturePath = Annotated[
    Path, Argument(metavar="CAPTURE", help="An .npz or HDF5 capture.", exists=True, dir_okay=False)
]
OutputDirectory = Annotated[
    Path, Option("-o", "--out", metavar="DIR", help="The output directory.", file_okay=False)
]
Steps = Annotated[int | None, Option("--steps", help=HELP["steps"])]
Seed = Annotated[int, Option("--seed", help=HELP["seed"])]
Cycles = Annotated[int | None, Option("--cycles", help=HELP["cycles"])]
DeadTime = Annotated[
    float | None, Option("--dead-time-s", "--dead_time_s", help=HELP["dead_time_s"])
]
PoseConvention = Annotated[PoseAxes, Option("--pose-axes", "--pose_axes", help=HELP["pose_axes"])]
InvertPoses = Annotated[bool, Option("--invert-poses", "--invert_poses", help=HELP["invert_poses"])]
FirstPhoton = Annotated[bool, Option("--first-photon/--no-first-photon", help=HELP["first_photon"])]
Heads = Annotated[int, Option("--heads", help=HELP["heads"])]
Localisation = Annotated[float, Option("--localisation", help=HELP["localisation"])]
Partition = Annotated[float, Option("--partition", help=HELP["partition"])]
MaxBytes = Annotated[
    int,
    Option(
        "--max-bytes",
        envvar="ECHOSWEEP_MAX_CAPTURE_BYTES",
        min=1,
        help="The maximum size of the capture, in bytes.",
    ),
]
MaxBins = Annotated[
    int,
    Option(
        "--max-bins",
        envvar="ECHOSWEEP_MAX_CAPTURE_BINS",
        min=1,
        help="The maximum number of bins over all views.",
    ),
]
MaxRays = Annotated[
    int,
    Option(
        "--max-rays",
        envvar="ECHOSWEEP_MAX_CAPTURE_RAYS",
        min=1,
        help="The maximum number of pixels over all views.",
    ),
]


def reconstruct_scene(
    capture_path: CapturePath,
    output_directory: OutputDirectory,
    steps: Steps = None,
    seed: Seed = ReconstructionSettings.seed,
    cycles: Cycles = None,
    dead_time_s: DeadTime = None,
    pose_axes: PoseConvention = ReconstructionSettings.pose_axes,
    invert_poses: InvertPoses = False,
    first_photon: FirstPhoton = True,
    heads: Heads = ReconstructionSettings.heads,
    localisation: Localisation = ReconstructionSettings.localisation,
    partition: Partition = ReconstructionSettings.partition,
    engine: flags.ReconstructionEngine = "auto",
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    max_bytes: MaxBytes = CaptureLimits.max_bytes,
    max_bins: MaxBins = CaptureLimits.max_bins,
    max_rays: MaxRays = CaptureLimits.max_rays,
    overwrite: flags.Overwrite = False,
) -> None:
    """Reconstruct the scene behind a screen from single-photon histograms, without a server.

    After Ctrl-C or a crash, the same command resumes from the last checkpoint.
    """
    from models.spl.capture.header import check_capture

    settings = ReconstructionSettings(
        steps=steps,
        seed=seed,
        cycles=cycles,
        dead_time_s=dead_time_s,
        pose_axes=pose_axes,
        invert_poses=invert_poses,
        first_photon=first_photon,
        heads=heads,
        localisation=localisation,
        partition=partition,
    )
    runtime = RuntimeOptions(engine, device=device, threads=threads)
    limits = CaptureLimits(max_bytes, max_bins, max_rays)
    result_paths = [output_directory / name for name in RESULT_FILES]
    if capture_path.resolve() in [path.resolve() for path in result_paths]:
        raise InputError(f"a result file would replace {capture_path}: pass another --out")
    check_capture(capture_path, limits)  # This rejects a bad header before torch is imported.
    output_directory.mkdir(parents=True, exist_ok=True)
    provenance = Provenance.from_inputs("reconstruct", capture_path)
    try:
        with protect_outputs(result_paths, provenance, overwrite):
            result = _run_pipeline(capture_path, output_directory, settings, runtime, limits)
    except JobPaused:
        echo("interrupted: run the same command to resume from the checkpoint", err=True)
        raise Exit(INTERRUPTED_EXIT_CODE) from None
    _print_summary(output_directory, result)


def _run_pipeline(
    capture_path: Path,
    output_directory: Path,
    settings: ReconstructionSettings,
    runtime: RuntimeOptions,
    limits: CaptureLimits,
) -> ReconstructionResult:
    """Reconstruct with a progress bar, and delete the checkpoints after a success."""
    from models.spl import pipeline

    checkpoint_directory = output_directory / CHECKPOINT_DIRECTORY_NAME
    with catch_stop_signals() as stop_event, show_progress("calibrating", 1) as bar:

        def report_progress(progress: Progress) -> None:
            is_fitting = progress.stage == "fitting" and progress.steps
            note = f"step {progress.step} of {progress.steps}" if is_fitting else ""
            bar.update(progress.fraction, description=progress.stage, note=note)

        result = pipeline.reconstruct_capture(
            capture_path,
            output_directory,
            settings,
            progress=report_progress,
            checkpoints=DirectoryCheckpointStore(checkpoint_directory),
            pause=stop_event.is_set,
            runtime=runtime,
            limits=limits,
        )
        bar.update(1, description="done")
    shutil.rmtree(checkpoint_directory, ignore_errors=True)
    return result


def _print_summary(output_directory: Path, result: ReconstructionResult) -> None:
    for warning in result.warnings:
        echo(f"warning: {warning}", err=True)
    ray_counts = result.report["rays"]["echo_state"]  # indexed by the number of returns
    total_count, resumed_step = sum(ray_counts), result.resumed_from_step
    echo(
        f"{output_directory}: {total_count:,} rays, {ray_counts[2] / total_count:.0%} with two "
        "returns" + ("" if resumed_step is None else f"; resumed from step {resumed_step}")
    )
