"""Record the snapshots from the current code: `python -m tests.contracts.record names|results`.

`names` adds new public names to the snapshots and never removes a line. `results` replaces the
seeded results, after an intended change of an algorithm. `samples DIRECTORY` writes one file of
each stored format into a new directory, for a release that introduces a format version.
"""

import base64
import json
import shutil
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tests.contracts import public_names, samples
from tests.support.servers import Sandbox, wait_until

JOB_STEPS, INTERRUPT_STEP = 100, 70


def serve_with_finished_job(sandbox, directory):
    http = sandbox.start_server(**samples.create_server_settings(directory)).wait_until_ready().http
    return http, samples.wait_for_job(http, samples.submit_job(http, steps=1))["id"]


def record_names(sandbox, directory):
    http, job_id = serve_with_finished_job(sandbox, directory)
    descriptions = {
        "command_line": public_names.describe_command_line(),
        "settings": public_names.describe_settings(),
        "client": public_names.describe_client(),
        "openapi": public_names.describe_openapi(http),
        "metrics": public_names.describe_metrics(http),
        "outputs": public_names.describe_outputs(http, job_id),
    }
    for name, lines in descriptions.items():
        path = samples.SNAPSHOTS / f"{name}.txt"
        existing_lines = public_names.read_snapshot(name) if path.exists() else set()
        path.write_text("".join(f"{line}\n" for line in sorted(lines | existing_lines)))


def record_results(sandbox, directory):
    results = samples.compute_seeded_results(*serve_with_finished_job(sandbox, directory))
    np.savez_compressed(samples.SNAPSHOTS / "seeded_results.npz", **results)


def record_inputs(directory, output_directory):
    scan_flags = ("--beams", 8, "--columns", 64)
    capture_flags = ("--size", "tiny", "--views", 2, "--rows", 12, "--columns", 16)
    samples.run_command("simulate", "street", "-o", directory / "scan.bin", *scan_flags)
    for name in ("capture.npz", "capture.h5"):
        samples.run_command("simulate", "screen", "-o", directory / name, *capture_flags)
    for name in ("scan.bin", "capture.npz", "capture.clean.npz", "capture.h5"):
        shutil.copy(directory / name, output_directory)
    samples.run_command(
        *("segment", directory / "scan.bin", "-o", output_directory / "labelled"),
        *("--output", "label", "--model", samples.MODEL, *samples.RUNTIME_FLAGS),
    )


def record_store(sandbox, directory, output_directory):
    """Record a succeeded job, a cancelled job, and a job that SIGTERM interrupted in its fit."""
    server = sandbox.start_server(**samples.create_server_settings(directory)).wait_until_ready()
    http = server.http
    succeeded_id = samples.submit_job(http, JOB_STEPS, {"Idempotency-Key": "stored-key"})
    cancelled_id = samples.submit_job(http, JOB_STEPS)
    http.post(f"/reconstruct/{cancelled_id}/cancel").raise_for_status()
    jobs = {
        "succeeded": samples.wait_for_job(http, succeeded_id),
        "cancelled": samples.wait_for_job(http, cancelled_id),
    }
    interrupted_id = samples.submit_job(http, JOB_STEPS)
    samples.wait_for_job(http, interrupted_id, lambda job: job["step"] >= INTERRUPT_STEP)
    server.terminate()
    store = directory / "store"
    (checkpoint,) = store.glob(f"data/*/{interrupted_id}/checkpoints/fit")
    step = int(samples.load_arrays(checkpoint.read_bytes())["done"])
    jobs["interrupted"] = {"id": interrupted_id, "step": step}
    (output_directory / "jobs.json").write_text(json.dumps(jobs, indent=1) + "\n")
    (results,) = store.glob(f"data/*/{succeeded_id}/results/*")
    shutil.move(results, output_directory / "result")  # stored once; `extract_store` restores it
    with tarfile.open(output_directory / "store.tar.xz", "w:xz") as archive:
        archive.add(store, ".")


def encode_bytes(data):
    return base64.b64encode(data).decode()


def record_queue(sandbox, directory, output_directory):
    """Record what an API process without workers leaves in Redis for a scan and for a job."""
    redis = sandbox.start_redis()
    client, settings = redis.client, samples.create_server_settings(directory)
    server = sandbox.start_server(redis_url=redis.url, **settings).wait_until_ready()
    streams = [f"echosweep-{name}:stream" for name in ("segment", "reconstruct")]
    with ThreadPoolExecutor() as executor:
        executor.submit(samples.segment_scan, server.http, output="npz", logits=True, votes=3)
        wait_until(lambda: all(map(client.xlen, streams)), "both messages")
        entries = {}
        for key in sorted(client.scan_iter()):
            match client.type(key):
                case b"string":
                    entries[key.decode()] = {"string": encode_bytes(client.get(key))}
                case b"hash" | b"stream" as key_type:
                    is_hash = key_type == b"hash"
                    fields = client.hgetall(key) if is_hash else client.xrange(key)[0][1]
                    encoded = {name.decode(): encode_bytes(item) for name, item in fields.items()}
                    entries[key.decode()] = {key_type.decode(): encoded}
        server.kill()
    (output_directory / "redis.json").write_text(json.dumps(entries, indent=1) + "\n")


def record_samples(sandbox, directory, output_directory):
    output_directory = Path(output_directory).resolve()
    output_directory.mkdir()
    record_inputs(directory, output_directory)
    record_store(sandbox, directory, output_directory)
    record_queue(sandbox, directory, output_directory)


if __name__ == "__main__":
    recorders = {"names": record_names, "results": record_results, "samples": record_samples}
    with TemporaryDirectory() as temporary, Sandbox(Path(temporary)) as sandbox:
        recorders[sys.argv[1]](sandbox, Path(temporary), *sys.argv[2:])
