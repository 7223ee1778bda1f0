"""The `Client` class, which has one method for each operation of the HTTP API."""

import json
import math
import os
import re
import secrets
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack
from urllib.parse import quote

import httpx
import numpy as np
from numpy.typing import NDArray

from echosweep_client import errors
from echosweep_client.batch import ExistingPolicy, assign_output_paths, label_files
from echosweep_client.cancellation import sleep_unless_cancelled
from echosweep_client.options import ReconstructOptions, SegmentOptions, format_query
from echosweep_client.progress import ProgressBar
from echosweep_client.results import FolderReport, Job, Segmentation
from echosweep_client.streams import (
    Capture,
    Cloud,
    PathLike,
    RewindableBody,
    open_capture,
    open_cloud_body,
    save_body,
)
from echosweep_client.transport import Transport

# The postfix is the server's estimate of the remaining time, which accounts for the job's stages.
_JOB_BAR_FORMAT = "{l_bar}{bar}| [{elapsed}{postfix}]"


class Client:
    """A thread-safe client of one server.

    `url` and `api_key` default to ECHOSWEEP_URL and ECHOSWEEP_API_KEY. `timeout` is the read and
    write timeout in seconds. `retry_seconds` limits how long a request is retried while the server
    is overloaded or restarting.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float = 600,
        retry_seconds: float = 300,
    ) -> None:
        url = url or os.environ.get("ECHOSWEEP_URL") or "http://127.0.0.1:8000"
        api_key = os.environ.get("ECHOSWEEP_API_KEY") if api_key is None else api_key
        self._transport = Transport(url, api_key, timeout, retry_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def models(self) -> dict[str, dict[str, Any]]:
        """Return the served models by name, each with its digest and classes."""
        listing = self._transport.request_json("GET", "/models")
        return {model["name"]: model for model in listing["models"]}

    def segment(self, cloud: Cloud, **options: Unpack[SegmentOptions]) -> Segmentation:
        """Label `cloud`, which is an array with one row per point, a path, or a file's bytes."""
        query = _format_segment_query(options, "npz")
        with open_cloud_body(cloud) as body_options:
            data = self._transport.send_request(
                "POST", "/segment", httpx.Response.read, params=query, **body_options
            )
        result = Segmentation.from_npz(data)
        _emit_warnings(result.warnings)
        return result

    def segment_to(self, cloud: Cloud, out: PathLike, **options: Unpack[SegmentOptions]) -> Path:
        """Label `cloud` into the file `out`, whose extension selects the format."""
        path = Path(out)
        if not path.suffix:
            raise errors.InputError(f"out {path} needs an extension, such as .label or .ply")
        if isinstance(cloud, str | os.PathLike) and path.exists() and path.samefile(Path(cloud)):
            raise errors.InputError(f"out {path} is the input: pass another path")
        _emit_warnings(self._label_into_file(cloud, path, options))
        return path

    def segment_folder(
        self,
        source: PathLike,
        out: PathLike,
        *,
        output: str = "label",
        pattern: str | None = None,
        existing: ExistingPolicy = "refuse",
        parallel: int = 4,
        progress: bool = True,
        **options: Unpack[SegmentOptions],
    ) -> FolderReport:
        """Label the clouds under `source`, or the files that match `pattern`, into `out`.

        A failed file does not stop the others. `FolderError` is then raised last, with the report.
        """
        outputs = assign_output_paths(Path(source), Path(out), pattern, output.lstrip(".").lower())
        label_file = partial(self._label_into_file, options=options)
        report = label_files(label_file, outputs, existing, parallel, progress)
        if report.warnings:
            path = min(report.warnings)
            summary = f"{len(report.warnings):,} of {len(outputs):,} files have warnings"
            _emit_warnings([f"{summary}, such as {path}: {report.warnings[path][0]}"])
        if report.failed:
            path = min(report.failed)
            summary = f"{len(report.failed):,} of {len(outputs):,} files failed"
            error = errors.FolderError(f"{summary}, such as {path}: {report.failed[path]}")
            error.report = report
            raise error
        return report

    def submit(
        self,
        capture: Capture,
        *,
        idempotency_key: str | None = None,
        progress: bool = True,
        **options: Unpack[ReconstructOptions],
    ) -> Job:
        """Start a reconstruction of `capture`: a path, a file's bytes, or a dict of arrays.

        The retries of one call share an idempotency key, so they create one job. Pass
        `idempotency_key` to deduplicate across calls.
        """
        headers = {"Idempotency-Key": quote(idempotency_key or secrets.token_hex(16))}
        with (
            open_capture(capture) as file,
            ProgressBar(progress, desc="uploading", unit="B", unit_scale=True) as bar,
        ):
            body = RewindableBody(file, lambda sent_bytes: bar.update(sent_bytes - bar.n))
            bar.total = body.size
            document = self._transport.request_json(
                "POST",
                "/reconstruct",
                params=format_query(options),
                content=body,
                headers=body.headers | headers,
            )
        return Job.from_json(document)

    def job(self, job: Job | str) -> Job:
        """Fetch the current state of `job`, which is a `Job` or its id."""
        return Job.from_json(self._transport.request_json("GET", _get_job_path(job)))

    def jobs(self) -> Iterator[Job]:
        """Yield all jobs of this API key's tenant, newest first."""
        query: dict[str, str] | None = {}
        while query is not None:
            page = self._transport.request_json("GET", "/reconstruct", params=query)
            yield from map(Job.from_json, page["jobs"])
            query = {"cursor": page["next"]} if page["next"] else None

    def wait(self, job: Job | str, *, timeout: float = math.inf, progress: bool = True) -> Job:
        """Return `job` once it has succeeded. Raise `JobError` if it fails or is cancelled."""
        with ProgressBar(progress, total=1, bar_format=_JOB_BAR_FORMAT, miniters=0) as bar:
            for snapshot in self._poll_job(job, timeout):
                eta_s = snapshot.seconds_left
                eta_text = "" if eta_s is None else f"{bar.format_interval(eta_s)} remaining"
                bar.set_postfix_str(eta_text, refresh=False)
                description = snapshot.status if snapshot.ended else snapshot.stage
                bar.set_description(description, refresh=False)
                bar.update(snapshot.progress - bar.n)
        if snapshot.status != "succeeded":
            outcome = f"was {snapshot.status}"
            if snapshot.status == "failed":
                outcome = f"failed: {snapshot.error}"
            error = errors.JobError(f"job {snapshot.id} {outcome}")
            error.job = snapshot
            raise error
        _emit_warnings(snapshot.warnings)
        return snapshot

    def cancel(self, job: Job | str) -> Job:
        """Cancel `job`. A job that has already ended is unchanged."""
        return Job.from_json(self._transport.request_json("POST", f"{_get_job_path(job)}/cancel"))

    def delete(self, job: Job | str) -> None:
        """Delete `job` and its files, and stop it if it is running."""
        self.job(job)
        with suppress(errors.NotFoundError):  # The job existed, so a 404 is a retry's response.
            self._transport.send_request("DELETE", _get_job_path(job), httpx.Response.read)

    def download(
        self, job: Job | str, folder: PathLike, names: Iterable[str] | None = None
    ) -> dict[str, Path]:
        """Save the result files `names`, or by default all of them, in the directory `folder`."""
        if names is None and not (names := (job := self.job(job)).files):
            raise errors.NotFoundError(f"job {job.id} has no files: its status is {job.status}")
        filenames = [names] if isinstance(names, str) else names
        paths = {_validate_name(name): Path(folder, name) for name in filenames}
        for name, path in paths.items():
            url_path = f"{_get_job_path(job)}/files/{name}"
            self._transport.send_request("GET", url_path, partial(save_body, path=path))
        return paths

    def depth(self, job: Job | str) -> dict[str, NDArray[Any]]:
        """Return the arrays of the job's depth.npz, such as `foreground` and `hidden`."""
        with tempfile.TemporaryDirectory() as directory:
            (path,) = self.download(job, directory, ["depth.npz"]).values()
            with np.load(path) as arrays:
                return dict(arrays)

    def _poll_job(self, job: Job | str, timeout: float) -> Iterator[Job]:
        """Yield snapshots of `job` until it ends. Raise `WaitTimeout` after `timeout` seconds."""
        path, start_time = _get_job_path(job), time.monotonic()
        while True:
            remaining_s = start_time + timeout - time.monotonic()
            retry_seconds = min(self._transport.retry_seconds, remaining_s)
            document = self._transport.request_json("GET", path, retry_seconds=retry_seconds)
            yield (job := Job.from_json(document))
            if job.ended:
                return
            if (elapsed_s := time.monotonic() - start_time) >= timeout:
                raise errors.WaitTimeout(f"job {job.id} is {job.status} after {timeout=:g} s")
            # The interval grows with the elapsed time, so polling adds about 2% to the wait.
            sleep_unless_cancelled(min(0.1 + elapsed_s / 50, 2, timeout - elapsed_s))

    def _label_into_file(self, cloud: Cloud, path: Path, options: SegmentOptions) -> list[str]:
        """Write the labelled `cloud` to `path`, and return the server's warnings."""

        def save_response(response: httpx.Response) -> list[str]:
            save_body(response, path)
            return list(json.loads(response.headers.get("X-Warnings", "[]")))

        query = _format_segment_query(options, path.suffix[1:])
        with open_cloud_body(cloud) as body_options:
            return self._transport.send_request(
                "POST", "/segment", save_response, params=query, **body_options
            )


def _format_segment_query(options: SegmentOptions, output_format: str) -> dict[str, str]:
    if "output" in options:
        raise errors.InputError(
            "output is not an option of this method: use segment_to, which selects the format "
            "from the extension of out"
        )
    return format_query({**options, "output": output_format})


def _get_job_path(job: Job | str) -> str:
    return f"/reconstruct/{_validate_name(job.id if isinstance(job, Job) else job)}"


def _validate_name(name: str) -> str:
    """Return `name` if it is safe as one component of a URL or a file path."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise errors.NotFoundError(f"{name!r} is not a valid job id or result filename")
    return name


def _emit_warnings(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, errors.ServerWarning, stacklevel=3)
