"""Converts every error to an RFC 9457 problem document with a stable `code`."""

import json
from collections.abc import Mapping
from contextvars import ContextVar
from enum import Enum
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import compile_path

from models.errors import EchosweepError, EngineError, InputError, LimitError, ModelError
from workers.errors import (
    DeadlineError,
    InvalidOptionError,
    NotFoundError,
    OffsetConflictError,
    QueueFullError,
    QuotaExceededError,
    StorageFullError,
    TooManyStreamsError,
    UnavailableError,
    WriteRejectedError,
)
from workers.jobs.records import CorruptRecordError
from workers.logs import request_id

PROBLEM_MEDIA_TYPE = "application/problem+json"
CLIENT_CLOSED_REQUEST = 499  # nginx's status code, which appears only in logs and metrics

# The Open Inference Protocol requires the message in a field named `error`.
is_open_inference_request = ContextVar("is_open_inference_request", default=False)


class ErrorCode(Enum):
    """The public `code` of a problem document, and its HTTP status."""

    UNAUTHORIZED = "unauthorized", 401
    FORBIDDEN_ORIGIN = "forbidden_origin", 403
    NOT_FOUND = "not_found", 404
    METHOD_NOT_ALLOWED = "method_not_allowed", 405
    UPLOAD_TIMEOUT = "upload_timeout", 408
    OFFSET_CONFLICT = "offset_conflict", 409
    UNSUPPORTED_VERSION = "unsupported_version", 412
    LIMIT_EXCEEDED = "limit_exceeded", 413
    UNSUPPORTED_MEDIA_TYPE = "unsupported_media_type", 415
    INVALID_INPUT = "invalid_input", 422
    INVALID_OPTION = "invalid_option", 422
    QUEUE_FULL = "queue_full", 429
    TOO_MANY_STREAMS = "too_many_streams", 429
    CORRUPT_RECORD = "corrupt_record", 500
    ENGINE_ERROR = "engine_error", 500
    INTERNAL_ERROR = "internal_error", 500
    MODEL_ERROR = "model_error", 500
    UNAVAILABLE = "unavailable", 503
    DEADLINE_EXCEEDED = "deadline_exceeded", 504
    QUOTA_EXCEEDED = "quota_exceeded", 507
    STORAGE_FULL = "storage_full", 507
    WRITE_REJECTED = "write_rejected", 507

    def __init__(self, code: str, status: int) -> None:
        self.code, self.status = code, status


# A subclass must precede its base class.
_CODES_BY_ERROR_TYPE = {
    LimitError: ErrorCode.LIMIT_EXCEEDED,
    InvalidOptionError: ErrorCode.INVALID_OPTION,
    InputError: ErrorCode.INVALID_INPUT,
    NotFoundError: ErrorCode.NOT_FOUND,
    OffsetConflictError: ErrorCode.OFFSET_CONFLICT,
    QueueFullError: ErrorCode.QUEUE_FULL,
    TooManyStreamsError: ErrorCode.TOO_MANY_STREAMS,
    QuotaExceededError: ErrorCode.QUOTA_EXCEEDED,
    WriteRejectedError: ErrorCode.WRITE_REJECTED,
    UnavailableError: ErrorCode.UNAVAILABLE,
    DeadlineError: ErrorCode.DEADLINE_EXCEEDED,
    StorageFullError: ErrorCode.STORAGE_FULL,
    CorruptRecordError: ErrorCode.CORRUPT_RECORD,
    ModelError: ErrorCode.MODEL_ERROR,
    EngineError: ErrorCode.ENGINE_ERROR,
    EchosweepError: ErrorCode.INTERNAL_ERROR,
}
_STATUS_DESCRIPTIONS = {
    401: "The API key is missing or invalid.",
    403: "A server without API keys received a cross-origin request or a non-loopback Host.",
    404: "The model, job or file does not exist.",
    408: "The upload stalled or was below the minimum rate.",
    413: "The input exceeds a limit.",
    422: "The file or an option is invalid.",
    429: "The queue is full, or the tenant has reached its quota. See Retry-After.",
    500: "An internal error occurred.",
    503: "Redis, the store or a worker is unavailable. See Retry-After.",
    504: "No result arrived before the deadline.",
    507: "The store is full or rejects writes, or the tenant's storage quota is exhausted.",
}


