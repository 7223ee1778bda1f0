"""The progress bar of all commands. It writes to stderr, so stdout holds only results."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

LOG_INTERVAL_S = 10.0


class ProgressBar:
    """An animated bar on a terminal. Elsewhere, it prints one line every `LOG_INTERVAL_S`."""

    def __init__(
        self, display: "Progress", description: str, total: float | None, completed: float
    ) -> None:
        self._display = display
        self._task_id = display.add_task(
            description, total=total, completed=int(completed), note=""
        )
        self._last_log_time = time.monotonic()

    def update(
        self,
        completed: float | None = None,
        total: float | None = None,
        *,
        description: str | None = None,
        note: str | None = None,
    ) -> None:
        """Update the fields that are not None. `note` follows the bar, as in "loss 0.41"."""
        task = self._display.tasks[0]
        note = task.fields["note"] if note is None else note
        self._display.update(
            self._task_id, completed=completed, total=total, description=description, note=note
        )
        if self._display.disable and time.monotonic() - self._last_log_time >= LOG_INTERVAL_S:
            self._last_log_time = time.monotonic()
            amount = f"{task.percentage:.0f}%" if task.total else f"{task.completed:g}"
            eta = f", {task.time_remaining:.0f} s remaining" if task.time_remaining else ""
            self.print(f"{task.description}: {amount}{eta} {note}".rstrip())

    def advance(self, increment: float = 1, *, note: str | None = None) -> None:
        self.update(self._display.tasks[0].completed + increment, note=note)

    def print(self, message: str) -> None:
        """Print `message` above the bar, without interpreting markup."""
        self._display.console.print(
            message, markup=False, highlight=False, emoji=False, soft_wrap=True
        )


@contextmanager
def show_progress(
    description: str, total: float | None = None, *, completed: float = 0
) -> Iterator[ProgressBar]:
    """Show a progress bar for the duration of the context."""
    from rich import progress
    from rich.console import Console

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
    )
    bar = ProgressBar(display, description, total, completed)
    if display.disable:
        yield bar
    else:
        with display:
            yield bar


def track_progress[T](items: Iterable[T], description: str, total: float) -> Iterator[T]:
    """Yield `items`, and advance a progress bar after each one."""
    with show_progress(description, total) as bar:
        for item in items:
            yield item
            bar.advance()
