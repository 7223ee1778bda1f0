"""The `/reconstruct` routes."""

import asyncio
import hashlib
import re
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.sse import KEEPALIVE_COMMENT, EventSourceResponse, format_sse_event
from pydantic import BaseModel

from models.errors import EchosweepError, InputError
from models.spl.capture.archive import detect_archive_format
from models.spl.job import RESULT_FILES
from models.spl.settings import ReconstructionSettings
from service.api.dependencies import (
    Backend,
    get_backend,
    get_health_state,
    get_tenant_id,
    limit_open_streams,
)
from service.api.errors import describe_error_responses
from service.api.job_admission import admit_upload
from service.api.job_schemas import JobListResponse, JobOptions, JobResponse, build_job_response
from service.api.query import classify_option_errors, read_query
from service.api.uploads import Upload, describe_request_body
from workers.errors import InvalidOptionError, NotFoundError, UnavailableError
from workers.jobs.maintenance import enqueue_job
from workers.jobs.quota import estimate_job_bytes
from workers.jobs.records import JobOutcome, JobSpec, get_utc_now
from workers.jobs.repository import JOB_ID_PATTERN, Job, JobKey
from workers.jobs.resumable_uploads import ResumableUpload
from workers.logs import log_event, request_id
from workers.reconstruction.capture_check import check_stored_capture
from workers.tracing import get_trace_headers

router = APIRouter(
    prefix="/reconstruct", tags=["reconstruction"], responses=describe_error_responses(422)
)

JobId = Annotated[str, Path(description="The job's id.")]
IdempotencyKey = Annotated[
    str | None,
    Header(max_length=255, description="A retry with this key returns the first request's job."),
]
_SIGNATURE_BYTES = 8
_POLL_INTERVAL_S = 0.5
_KEEP_ALIVE_INTERVAL_S = 15  # proxies close an idle stream
_JOB_NOT_FOUND = "no job has this id for this tenant: it may have been deleted or have expired"
_NOT_FOUND_RESPONSES = describe_error_responses(404)
_EVENT_STREAM_RESPONSE: dict[str, Any] = {"content": {"text/event-stream": {}}}
_FILE_RESPONSE: dict[str, Any] = {
    "content": {media_type: {} for media_type in RESULT_FILES.values()}
}


@router.post(
    "",
    status_code=202,
    openapi_extra={"requestBody": describe_request_body("A capture in .npz or HDF5 format.")},
    responses=describe_error_responses(404, 408, 413, 429, 507),
)
async def create_job(
    request: Request,
    response: Response,
    query_options: Annotated[JobOptions, Query()],  # type: ignore[valid-type]
    idempotency_key: IdempotencyKey = None,
) -> JobResponse:
    """Start a reconstruction. The `Location` header holds the job's path."""
    backend, tenant = get_backend(request), get_tenant_id(request)
    key_hash = hashlib.sha256(idempotency_key.encode()).hexdigest() if idempotency_key else None
    spec = _build_job_spec(request, query_options, key_hash)
    body = Upload(request, "capture", backend.settings.max_capture_bytes, backend.settings)
    if spec.upload_id is not None and body.content_length:
        raise InvalidOptionError("upload replaces the request body: send only one of them")
    job = await backend.repository.find_by_idempotency_key(tenant, key_hash) if key_hash else None
    if job and spec.upload_id and job.spec.upload_id == spec.upload_id:
        spec.sha256 = job.spec.sha256  # the first request deleted the upload
    else:
        source = body if spec.upload_id is None else await _load_complete_upload(backend, spec)
        capture = _CaptureStream(source)
        if job:
            async for _ in capture.iterate_chunks():  # only the checksum is needed
                pass
            spec.sha256 = capture.checksum.hexdigest()
        else:
            job = await _accept_job(backend, spec, capture)
            if isinstance(source, ResumableUpload):
                with suppress(UnavailableError):  # it also expires
                    await source.delete_upload()
    # A job from an earlier release lacks newer options, so only its own options are compared.
    recorded_request = job.spec.sha256, job.spec.webhook, spec.options | job.spec.options
    if recorded_request != (spec.sha256, spec.webhook, spec.options):
        raise InvalidOptionError(
            "this Idempotency-Key was used with a different capture or options: use a new key"
        )
    if not job.outcome:
        with suppress(UnavailableError):  # the maintenance task enqueues it from its record
            await enqueue_job(backend.job_queue, job.key)
    response.headers["Location"] = f"/reconstruct/{job.spec.id}"
    return build_job_response(job, backend.settings)


