"""The `echosweep export` command."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from models.errors import InputError
from models.js3c.serialisation.manifest import (
    COMPLETION_FILENAME,
    GRAPH_FILENAME,
    MANIFEST_FILENAME,
    MAX_VOTES,
    WEIGHTS_FILENAME,
)
from service.cli import options as flags
from service.cli.batch.journal import Provenance
from service.cli.overwrite import protect_outputs

CheckpointPath = Annotated[
    Path,
    Argument(
        metavar="CHECKPOINT",
        help="A run directory or checkpoint of `echosweep train`, or the JS3C-Net authors' .pth.",
        exists=True,
    ),
]
OutputDirectory = Annotated[
    Path, Option("--out", "-o", help="The directory to write. Its name is the model's name.")
]
Votes = Annotated[
    int | None, Option("--votes", min=1, max=MAX_VOTES, help="The model's default number of votes.")
]
Classes = Annotated[
    str | None,
    Option("--classes", help="The class scheme of a .pth file: semanticposs or a config file."),
]
VoxelSize = Annotated[
    float | None,
    Option(
        "--voxel-size",
        min=0.001,
        max=1,
        help="The voxel size of a .pth file, in metres. Default: 0.05.",
    ),
]
Compact = Annotated[bool, Option("--compact", help="Store fp16 weights and omit the ONNX graph.")]
Completion = Annotated[
    bool, Option("--completion", help="Include the scene-completion branch of a joint run.")
]


def export_checkpoint(
    checkpoint_path: CheckpointPath,
    output_directory: OutputDirectory,
    votes: Votes = None,
    classes: Classes = None,
    voxel_size_m: VoxelSize = None,
    compact: Compact = False,
    completion: Completion = False,
    overwrite: flags.Overwrite = False,
) -> None:
    """Export a checkpoint as a model directory that can be served."""
    from models.js3c.serialisation.completion_file import encode_completion_file
    from models.js3c.serialisation.export import export_model, read_checkpoint
    from models.training.config import load_scheme
    from models.training.resume import read_completion_branch
    from workers.model_registry import MODEL_NAME_PATTERN

    if output_directory.parts and output_directory.parts[0].endswith(":"):
        raise InputError("--out must be a directory, not a URL: export locally, then upload")
    replaces_model = (output_directory / MANIFEST_FILENAME).exists()
    scheme = load_scheme(classes) if classes else None
    checkpoint = read_checkpoint(checkpoint_path, scheme, voxel_size_m)
    if votes is not None:
        checkpoint = replace(checkpoint, manifest=replace(checkpoint.manifest, votes=votes))
    completion_file = None
    if completion:
        if not (branch := read_completion_branch(checkpoint)):
            raise InputError(f"{checkpoint_path} has no completion branch: omit --completion")
        completion_file = encode_completion_file(*branch, compact)
    filenames = (MANIFEST_FILENAME, WEIGHTS_FILENAME, GRAPH_FILENAME, COMPLETION_FILENAME)
    provenance = Provenance.from_inputs("export", checkpoint_path)
    with protect_outputs((output_directory / name for name in filenames), provenance, overwrite):
        manifest = export_model(checkpoint, output_directory, compact, completion_file)
    echo(
        f"{output_directory}: {len(manifest.scheme.categories)} classes, "
        f"{1 / manifest.architecture.voxels_per_metre:g} m voxels, digest {manifest.digest}"
        + ("; replaced the existing model" if replaces_model else "")
    )
    if not re.fullmatch(MODEL_NAME_PATTERN, model_name := output_directory.resolve().name):
        echo(
            f"warning: {model_name!r} cannot be served: rename it with only ASCII letters, digits "
            "and ._+-",
            err=True,
        )
