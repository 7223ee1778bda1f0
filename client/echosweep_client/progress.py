"""The tqdm progress bar, without side effects on the calling program."""

import sys
import threading
from typing import Any

from tqdm import tqdm


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """A bar on stderr that starts no thread and no process."""

    monitor_interval = 0

    def __init__(self, is_enabled: bool, **options: Any) -> None:
        super().__init__(disable=not is_enabled or sys.stderr is None, **options)


# The default lock is a multiprocessing one. Creating it starts a resource tracker process, and
# makes the program's later call of `multiprocessing.set_start_method` fail.
ProgressBar.set_lock(threading.RLock())
