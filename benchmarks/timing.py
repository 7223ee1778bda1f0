"""Interleaved timing, which exposes every implementation to the same machine noise."""

import statistics
import time
from collections.abc import Callable, Mapping

type Clock = Callable[[], float]


def measure_seconds(function: Callable[[], object], clock: Clock = time.perf_counter) -> float:
    """Call `function` and return the time that elapsed on `clock`."""
    start = clock()
    function()
    return clock() - start


def measure_median_times(
    functions: Mapping[str, Callable[[], object]],
    rounds: int,
    pause_s: float = 0,
    clock: Clock = time.perf_counter,
) -> dict[str, float]:
    """Return each function's median seconds over `rounds` interleaved rounds, after a warm-up.

    `pause_s` precedes each call, so that the threads of another process stop spin-waiting.
    """
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            time.sleep(pause_s)
            seconds[name].append(measure_seconds(function, clock))
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}
