"""Estimates the remaining time of a job."""

from models.spl.job import Progress

_MIN_STEP_TIMING_S = 1


class EtaEstimator:
    """Extrapolates from one attempt's first report, which excludes imports and compilation."""

    def __init__(self) -> None:
        self._baseline: tuple[float, Progress] | None = None  # time and content of that report
        self._step_baseline: tuple[float, int] | None = None  # time and index of the first step

    def estimate_remaining_seconds(self, progress: Progress, now: float) -> float | None:
        """Record `progress` at time `now`. Return None while there is too little to time."""
        # Resuming from a checkpoint makes the fraction jump, so it resets the baseline.
        if not self._baseline or progress.resumed_from_step != self._baseline[1].resumed_from_step:
            self._baseline, self._step_baseline = (now, progress), None
        if progress.step and not self._step_baseline:
            self._step_baseline = now, progress.step
        if progress.stage == "fitting" and (
            not self._step_baseline or now - self._step_baseline[0] < _MIN_STEP_TIMING_S
        ):
            return None
        start_time, start_progress = self._baseline
        completed_fraction = progress.fraction - start_progress.fraction
        if completed_fraction <= 0:
            return None
        remaining_s = (now - start_time) / completed_fraction * (1 - progress.fraction)
        # The fit has a fixed weight in `fraction`, which underestimates a fit with many steps.
        if self._step_baseline and progress.step > self._step_baseline[1]:
            start_time, start_step = self._step_baseline
            seconds_per_step = (now - start_time) / (progress.step - start_step)
            remaining_s = max(remaining_s, seconds_per_step * (progress.steps - progress.step))
        return round(remaining_s, 1)
