"""Runs the spconv baseline in another Python, because spconv has no build for Python 3.14.

The parent writes pickled scans to the child's standard input, and reads pickled labels back.
"""

import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

from models.array_types import Array


@contextmanager
def start_spconv_process(
    python: Path, model_directory: Path, scans: list[Array]
) -> Iterator[Callable[[int], Array]]:
    """Yield a function that labels `scans[index]` with spconv, in the interpreter `python`.

    The scans are transferred once, so a timed call sends one index and receives one byte per point.
    """
    command = [str(python.absolute()), "-m", "benchmarks.spconv_process", str(model_directory)]
    root = Path(__file__).parents[1]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root
    ) as child:

        def send_message(message: object) -> None:
            assert child.stdin
            pickle.dump(message, child.stdin)
            child.stdin.flush()

        def predict_labels(index: int) -> Array:
            assert child.stdout
            send_message(index)
            return np.frombuffer(pickle.load(child.stdout), np.uint8)

        send_message((torch.get_num_threads(), scans))
        yield predict_labels


def serve_requests(model_directory: Path) -> None:
    """Label the requested scans until standard input closes."""
    from benchmarks.spconv_peer import SpconvNetwork
    from models.js3c.serialisation.model_directory import load_model

    network = SpconvNetwork(load_model(model_directory)[1].freeze_for_inference())
    requests, responses = sys.stdin.buffer, sys.stdout.buffer
    thread_count, scans = pickle.load(requests)
    torch.set_num_threads(thread_count)
    with suppress(EOFError):
        while True:
            labels = network.predict_labels(torch.from_numpy(scans[pickle.load(requests)]))
            pickle.dump(labels.to(torch.uint8).numpy().tobytes(), responses)
            responses.flush()


if __name__ == "__main__":
    serve_requests(Path(sys.argv[1]))
