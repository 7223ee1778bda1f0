"""The file-to-file reconstruction entry point, shared by the command line and the workers."""

from collections.abc import Callable
from pathlib import Path

import torch

from models.errors import LimitError
from models.runtime.options import RuntimeOptions
from models.runtime.threads import configure_threads
from models.spl.backends.registry import select_kernels
from models.spl.capture.reader import open_capture
from models.spl.checkpoint import compute_checkpoint_identity
from models.spl.job import RESULT_FILES, CheckpointStore, ProgressListener, ReconstructionResult
from models.spl.progress import ProgressTracker
from models.spl.reconstruction import reconstruct_scene
from models.spl.results import write_results
from models.spl.settings import CaptureLimits, ReconstructionSettings


def reconstruct_capture(
    capture_path: Path,
    output_directory: Path,
    settings: ReconstructionSettings = ReconstructionSettings(),
    *,
    progress: ProgressListener | None = None,
    checkpoints: CheckpointStore | None = None,
    pause: Callable[[], bool] | None = None,
    runtime: RuntimeOptions = RuntimeOptions(),
    limits: CaptureLimits = CaptureLimits(),
) -> ReconstructionResult:
    """Reconstruct the capture at `capture_path`, and write `RESULT_FILES` to `output_directory`.

    `pause` is polled several times per second. When it returns True, the job saves its state to
    `checkpoints` and raises `JobPaused`. A call with the same capture and settings resumes it.
    """
    tracker = ProgressTracker(progress, checkpoints, pause)
    with open_capture(capture_path, settings, limits) as capture:
        thread_count, kernels = configure_threads(runtime.threads), select_kernels(runtime)
        if checkpoints:
            with tracker.track_stage("calibrating") as report_progress:
                tracker.checkpoint_identity = compute_checkpoint_identity(
                    capture_path, settings, report_progress
                )
        try:
            reconstruction = reconstruct_scene(capture, settings, kernels, tracker)
        except torch.OutOfMemoryError:
            raise LimitError(
                f"the capture does not fit in the free memory of {kernels.device}: use fewer "
                "views, or a device with more memory"
            ) from None
        report = write_results(
            output_directory, reconstruction, capture, settings, thread_count, tracker
        )
    return ReconstructionResult(
        tuple(RESULT_FILES), tuple(tracker.warnings), tracker.resumed_from_step, report
    )
