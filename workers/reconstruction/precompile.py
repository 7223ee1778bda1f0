"""Compiles the reconstruction kernels when a worker starts, so that its first job need not."""

import os
from pathlib import Path

from models.errors import EchosweepError
from models.runtime.options import RuntimeOptions
from workers.ipc.child import ParentChannel
from workers.ipc.parent import ChildCrashError, spawn_child
from workers.logs import log_event, log_warning
from workers.storage.temporary_directory import create_temporary_directory

_NICENESS = 5  # the same as a job in embedded mode


async def precompile_kernels(runtime: RuntimeOptions) -> None:
    """Fill the kernels' disk cache in a child process. A failure is only logged."""
    try:
        with create_temporary_directory() as directory:
            async with spawn_child("workers.reconstruction.precompile:run_sample_job") as child:
                child.send_message((directory, runtime))
                await child.receive_message()
    except (ChildCrashError, EchosweepError, OSError) as error:
        log_warning("kernel precompilation failed", error=error)
    else:
        log_event("kernels compiled")


def run_sample_job(parent: ParentChannel) -> None:
    """In the child process, reconstruct a small simulated capture, which calls every kernel."""
    directory: Path
    directory, runtime = parent.receive_message()[0]
    os.nice(_NICENESS)

    from models.spl.pipeline import reconstruct_capture
    from models.spl.settings import ReconstructionSettings
    from models.spl.simulate.screen import SimulationConfig, write_simulation

    files = write_simulation(directory, SimulationConfig.from_preset("tiny", views=2, queries=0))
    reconstruct_capture(files.capture, directory, ReconstructionSettings(steps=2), runtime=runtime)
    parent.send_message(None)
