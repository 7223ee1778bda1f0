"""The `echosweep simulate street` command."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from models.errors import InputError
from service.cli import options as flags
from service.cli.batch.journal import Provenance
from service.cli.overwrite import protect_outputs

OutputPath = Annotated[
    Path, Option("--out", "-o", help="A .bin file for one scan, or a directory for a data set.")
]
Seed = Annotated[int, Option("--seed", min=0, help="The random seed of the street layout.")]
Beams = Annotated[int, Option("--beams", min=1, max=512, help="The number of laser beams.")]
Columns = Annotated[
    int, Option("--columns", min=1, max=16384, help="The number of azimuth steps per revolution.")
]
Sequences = Annotated[
    int, Option("--sequences", min=1, help="The number of sequences in a data set.")
]
Frames = Annotated[
    int, Option("--frames", min=1, help="The number of sweeps per sequence, one metre apart.")
]


def simulate_street_scans(
    output_path: OutputPath,
    seed: Seed = 0,
    beam_count: Beams = 64,
    column_count: Columns = 2048,
    sequence_count: Sequences = 2,
    frame_count: Frames = 5,
    overwrite: flags.Overwrite = False,
) -> None:
    """Simulate a street scan with its .label file, or a data set in the SemanticKITTI layout."""
    from models.datasets.synthetic.street import simulate_drive, simulate_sweep
    from models.datasets.synthetic.writer import write_sequence, write_sweep

    provenance = Provenance.from_inputs("simulate street", seed, beam_count, column_count)
    if output_path.suffix.lower() == ".bin":
        label_path = output_path.with_suffix(".label")
        with protect_outputs([output_path, label_path], provenance, overwrite):
            sweep = simulate_sweep(seed, beam_count, column_count)
            write_sweep(sweep, output_path, label_path)
        echo(f"{output_path}: {len(sweep.points):,} points, with ground truth in {label_path}")
        return
    if output_path.suffix and not output_path.is_dir():
        raise InputError(
            f"--out has the unsupported extension {output_path.suffix}: pass a .bin file or a "
            "directory"
        )
    directories = [output_path / "sequences" / f"{index:02d}" for index in range(sequence_count)]
    paths = [path for parent in directories for path in _list_sequence_paths(parent, frame_count)]
    # Simulated sweeps must not be mixed into another data set by accident either.
    other_paths = set(output_path.glob("sequences/*/*/*.bin")) - set(paths)
    if other_paths and not overwrite:
        raise InputError(
            f"{output_path} already holds a data set, with {min(other_paths)}: pass --overwrite "
            "to write into it, or choose another output path"
        )
    with protect_outputs(paths, provenance, overwrite, root=output_path):
        for index, directory in enumerate(directories):
            drive = simulate_drive(frame_count, seed + index, beam_count, column_count)
            write_sequence(directory, drive)
    echo(f"{output_path}: {sequence_count} sequences of {frame_count} labelled sweeps")


def _list_sequence_paths(directory: Path, frame_count: int) -> list[Path]:
    return [
        *(directory / f"velodyne/{index:06d}.bin" for index in range(frame_count)),
        *(directory / f"labels/{index:06d}.label" for index in range(frame_count)),
        directory / "poses.txt",
    ]
