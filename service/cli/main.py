"""The entry point and the table of commands.

A command imports numerical and web libraries inside its function, so that `--help` starts quickly.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import typer

from models.errors import EchosweepError
from service.cli.commands.compare import compare_result
from service.cli.commands.complete import complete_scan
from service.cli.commands.convert import convert_files
from service.cli.commands.evaluate import evaluate_model
from service.cli.commands.export import export_checkpoint
from service.cli.commands.inspect import inspect_file
from service.cli.commands.reconstruct import reconstruct_scene
from service.cli.commands.render import render_result
from service.cli.commands.segment import segment_clouds
from service.cli.commands.serve import serve_api
from service.cli.commands.simulate.screen import simulate_screen_capture
from service.cli.commands.simulate.street import simulate_street_scans
from service.cli.commands.train import train_model
from service.cli.commands.voxelize import voxelize_dataset
from service.cli.commands.worker import start_worker
from service.cli.memory import translate_memory_errors
from workers.ipc.gc_tuning import tune_gc

type CommandTable = Mapping[str, Callable[..., None]]

COMMANDS: CommandTable = {
    "segment": segment_clouds,
    "complete": complete_scan,
    "reconstruct": reconstruct_scene,
    "render": render_result,
    "serve": serve_api,
    "worker": start_worker,
    "inspect": inspect_file,
    "convert": convert_files,
    "compare": compare_result,
    "voxelize": voxelize_dataset,
    "train": train_model,
    "evaluate": evaluate_model,
    "export": export_checkpoint,
}
SIMULATE_COMMANDS: CommandTable = {
    "street": simulate_street_scans,
    "screen": simulate_screen_capture,
}


def create_app() -> typer.Typer:
    """Return the Typer application of the `echosweep` command."""
    app = _create_group(
        COMMANDS, "LiDAR inference: label point clouds, and reconstruct scenes behind a screen."
    )
    simulate_group = _create_group(
        SIMULATE_COMMANDS, "Simulate a sample scan or capture, with its ground truth."
    )
    app.add_typer(simulate_group, name="simulate")
    return app


def _create_group(commands: CommandTable, help_text: str) -> typer.Typer:
    group = typer.Typer(
        help=help_text,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, function in commands.items():
        group.command(name)(_report_memory_errors(function))
    return group


def _report_memory_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command`, so that a failed allocation names its first argument, which is its input."""

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        value = arguments[next(iter(inspect.signature(command).parameters))]
        subject = ", ".join(map(str, value)) if isinstance(value, list) else value
        with translate_memory_errors(subject):
            command(**arguments)

    return run_command


def main() -> None:
    tune_gc()
    try:
        create_app()(prog_name="echosweep")
    except OSError as error:
        sys.exit(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
    except EchosweepError as error:
        sys.exit(f"error: {error}")
