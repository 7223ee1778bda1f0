"""The overwrite rule of every command that writes files.

A command replaces a file only if it wrote that file from the same input and the file is unmodified,
or if the user passes `--overwrite`. It never replaces a read-only file.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from typer import echo

from models.atomic_file import require_replaceable
from models.errors import InputError
from service.cli.batch.journal import OutputJournal, OutputState, Provenance

_PROTECTED_STATES = (OutputState.UNTRACKED, OutputState.OTHER_INPUT, OutputState.EDITED)


@contextmanager
def protect_outputs(
    output_paths: Iterable[Path], provenance: Provenance, overwrite: bool, root: Path | None = None
) -> Iterator[None]:
    """Raise unless all `output_paths` may be written, and journal those that the block writes.

    The journal is in the directory `root`, which defaults to the common parent of `output_paths`.
    """
    paths = [path.absolute() for path in output_paths]
    if not paths:
        yield
        return
    root = root.absolute() if root else Path(os.path.commonpath([path.parent for path in paths]))
    journal = OutputJournal(root)
    for path in paths:
        require_replaceable(path)
    if not overwrite:
        _require_same_origin(paths, provenance, journal)
    identities = {path: _identify_file(path) for path in paths}
    try:
        yield
    finally:  # After an interruption, the same command may replace the files written so far.
        written_paths = [
            path for path in paths if _identify_file(path) not in (None, identities[path])
        ]
        try:
            for path in written_paths:
                journal.record_output(path, provenance)
        except OSError as error:
            echo(
                f"warning: cannot update {journal.path} ({error.strerror}), so replacing the "
                "output will require --overwrite",
                err=True,
            )


def _require_same_origin(paths: list[Path], provenance: Provenance, journal: OutputJournal) -> None:
    for path in paths:
        if (state := journal.get_state(path, provenance)) in _PROTECTED_STATES:
            raise InputError(
                f"{path} exists and {state.value}: pass --overwrite to replace it, or choose "
                "another output path"
            )


def _identify_file(path: Path) -> tuple[int, int] | None:
    """Return a value that changes when `path` is written, or None if it is not a file."""
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_ino, status.st_mtime_ns
