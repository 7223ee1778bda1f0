"""The `echosweep complete` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from models.atomic_file import write_atomically
from models.runtime.options import RuntimeOptions
from models.validation import check_choice
from service.cli import options
from service.cli.batch.journal import Provenance
from service.cli.overwrite import protect_outputs

OUTPUT_FORMATS = ("npz", "label", "ply", "las")

ScanPath = Annotated[
    Path, Argument(metavar="SCAN", help="One sweep, in any format.", exists=True, dir_okay=False)
]
OutputPath = Annotated[
    Path, Option("--out", "-o", help="The file to write: .npz, .label, .ply or .las.")
]
Pose = Annotated[
    str | None,
    Option(
        "--pose",
        metavar="NUMBERS",
        help="The sensor's pose in the cloud's frame, as a row-major 3×4 matrix. Default: the "
        "origin, facing +x.",
    ),
]


def complete_scan(
    scan_path: ScanPath,
    output_path: OutputPath,
    model: options.Model = None,
    pose: Pose = None,
    sensor_file: options.SensorFile = None,
    engine: options.Engine = "auto",
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Predict the semantic voxel grid of one sweep. The model needs a completion branch."""
    from models.clouds.preprocessing.sweep import read_sweep
    from models.datasets.semantic_kitti import parse_pose
    from models.js3c.serialisation.completion_file import read_completion_file
    from models.runtime.threads import configure_threads
    from models.segmentation.completion import Completer
    from models.segmentation.completion_pipeline import complete_sweep, encode_completed_scene
    from workers.model_registry import resolve_model

    output_format = output_path.suffix.lower().removeprefix(".")
    check_choice("the extension of --out", output_format, OUTPUT_FORMATS)
    pose_matrix = parse_pose(pose, "--pose") if pose else None
    resolved = resolve_model(model)
    config, state = read_completion_file(resolved.directory, resolved.manifest)
    sweep = read_sweep(scan_path, options.read_sensor(sensor_file), resolved.manifest.data)
    with protect_outputs([output_path], Provenance.from_inputs("complete", scan_path), overwrite):
        configure_threads(threads)
        runtime = RuntimeOptions(engine, precision, device, threads)
        scene = complete_sweep(
            Completer(resolved.manifest, config, state, runtime), sweep, pose_matrix
        )
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_bytes(encode_completed_scene(scene, output_format))
    for warning in scene.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    print(f"{output_path}: {(scene.classes > 0).sum():,} occupied voxels")
