"""The outermost middleware, which assigns a request id and records logs, metrics and traces."""

import asyncio
import logging
import re
import secrets
import time

from opentelemetry.trace import SpanKind, StatusCode, get_current_span
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.api.errors import (
    CLIENT_CLOSED_REQUEST,
    ErrorCode,
    build_internal_error_response,
    build_problem_response,
    is_open_inference_request,
)
from service.api.uploads import TUS_VERSION
from workers import metrics
from workers.logs import log_event, log_exception, request_id
from workers.tracing import open_span

_REQUEST_ID_PATTERN = re.compile(r"[A-Za-z0-9._:-]{1,128}")
_METHOD_LABELS = frozenset({"GET", "HEAD", "POST", "PATCH", "DELETE"})
_PROBE_ROUTES = frozenset(
    {"/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready"}
)
_SECURITY_HEADERS = [(b"x-content-type-options", b"nosniff"), (b"x-frame-options", b"DENY")]


class TelemetryMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if scope["path"] in _PROBE_ROUTES:
            return await self._handle_request(scope, headers, receive, send)
        with open_span("request", SpanKind.SERVER, headers):
            return await self._handle_request(scope, headers, receive, send)

    async def _handle_request(
        self, scope: Scope, headers: Headers, receive: Receive, send: Send
    ) -> None:
        start_time = time.perf_counter()
        current_id = headers.get("x-request-id", "")
        if not _REQUEST_ID_PATTERN.fullmatch(current_id):
            current_id = secrets.token_hex(8)
        request_id.set(current_id)
        is_open_inference_request.set(f"{scope['path']}/".startswith("/v2/"))
        status: int | None = None

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                extra_headers = [(b"x-request-id", current_id.encode()), *_SECURITY_HEADERS]
                if scope["path"].startswith("/uploads"):  # tus requires it on errors too
                    extra_headers.append((b"tus-resumable", TUS_VERSION.encode()))
                if message["status"] >= 400 and "expect" in headers:
                    # The client may omit the body, so its next request would be read as the body.
                    extra_headers.append((b"connection", b"close"))
                message["headers"] = [*message.get("headers", ()), *extra_headers]
            await send(message)

        try:
            await self.app(scope, receive, send_with_headers)
        except asyncio.CancelledError:  # the drain timed out, and uvicorn would respond with 500
            if status is None:
                response = build_problem_response(
                    ErrorCode.UNAVAILABLE,
                    "the server shut down before it could respond: retry the request",
                    {"Retry-After": "1"},
                )
                await response(scope, receive, send_with_headers)
        except Exception:
            log_exception("request failed")
            if status is None:
                await build_internal_error_response()(scope, receive, send_with_headers)
        finally:
            elapsed_s = time.perf_counter() - start_time
            _record_request(scope, status or CLIENT_CLOSED_REQUEST, elapsed_s)


def _record_request(scope: Scope, status: int, elapsed_s: float) -> None:
    method = scope["method"] if scope["method"] in _METHOD_LABELS else "other"
    route = getattr(scope.get("route"), "path", "other")
    metrics.REQUESTS.labels(method, route, status).inc()
    metrics.REQUEST_SECONDS.labels(method, route).observe(elapsed_s)
    if (span := get_current_span()).is_recording():
        span.update_name(f"{method} {route}")
        span.set_attribute("http.request.method", method)
        span.set_attribute("http.route", route)
        span.set_attribute("http.response.status_code", status)
        span.set_attribute("echosweep.request_id", request_id.get() or "")
        if status >= 500:
            span.set_status(StatusCode.ERROR)
    tenant = scope.get("tenant")
    # The query and the headers are not logged, because they may contain secrets.
    log_event(
        "request",
        logging.DEBUG if route in _PROBE_ROUTES else logging.INFO,
        method=method,
        path=scope["path"][:200],
        status=status,
        seconds=round(elapsed_s, 4),
        tenant=tenant and tenant.name,
    )
