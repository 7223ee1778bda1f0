"""`/uploads`: the tus 1.0 protocol, with its creation and termination extensions."""

from fastapi import APIRouter, HTTPException, Request, Response

from models.errors import LimitError
from service.api.dependencies import get_backend, get_tenant_id
from service.api.job_admission import admit_upload
from service.api.uploads import TUS_VERSION, Upload
from workers.errors import InvalidOptionError, OffsetConflictError, QueueFullError
from workers.jobs.repository import JobKey
from workers.jobs.resumable_uploads import ResumableUpload, count_open_uploads

# The protocol has its own specification, so these routes are not in the OpenAPI document.
router = APIRouter(prefix="/uploads", include_in_schema=False)

_PATCH_MEDIA_TYPE = "application/offset+octet-stream"


@router.options("")
async def describe_protocol(request: Request) -> Response:
    headers = {
        "Tus-Version": TUS_VERSION,
        "Tus-Extension": "creation,termination",
        "Tus-Max-Size": str(get_backend(request).settings.max_capture_bytes),
    }
    return Response(status_code=204, headers=headers)


@router.post("")
async def create_upload(request: Request) -> Response:
    _require_protocol_version(request)
    backend, tenant = get_backend(request), get_tenant_id(request)
    store, limits = backend.repository.store, backend.job_admission.limits
    length = _read_size_header(request, "Upload-Length")
    if length > (max_bytes := backend.settings.max_capture_bytes):
        raise LimitError(
            f"Upload-Length {length:,} exceeds the limit of {max_bytes:,} bytes: send a smaller "
            "file, or increase ECHOSWEEP_MAX_CAPTURE_BYTES"
        )
    async with admit_upload(backend, JobKey.generate_for_tenant(tenant)) as reservation:
        if await count_open_uploads(store, tenant) >= limits.max_tenant_slots:
            raise QueueFullError(
                f"the tenant has {limits.max_tenant_slots} open uploads: use or delete one",
                limits.retry_after_s,
            )
        await reservation.reserve_bytes(length)  # rejects an upload that cannot fit now
        upload = await ResumableUpload.create_upload(store, tenant, length)
    return Response(status_code=201, headers={"Location": f"/uploads/{upload.key.id}"})


@router.head("/{upload_id}")
async def get_upload_offset(request: Request, upload_id: str) -> Response:
    upload = await _load_upload(request, upload_id)
    headers = {
        "Upload-Offset": str(upload.offset),
        "Upload-Length": str(upload.content_length),
        "Cache-Control": "no-store",
    }
    return Response(headers=headers)


@router.patch("/{upload_id}")
async def append_to_upload(request: Request, upload_id: str) -> Response:
    backend, upload = get_backend(request), await _load_upload(request, upload_id)
    if request.headers.get("content-type") != _PATCH_MEDIA_TYPE:
        raise HTTPException(415, f"Content-Type must be {_PATCH_MEDIA_TYPE}")
    if (offset := _read_size_header(request, "Upload-Offset")) != upload.offset:
        raise OffsetConflictError(f"Upload-Offset is {offset}: resume from {upload.offset}")
    body = Upload(request, "upload", upload.content_length - offset, backend.settings)
    # With a new key, the parts that are already stored count against the tenant's quota.
    async with admit_upload(backend, JobKey.generate_for_tenant(upload.key.tenant)) as reservation:
        await reservation.reserve_bytes(body.content_length)
        await upload.append_chunks(reservation.meter_chunks(body.iterate_chunks()))
    return Response(status_code=204, headers={"Upload-Offset": str(upload.offset)})


@router.delete("/{upload_id}")
async def delete_upload(request: Request, upload_id: str) -> Response:
    await (await _load_upload(request, upload_id)).delete_upload()
    return Response(status_code=204)


async def _load_upload(request: Request, upload_id: str) -> ResumableUpload:
    _require_protocol_version(request)
    store = get_backend(request).repository.store
    return await ResumableUpload.load_upload(store, get_tenant_id(request), upload_id)


def _require_protocol_version(request: Request) -> None:
    if request.headers.get("tus-resumable") != TUS_VERSION:
        detail = f"send the header `Tus-Resumable: {TUS_VERSION}`"
        raise HTTPException(412, detail, {"Tus-Version": TUS_VERSION})


def _read_size_header(request: Request, name: str) -> int:
    text = request.headers.get(name, "")
    if not text.isdecimal() or len(text) > 18:
        raise InvalidOptionError(f"the header {name} is {text[:30]!r}: send a number of bytes")
    return int(text)
