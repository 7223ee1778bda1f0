"""The route that renders a finished reconstruction from new poses."""

import json
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from models.errors import InputError, LimitError
from service.api.dependencies import get_backend
from service.api.errors import describe_error_responses
from service.api.job_schemas import build_job_response
from service.api.routes.reconstruct import JobId, load_job
from service.api.uploads import Upload
from workers.errors import NotFoundError
from workers.reconstruction.rendering import request_rendering

router = APIRouter(prefix="/reconstruct", tags=["reconstruction"])

_MAX_BODY_BYTES = 2**21
_MEDIA_TYPE = "application/octet-stream"
_NPZ_RESPONSE: dict[str, Any] = {"content": {_MEDIA_TYPE: {}}}

_MatrixRow = Annotated[list[float], Field(min_length=4, max_length=4)]
_Matrix = Annotated[list[_MatrixRow], Field(min_length=4, max_length=4)]


class RenderRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    poses: list[_Matrix] = Field(
        min_length=1, description="Sensor-to-world transforms in OpenCV axes, of shape (Q, 4, 4)."
    )


@router.post(
    "/{id}/render",
    response_class=Response,
    openapi_extra={
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": RenderRequest.model_json_schema()}},
        }
    },
    responses={200: _NPZ_RESPONSE, **describe_error_responses(404, 408, 413, 422, 429, 504)},
)
async def render_job(request: Request, id: JobId) -> Response:
    """Return an `.npz` file with the layers of a job that succeeded, seen from `poses`."""
    backend, job = get_backend(request), await load_job(request, id)
    if not job.outcome or not job.outcome.files:
        status = build_job_response(job, backend.settings).status
        raise NotFoundError(f"the job's status is {status}: only a job that succeeded can render")
    poses = (await _read_body(request)).poses
    store = backend.repository.store
    content, warnings = await request_rendering(backend.render_queue, store, job, poses)
    headers = {"X-Warnings": json.dumps(warnings)} if warnings else {}
    return Response(content, headers=headers, media_type=_MEDIA_TYPE)


async def _read_body(request: Request) -> RenderRequest:
    """Parse the body with the size limit and the timeouts of an upload, which FastAPI lacks."""
    try:
        upload = Upload(request, "capture", _MAX_BODY_BYTES, get_backend(request).settings)
        body = b"".join([chunk async for chunk in upload.iterate_chunks()])
        return RenderRequest.model_validate_json(body)
    except LimitError:
        raise LimitError(f"the body exceeds {_MAX_BODY_BYTES:,} bytes: send fewer poses") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))[:100] or "the body"
        raise InputError(
            f"{location}: {first_error['msg']}: send a JSON object with `poses` of shape (Q, 4, 4)"
        ) from None