@router.get("")
async def list_jobs(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=200, description="The page size.")] = 50,
    cursor: Annotated[
        str | None,
        Query(pattern=f"^{JOB_ID_PATTERN}$", description="The previous page's `next` value."),
    ] = None,
) -> JobListResponse:
    """List the tenant's jobs, newest first."""
    backend = get_backend(request)
    jobs, next_cursor = await backend.repository.list_jobs(get_tenant_id(request), limit, cursor)
    return JobListResponse(
        jobs=[build_job_response(job, backend.settings) for job in jobs], next=next_cursor
    )


@router.get("/{id}", responses=_NOT_FOUND_RESPONSES)
async def get_job(request: Request, id: JobId) -> JobResponse:
    """Return one job."""
    return build_job_response(await load_job(request, id), get_backend(request).settings)


# With `response_class=EventSourceResponse`, status 200 would be sent before the job is looked up.
@router.get(
    "/{id}/events",
    response_class=Response,
    responses={200: _EVENT_STREAM_RESPONSE, **describe_error_responses(404, 429)},
    dependencies=[Depends(limit_open_streams)],
)
async def stream_job_events(request: Request, id: JobId) -> Response:
    """Send the job as a server-sent event whenever it changes, until it finishes."""
    job = await load_job(request, id)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return EventSourceResponse(_generate_events(request, job), headers=headers)


@router.post("/{id}/cancel", responses=_NOT_FOUND_RESPONSES | describe_error_responses(507))
async def cancel_job(request: Request, id: JobId) -> JobResponse:
    """Cancel a job. A finished job is returned unchanged."""
    backend, job = get_backend(request), await load_job(request, id)
    if not job.outcome:
        outcome = JobOutcome(status="cancelled", run=job.attempt)
        await backend.repository.finish_job(job.key, outcome)
        await _interrupt_worker(backend, job.key)
    return await get_job(request, id)


@router.delete("/{id}", status_code=204, responses=_NOT_FOUND_RESPONSES)
async def delete_job(request: Request, id: JobId) -> None:
    """Delete a job and its files, stopping it if it is running."""
    backend, job_key = get_backend(request), _parse_job_key(request, id)
    if not await backend.repository.delete_job(job_key):
        raise NotFoundError(_JOB_NOT_FOUND)
    await _interrupt_worker(backend, job_key)


@router.get(
    "/{id}/files/{name}",
    response_class=Response,
    responses={200: _FILE_RESPONSE, **describe_error_responses(404, 429)},
    dependencies=[Depends(limit_open_streams)],
)
async def download_result_file(
    request: Request,
    id: JobId,
    name: Annotated[
        str, Path(examples=list(RESULT_FILES), description="One of the job's `files`.")
    ],
) -> Response:
    """Return one result file of a job that succeeded."""
    backend, job = get_backend(request), await load_job(request, id)
    if not job.outcome or not job.outcome.files:
        status = build_job_response(job, backend.settings).status
        raise NotFoundError(f"the job's status is {status}: only a job that succeeded has files")
    if name not in job.outcome.files:
        raise NotFoundError(
            f"the job has no file {name[:100]!r}: choose from {', '.join(job.outcome.files)}"
        )
    object_key = f"{job.key.get_results_prefix(job.attempt.number)}/{name}"
    if (stream := await backend.repository.store.stream_object(object_key)) is None:
        raise NotFoundError(f"{name} is no longer in the store: run the job again")
    size, chunks = stream
    headers = {"Content-Length": str(size), "Content-Disposition": f'inline; filename="{name}"'}
    media_type = RESULT_FILES.get(name, "application/octet-stream")
    return StreamingResponse(chunks, headers=headers, media_type=media_type)


class _CaptureStream:
    """Hashes an upload while streaming it, and rejects an unknown file signature early."""

    def __init__(self, upload: Upload | ResumableUpload) -> None:
        self._upload, self.content_length = upload, upload.content_length
        self.checksum = hashlib.sha256()

    async def iterate_chunks(self) -> AsyncIterator[bytes]:
        signature = b""
        async for chunk in self._upload.iterate_chunks():
            if len(signature) < _SIGNATURE_BYTES:
                signature += chunk[:_SIGNATURE_BYTES]
                if len(signature) >= _SIGNATURE_BYTES:
                    detect_archive_format(signature)  # raises `InputError` for other formats
            self.checksum.update(chunk)
            yield chunk


