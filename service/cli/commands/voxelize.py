"""The `echosweep voxelize` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from models.errors import InputError
from service.cli import options
from service.cli.progress import track_progress

DatasetRoot = Annotated[
    Path,
    Argument(
        metavar="DATASET",
        help="Posed, labelled sweeps in the SemanticKITTI layout.",
        exists=True,
        file_okay=False,
    ),
]
OutputDirectory = Annotated[
    Path | None, Option("--out", "-o", help="The output directory. Default: the data set's.")
]
Split = Annotated[str, Option("--split", help="Sequences or frame ranges, such as 00,03:100-249.")]
SweepCount = Annotated[
    int, Option("--sweeps", min=1, help="The frames merged into a target, starting at its own.")
]
FrameStride = Annotated[int, Option("--every", min=1, help="The frame interval between targets.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing voxel files.")]


def voxelize_dataset(
    dataset_root: DatasetRoot,
    output_directory: OutputDirectory = None,
    split: Split = "all",
    sweep_count: SweepCount = 70,
    frame_stride: FrameStride = 5,
    overwrite: Overwrite = False,
    sensor_file: options.SensorFile = None,
) -> None:
    """Merge posed sweeps into scene-completion targets."""
    from models.datasets.completion.targets import TargetPlan
    from models.datasets.semantic_kitti import find_frames, group_by_sequence
    from models.datasets.splits import select_frames

    frames = select_frames(find_frames([dataset_root], output_directory), split)
    sequences = group_by_sequence([frame for frame in frames if frame.label_path])
    if not sequences:
        raise InputError(f"no selected scan of {dataset_root} has the .label file a target needs")
    plans = [TargetPlan.from_frames(sequence, frame_stride, overwrite) for sequence in sequences]
    for plan in plans:
        if plan.is_stationary:
            print(
                f"warning: every pose of sequence {plan.frames[0].sequence} is the same, so its "
                "targets are correct only if the sensor was stationary",
                file=sys.stderr,
            )
    sensor = options.read_sensor(sensor_file)
    target_count = sum(len(plan.pending_indices) for plan in plans)
    written_frames = (frame for plan in plans for frame in plan.write_targets(sweep_count, sensor))
    for _ in track_progress(written_frames, "Merging", target_count):
        pass
    existing_count = sum(plan.existing_count for plan in plans)
    print(
        f"Wrote {target_count} targets under {output_directory or dataset_root}"
        + (f", and kept {existing_count}" if existing_count else "")
    )
