"""Measures the latency that HTTP and the embedded queue add, and the start-up time of `serve`.

python -m benchmarks.http_overhead [--model DIRECTORY] [SCAN.bin ...]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

from benchmarks.timing import measure_seconds
from models.datasets.synthetic.street import simulate_sweep
from models.js3c.serialisation.manifest import STARTER_DIRECTORY
from models.segmentation.options import SegmentOptions
from models.segmentation.pipeline import segment_file, warm_up_pipeline
from models.segmentation.segmenter import Segmenter
from tests.support.servers import Sandbox


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", nargs="*", type=Path, help="default: a simulated sweep")
    parser.add_argument("--model", type=Path, default=STARTER_DIRECTORY)
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    model_directory = arguments.model.resolve()
    scans = [path.read_bytes() for path in arguments.scans] or [simulate_sweep().points.tobytes()]
    scans = (scans * 10)[:10]

    segmenter = Segmenter(model_directory)
    warm_up_pipeline(segmenter)
    options = SegmentOptions(output="label", votes=1)

    with tempfile.TemporaryDirectory() as directory, Sandbox(Path(directory)) as sandbox:
        (Path(directory) / "models").mkdir()
        (Path(directory) / "models" / "starter").symlink_to(model_directory)
        start = time.perf_counter()
        server = sandbox.start_server(models=Path(directory) / "models").wait_until_ready()
        print(f"ready after {time.perf_counter() - start:.1f} s")
        connection = HTTPConnection(server.url.removeprefix("http://"))
        stages: dict[str, list[float]] = {}

        def segment_in_process(scan: bytes) -> bytes:
            return segment_file(scan, options, segmenter).body

        def segment_over_http(scan: bytes) -> bytes:
            connection.request("POST", "/segment?output=label&votes=1", scan)
            reply = connection.getresponse()
            for stage in reply.headers["Server-Timing"].split(", "):
                name, duration_ms = stage.split(";dur=")
                stages.setdefault(name, []).append(float(duration_ms))
            return reply.read()

        print(f"first request {_measure_milliseconds(segment_over_http, scans[0]):.1f} ms")
        assert segment_over_http(scans[0]) == segment_in_process(scans[0])
        times: dict[Callable[[bytes], bytes], list[float]] = {
            segment_in_process: [],
            segment_over_http: [],
        }
        for _ in range(arguments.rounds):
            # The two alternate to share machine noise, and pause to let spin-waiting threads sleep.
            for segment_scan, duration_ms in times.items():
                time.sleep(0.3)
                segment_scan(scans[-1])
                duration_ms += [_measure_milliseconds(segment_scan, scan) for scan in scans]

    direct, served = median(times[segment_in_process]), median(times[segment_over_http])
    print(f"in process {direct:.1f} ms, over HTTP {served:.1f} ms: {served / direct - 1:+.1%}")
    print(", ".join(f"{name} {median(duration_ms):.2f}" for name, duration_ms in stages.items()))


def _measure_milliseconds(segment_scan: Callable[[bytes], bytes], scan: bytes) -> float:
    return 1e3 * measure_seconds(lambda: segment_scan(scan))


if __name__ == "__main__":
    main()
