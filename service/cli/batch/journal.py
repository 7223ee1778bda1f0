"""The provenance of each file in an output directory, so that a rerun can resume safely."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import NamedTuple, Self

from models.atomic_file import require_replaceable, write_atomically
from models.errors import InputError

JOURNAL_FILENAME = ".echosweep-ledger.jsonl"
FORMAT_VERSION = 1
_SEGMENT_COMMAND = "segment"
_DIGEST_LENGTH = 32


class OutputState(Enum):
    """The state of an output path. Each value completes the sentence "The file ..."."""

    PENDING = "is missing, or its input has changed"
    UP_TO_DATE = "is up to date"
    EDITED = "was edited after it was written"
    OTHER_SETTINGS = "was written with other settings or another model"
    OTHER_INPUT = "was written from another input"
    UNTRACKED = "was not written by an earlier run into this directory"


@dataclass(frozen=True)
class Provenance:
    """The input and the settings from which an output was computed."""

    source: str  # the input's absolute path, or the identifier of a bag's topic
    input_digest: str
    settings_digest: str
    command: str = _SEGMENT_COMMAND

    @classmethod
    def from_inputs(cls, command: str, *inputs: object) -> Self:
        """Identify `inputs` without reading them: a path by its location, else by its `str`."""
        names = [str(item.resolve() if isinstance(item, Path) else item) for item in inputs]
        digest = compute_digest(json.dumps([command, names]).encode())
        return cls(source=digest, input_digest=digest, settings_digest="", command=command)

    @classmethod
    def from_json(cls, document: dict[str, str], command: str) -> Self:
        return cls(document["source"], document["content"], document["settings"], command)

    def to_json(self) -> dict[str, str]:
        return {
            "source": self.source,
            "content": self.input_digest,
            "settings": self.settings_digest,
        }


class _Entry(NamedTuple):
    provenance: Provenance
    output_digest: str


def compute_digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]


class OutputJournal:
    """An append-only journal with one JSON line per output, which tolerates a crash at any time."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._entries: dict[str, list[_Entry]] = defaultdict(list)
        self.path = path = directory / JOURNAL_FILENAME
        for line in path.read_bytes().splitlines() if path.exists() else ():
            try:
                record = json.loads(line)
                if (version := record["format_version"]) > FORMAT_VERSION:
                    raise InputError(
                        f"{path} has format_version {version}, and this release reads "
                        f"{FORMAT_VERSION}: upgrade echosweep"
                    )
                command = record.get("command", _SEGMENT_COMMAND)
                entry = _Entry(Provenance.from_json(record["origin"], command), record["digest"])
                self._entries[record["output"]].append(entry)
            except (ValueError, KeyError, TypeError):
                continue  # A crash truncated this line before its output was written.

    def has_output(self, path: Path) -> bool:
        """Return whether `segment` wrote `path`. Another command's output can be its input."""
        entries = path.is_relative_to(self.directory) and self._entries.get(self._get_key(path))
        return bool(entries and entries[-1].provenance.command == _SEGMENT_COMMAND)

    def list_derived_outputs(self, input_directory: Path) -> set[Path]:
        """Return the outputs whose inputs still exist under `input_directory`."""
        sources = {key: Path(items[-1].provenance.source) for key, items in self._entries.items()}
        return {
            self.directory / key
            for key, source in sources.items()
            if source.is_relative_to(input_directory) and source.exists()
        }

    def get_state(self, path: Path, requested: Provenance) -> OutputState:
        """Compare the file at `path` with the output that `requested` describes."""
        if not path.exists():
            return OutputState.PENDING
        entries = self._entries.get(self._get_key(path))
        if not entries:
            return OutputState.UNTRACKED
        actual_digest = _compute_file_digest(path)
        matches = [entry.provenance for entry in entries if entry.output_digest == actual_digest]
        requested_digests = requested.input_digest, requested.settings_digest
        if any((item.input_digest, item.settings_digest) == requested_digests for item in matches):
            return OutputState.UP_TO_DATE
        latest = matches[-1] if matches else entries[-1].provenance
        if latest.source != requested.source and latest.input_digest != requested.input_digest:
            return OutputState.OTHER_INPUT
        if not matches:
            return OutputState.EDITED
        if latest.settings_digest != requested.settings_digest:
            return OutputState.OTHER_SETTINGS
        return OutputState.PENDING  # Only the input's content has changed.

    def write_output(self, path: Path, content: bytes, provenance: Provenance) -> None:
        """Append the entry before writing the file, so a crash leaves no untracked output."""
        require_replaceable(path)
        self._append_entry(path, _Entry(provenance, compute_digest(content)))
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)

    def record_output(self, path: Path, provenance: Provenance) -> None:
        """Append the entry for a file that the caller has written."""
        self._append_entry(path, _Entry(provenance, _compute_file_digest(path)))

    def _append_entry(self, path: Path, entry: _Entry) -> None:
        key = self._get_key(path)
        record = {
            "format_version": FORMAT_VERSION,
            "output": key,
            "digest": entry.output_digest,
            "origin": entry.provenance.to_json(),
            "command": entry.provenance.command,
        }
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            with self.path.open("a") as file:
                file.write("\n" + json.dumps(record))
        except OSError as error:  # The error of a failed write has no filename.
            raise OSError(error.errno, error.strerror, str(self.path)) from error
        self._entries[key].append(entry)

    def _get_key(self, path: Path) -> str:
        return path.relative_to(self.directory).as_posix()
