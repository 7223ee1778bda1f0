"""The metadata of an exported model. This module imports no numerical library.

A model is a directory with the manifest, `head.json`, and the files whose hashes it lists. The
names, order and defaults of the dataclass fields determine the model's digest.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from models.clouds.class_schemes import Category, ClassScheme
from models.clouds.preprocessing.training_statistics import TrainingData
from models.errors import ModelError
from models.js3c.architecture import Architecture

FORMAT_VERSION = 1
MANIFEST_FILENAME = "head.json"
WEIGHTS_FILENAME = "weights.safetensors"
GRAPH_FILENAME = "graph.onnx"
COMPLETION_FILENAME = "completion.safetensors"
MAX_VOTES = 32
STARTER_DIRECTORY = Path(__file__).parents[1] / "starter"


@dataclass(frozen=True)
class Manifest:
    """The contents of `head.json`."""

    architecture: Architecture
    scheme: ClassScheme
    data: TrainingData = TrainingData()
    votes: int = 1  # the default for a request that does not set `votes`
    notice: str = ""  # the licence terms of the training data
    parent: str | None = None  # the digest of the model that this one was fine-tuned from
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each file, by filename

    def __post_init__(self) -> None:
        if type(self.votes) is not int or not 1 <= self.votes <= MAX_VOTES:
            raise ModelError(f"a model's votes must be from 1 to {MAX_VOTES}, not {self.votes!r}")
        voxels_per_metre = self.architecture.voxels_per_metre
        if not 0.01 <= voxels_per_metre <= 1000:
            raise ModelError(
                "a model's voxels must be from 0.001 to 100 m wide, so voxels_per_metre must be "
                f"from 0.01 to 1000, not {voxels_per_metre!r}"
            )

    def to_json(self) -> str:
        """Return the text of `head.json`."""
        fields = asdict(self)
        if not self.architecture.encoder_depths:  # Unused fields must not change the digest.
            del fields["architecture"]["encoder_depths"], fields["architecture"]["decoder_depths"]
        return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Parse the text of `head.json`. Raise `ModelError` if it is invalid."""
        try:
            fields = json.loads(text, object_hook=_convert_lists_to_tuples)
            version = fields.pop("format_version")
            if version != FORMAT_VERSION:
                raise ModelError(
                    f"the model has format version {version}, and this release reads version "
                    f"{FORMAT_VERSION}: upgrade echosweep"
                )
            scheme = fields.pop("scheme")
            categories = tuple(Category(**category) for category in scheme.pop("categories"))
            return cls(
                architecture=Architecture(**fields.pop("architecture")),
                scheme=ClassScheme(categories=categories, **scheme),
                data=TrainingData(**fields.pop("data")),
                **fields,
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(
                f"{MANIFEST_FILENAME} is corrupt ({error!r}): export the model again"
            ) from error

    @cached_property
    def digest(self) -> str:
        """The content hash of the settings and, through `files`, of the weights."""
        return hashlib.sha256(self.to_json().encode()).hexdigest()[:16]


def read_manifest(directory: Path) -> Manifest:
    """Return the manifest of the model in `directory`."""
    path = directory / MANIFEST_FILENAME
    if not path.is_file():
        raise ModelError(
            f"{directory} is not an exported model, which is a directory with a "
            f"{MANIFEST_FILENAME}: create one with `echosweep export CHECKPOINT -o MODEL`"
        )
    return Manifest.from_json(path.read_bytes())


def _convert_lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if type(value) is list else value for key, value in fields.items()}
