"""State that the suites share: a directory, a loaded model, a server and a client."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from http.client import HTTPConnection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from echosweep_client import Client

from benchmarks.timing import measure_seconds
from tests.support.servers import EchosweepProcess, Sandbox

if TYPE_CHECKING:
    from models.segmentation.segmenter import Segmenter

MODEL, COMMAND, HTTP, CLIENT = COLUMNS = ("model", "command", "http", "client")
_PAUSE_S = 0.25  # Lets the previous case's spin-waiting threads sleep.
_SHORT_CALL_S = 0.3


class Harness:
    def __init__(
        self, sandbox: Sandbox, rounds: int, columns: list[str], capture_directory: Path
    ) -> None:
        self.sandbox, self.directory = sandbox, sandbox.directory
        self.rounds, self.columns, self.capture_directory = rounds, columns, capture_directory
        sandbox.env.pop("PYTHONDONTWRITEBYTECODE", None)  # Allows cached bytecode.

    @cached_property
    def segmenter(self) -> "Segmenter":
        from models.js3c.serialisation.manifest import STARTER_DIRECTORY
        from models.segmentation.segmenter import Segmenter

        return Segmenter(STARTER_DIRECTORY)

    @cached_property
    def server(self) -> EchosweepProcess:
        return self.sandbox.start_server().wait_until_ready()

    @cached_property
    def client(self) -> Client:
        return Client(self.server.url, "")

    def run_command(self, *arguments: object, **env: str) -> None:
        command = [sys.executable, "-m", "service.cli", *map(str, arguments)]
        result = subprocess.run(
            command, env=self.sandbox.env | env, cwd=self.directory, capture_output=True
        )
        if result.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr.decode()}")

    def send_request(self, method: str, path: str, file: Path | None = None) -> bytes:
        """Send a request with `http.client`, the baseline for the client library's overhead."""
        connection = HTTPConnection(self.server.url.removeprefix("http://"), blocksize=2**20)
        if file:
            with file.open("rb") as body:
                connection.request(method, path, body, {"Content-Length": str(file.stat().st_size)})
        else:
            connection.request(method, path)
        reply = connection.getresponse()
        content = reply.read()
        connection.close()
        if reply.status >= 300:
            raise RuntimeError(f"{method} {path} failed: {content.decode()}")
        return content

    def clear_directory(self, name: str) -> Path:
        """Delete the subdirectory `name`, so that no command skips or resumes, and return it."""
        shutil.rmtree(self.directory / name, ignore_errors=True)
        return self.directory / name

    def prepare_column(self, column: str) -> None:
        """Load the model or start the server that `column` needs, outside the timed call."""
        if column == MODEL:
            self.segmenter.warm_up()
        elif column != COMMAND:
            self.client.models()
        time.sleep(_PAUSE_S)

    def time_case(self, case: str, calls: Mapping[str, Callable[[], Any]]) -> None:
        """Print a row with the best time of each column's call."""
        seconds = {}
        for column in (column for column in self.columns if column in calls):
            self.prepare_column(column)
            # A long-lived process gets one warm-up call, which maps its memory.
            is_short = column != COMMAND and measure_seconds(calls[column]) < _SHORT_CALL_S
            rounds = self.rounds * (5 if is_short else 1)
            seconds[column] = min(measure_seconds(calls[column]) for _ in range(rounds))
        print_row(case, seconds)


def print_row(case: str, seconds: Mapping[str, float]) -> None:
    cells = [f"{1e3 * seconds[c]:,.0f}" if c in seconds else "" for c in COLUMNS]
    print(f"| {case:42} |" + "".join(f" {cell:>8} |" for cell in cells), flush=True)
