"""Avoids the garbage collector's slowest passes at process startup and exit."""

import atexit
import gc
import sys


def tune_gc() -> None:
    """Make full collections rarer, and skip the one at exit.

    Importing torch and Numba creates about half a million permanent objects. Full collections over
    them, during the imports and at exit, take a third of the run time of a short command.
    """
    young_threshold, middle_threshold, old_threshold = gc.get_threshold()
    gc.set_threshold(young_threshold, middle_threshold, 10 * old_threshold)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    """Freeze all objects, unless Triton is loaded: its bindings would report them as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()