def _build_job_spec(request: Request, query_options: BaseModel, key_hash: str | None) -> JobSpec:
    """Apply the checks that FastAPI lacks. `_accept_job` adds what depends on the capture."""
    values = query_options.model_dump()
    webhook, upload_id = values.pop("webhook"), values.pop("upload")
    if webhook is not None:
        get_backend(request).webhook_policy.parse_url(webhook)
    with classify_option_errors():
        read_query(request)
        options = asdict(ReconstructionSettings(**values))
    job_key = JobKey.generate_for_tenant(get_tenant_id(request))
    return JobSpec(
        id=job_key.id,
        tenant=job_key.tenant,
        request_id=request_id.get(),
        options=options,
        sha256="",
        key=key_hash,
        webhook=webhook,
        upload_id=upload_id,
        trace_headers=get_trace_headers(),
    )


async def _load_complete_upload(backend: Backend, spec: JobSpec) -> ResumableUpload:
    store = backend.repository.store
    upload = await ResumableUpload.load_upload(store, spec.tenant, spec.upload_id or "")
    if upload.offset < upload.content_length:
        raise InputError(
            f"the upload is incomplete, with {upload.offset:,} of {upload.content_length:,} "
            "bytes: send the remainder first"
        )
    return upload


async def _accept_job(backend: Backend, spec: JobSpec, capture: _CaptureStream) -> Job:
    """Store and validate `capture`, complete `spec`, and record the job."""
    store, limits = backend.repository.store, backend.settings.capture_limits
    job_key = JobKey(spec.tenant, spec.id)
    async with admit_upload(backend, job_key) as reservation:
        await reservation.reserve_bytes(capture.content_length)
        chunks = reservation.meter_chunks(capture.iterate_chunks())
        await store.write_object(job_key.capture_key, chunks)
        try:
            async with backend.capture_check_semaphore:
                summary = await check_stored_capture(store, job_key.capture_key, limits)
            spec.reserved_bytes = estimate_job_bytes(summary.ray_count)
            await reservation.reserve_bytes(spec.reserved_bytes)
        except EchosweepError:
            await store.delete_objects([job_key.capture_key])
            raise
        spec.sha256, spec.warnings = capture.checksum.hexdigest(), summary.warnings
        spec.created_at = get_utc_now()
        job = await backend.repository.create_job(spec)
    log_event("job accepted", job=job.spec.id)
    return job


async def _generate_events(request: Request, initial_job: Job) -> AsyncIterator[bytes]:
    """Poll the store, which works from any API process and during a Redis outage."""
    backend, shutdown_event = get_backend(request), get_health_state(request).shutdown_event
    job: Job | None = initial_job
    last_data, last_send_time = "", time.monotonic()
    while job:
        data = build_job_response(job, backend.settings).model_dump_json()
        if data != last_data or time.monotonic() - last_send_time > _KEEP_ALIVE_INTERVAL_S:
            yield format_sse_event(data_str=data) if data != last_data else KEEPALIVE_COMMENT
            last_data, last_send_time = data, time.monotonic()
        if job.outcome or shutdown_event.is_set():
            return
        await asyncio.sleep(_POLL_INTERVAL_S)
        with suppress(UnavailableError):
            job = await backend.repository.get_job(initial_job.key)


async def _interrupt_worker(backend: Backend, job_key: JobKey) -> None:
    with suppress(UnavailableError):  # the worker also detects the change in the store
        await backend.job_queue.cancel_message(job_key.id)


async def load_job(request: Request, job_id: str) -> Job:
    if job := await get_backend(request).repository.get_job(_parse_job_key(request, job_id)):
        return job
    raise NotFoundError(_JOB_NOT_FOUND)


def _parse_job_key(request: Request, job_id: str) -> JobKey:
    if not re.fullmatch(JOB_ID_PATTERN, job_id):
        raise NotFoundError(_JOB_NOT_FOUND)
    return JobKey(get_tenant_id(request), job_id)
