"""python -m benchmarks.features [SUITE...] [--only COLUMN] [--rounds N] [--captures DIR]

Prints a table of milliseconds. All inputs are simulated.
"""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tests.support.servers import ROOT, Sandbox


def main() -> None:
    sys.path.append(str(ROOT / "client"))  # The client is a separate distribution.
    from benchmarks.features import captures, clouds, commands, startup
    from benchmarks.features.harness import COLUMNS, Harness

    suites: dict[str, Callable[[Harness], None]] = {
        "inputs": clouds.time_input_formats,
        "outputs": clouds.time_output_formats,
        "votes": clouds.time_vote_counts,
        "sizes": clouds.time_cloud_sizes,
        "directory": clouds.time_directory,
        "warm": startup.time_warm_start,
        "cold": startup.time_cold_start,
        "commands": commands.time_commands,
        "small": partial(captures.time_reconstruction, "small"),
        "full": partial(captures.time_reconstruction, "full"),
    }
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(suites)}")
    parser.add_argument("--only", action="append", choices=COLUMNS, help="repeatable")
    parser.add_argument(
        "--rounds", type=int, default=3, help="cases under 0.3 s run five times as many"
    )
    parser.add_argument("--captures", type=Path, help="keep the simulated captures here")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"unknown suite {min(unknown)!r}: choose from {', '.join(suites)}")

    warnings.filterwarnings("ignore", module="benchmarks")  # These are the server's input warnings.
    print(f"| {'ms':42} |" + "".join(f" {column:>8} |" for column in COLUMNS))
    print(f"|{'-' * 44}|" + "---------:|" * len(COLUMNS))
    with tempfile.TemporaryDirectory() as directory, Sandbox(Path(directory)) as sandbox:
        capture_directory = Path(arguments.captures or directory).resolve()
        harness = Harness(
            sandbox, arguments.rounds, arguments.only or list(COLUMNS), capture_directory
        )
        for name in arguments.suites or suites:
            suites[name](harness)


if __name__ == "__main__":
    main()
