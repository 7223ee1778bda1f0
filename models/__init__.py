"""The numerical code. It has no dependency on HTTP, Redis or the terminal."""

import os

# Both variables are read when torch and Numba are imported. OpenMP gives them one thread pool.
os.environ.setdefault("NUMBA_THREADING_LAYER_PRIORITY", "omp tbb workqueue")
# By default an idle OpenMP thread spins for milliseconds, which makes a vote several times slower
# under CPU contention. This spin count is enough for the interval between two layers.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
