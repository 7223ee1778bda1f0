"""Reading and writing an exported model: a directory with a manifest, weights and an ONNX graph."""

import hashlib
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import safetensors.torch

from models.atomic_file import write_atomically
from models.errors import ModelError
from models.js3c.network import SegmentationNet
from models.js3c.serialisation.manifest import (
    COMPLETION_FILENAME,
    GRAPH_FILENAME,
    MANIFEST_FILENAME,
    WEIGHTS_FILENAME,
    Manifest,
    read_manifest,
)
from models.js3c.serialisation.weights import build_network


def load_model(directory: Path) -> tuple[Manifest, SegmentationNet]:
    """Return the manifest and the network of the model in `directory`."""
    manifest = read_manifest(directory)
    state = safetensors.torch.load(read_model_file(directory, manifest, WEIGHTS_FILENAME))
    return manifest, build_network(manifest, state)


def read_model_file(directory: Path, manifest: Manifest, filename: str) -> bytes:
    """Read one of a model's files and verify its hash, so that a digest identifies the weights."""
    path = directory / filename
    if not path.is_file():
        raise ModelError(f"the model {directory.name} lacks {filename}: copy the whole directory")
    contents = path.read_bytes()
    if hashlib.sha256(contents).hexdigest() != manifest.files.get(filename):
        raise ModelError(
            f"{filename} of the model {directory.name} does not match the hash in its "
            f"{MANIFEST_FILENAME}: copy or export the model again"
        )
    return contents


def write_model(
    directory: Path, manifest: Manifest, file_contents: Mapping[str, bytes]
) -> Manifest:
    """Write a model's files, and return `manifest` with their hashes.

    An existing model in `directory` is replaced only after every new file has been written.
    """
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in file_contents.items()}
    manifest = replace(manifest, files=hashes)
    with ExitStack() as stack:  # It exits in reverse order, so the manifest is renamed last.
        for name, data in {MANIFEST_FILENAME: manifest.to_json().encode(), **file_contents}.items():
            stack.enter_context(write_atomically(directory / name)).write_bytes(data)
    for name in {GRAPH_FILENAME, COMPLETION_FILENAME}.difference(file_contents):
        (directory / name).unlink(missing_ok=True)
    return manifest