class ProblemDocument(BaseModel):
    """The body of every error response."""

    type: str = "about:blank"
    title: str
    status: int
    code: str = Field(description="A stable identifier of the error, such as `invalid_option`.")
    detail: str = Field(description="The cause and the fix. The wording may change.")
    request_id: str | None = Field(description="Identifies this request in the logs.")


def build_problem_response(
    error_code: ErrorCode, detail: str, headers: Mapping[str, str] | None = None
) -> Response:
    document = ProblemDocument(
        title=HTTPStatus(error_code.status).phrase,
        status=error_code.status,
        code=error_code.code,
        detail=detail,
        request_id=request_id.get(),
    )
    extensions = {"error": detail} if is_open_inference_request.get() else {}
    # `json.dumps` escapes the lone surrogates that `detail` may quote from an input.
    body = json.dumps(document.model_dump() | extensions) + "\n"
    return Response(body, error_code.status, headers, PROBLEM_MEDIA_TYPE)


def build_internal_error_response() -> Response:
    return build_problem_response(
        ErrorCode.INTERNAL_ERROR, "internal server error: search the server's log for request_id"
    )


def describe_error_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return OpenAPI responses for `statuses` and for the errors that any route may return."""
    content = {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {
        status: {"description": _STATUS_DESCRIPTIONS[status], "content": content}
        for status in sorted({*statuses, 401, 403, 500, 503})
    }


def install_error_handlers(app: FastAPI) -> None:
    # Starlette re-raises an unexpected `Exception` after responding, so it is still logged.
    for error_type in (
        EchosweepError,
        HTTPException,
        RequestValidationError,
        ClientDisconnect,
        Exception,
    ):
        app.add_exception_handler(error_type, _handle_error)


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case ClientDisconnect():
            return Response(status_code=CLIENT_CLOSED_REQUEST)
        case RequestValidationError():
            causes = (f"{str(item['loc'][-1])[:60]}: {item['msg']}" for item in error.errors()[:5])
            return build_problem_response(ErrorCode.INVALID_OPTION, "; ".join(causes))
        case HTTPException():
            return _convert_http_exception(request, error)
        case EchosweepError():
            error_code = next(
                code
                for error_type, code in _CODES_BY_ERROR_TYPE.items()
                if isinstance(error, error_type)
            )
            retry_after = {"Retry-After": str(getattr(error, "retry_after_s", 1))}
            headers = retry_after if error_code.status in (429, 503) else None
            return build_problem_response(error_code, str(error), headers)
    return build_internal_error_response()


def _convert_http_exception(request: Request, error: HTTPException) -> Response:
    detail, headers = error.detail, error.headers
    if error.status_code in (404, 405):
        detail = f"no route matches {request.method} {request.scope['path'][:100]}: see /docs"
    if error.status_code == 405 and (methods := _list_allowed_methods(request)):
        headers = {"Allow": ", ".join(methods)}
    elif error.status_code == 405:  # the path is not in the OpenAPI document
        headers = headers or {"Allow": "GET"}
    matching_codes = (code for code in ErrorCode if code.status == error.status_code)
    return build_problem_response(next(matching_codes, ErrorCode.INTERNAL_ERROR), detail, headers)


def _list_allowed_methods(request: Request) -> list[str]:
    """List the methods of all routes for the path. FastAPI reports only the first route's."""
    return [
        method.upper()
        for path, methods in request.app.openapi()["paths"].items()
        if compile_path(path)[0].match(request.scope["path"])
        for method in methods
    ]
