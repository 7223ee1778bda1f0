"""The steps that all segmentation routes share: admission, upload, dispatch and response."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Self

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from models.segmentation.options import SegmentOptions
from models.segmentation.results import SegmentationResult
from service.api.dependencies import get_backend, get_tenant_id
from service.api.uploads import Upload
from workers import metrics
from workers.errors import UnavailableError
from workers.model_registry import ServedModel

_RESPONSE_CHUNK_BYTES = 2**20
_MIN_SLOT_GROWTH_BYTES = 4 * 2**20
_MAX_WARNINGS_HEADER_BYTES = 2500  # proxies commonly allow 4 kB for all headers


class SegmentationExchange:
    """Holds one request's admission slot, until `build_response` transfers it to the response."""

    def __init__(self, request: Request) -> None:
        self._request, self._backend = request, get_backend(request)
        settings = self._backend.settings
        self._upload = Upload(request, "cloud", settings.max_cloud_bytes, settings)
        self._slot_context = AsyncExitStack()
        self._start_time = time.perf_counter()
        self._result_headers: dict[str, str] = {}

    async def __aenter__(self) -> Self:
        self._slot = await self._slot_context.enter_async_context(
            self._backend.segment_admission.acquire_slot(
                get_tenant_id(self._request), self._upload.content_length
            )
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._slot_context.aclose()

    async def read_body(self) -> bytes:
        admission, chunks, size_bytes = self._backend.segment_admission, [], 0
        async for chunk in self._upload.iterate_chunks():
            chunks.append(chunk)
            size_bytes += len(chunk)
            if size_bytes > self._slot.size_bytes:  # the request has no Content-Length
                headroom_bytes = max(size_bytes // 4, _MIN_SLOT_GROWTH_BYTES)
                await admission.resize_slot(self._slot, size_bytes + headroom_bytes)
        return b"".join(chunks)

    async def segment_cloud(
        self, data: bytes, options: SegmentOptions, model: ServedModel
    ) -> SegmentationResult:
        """Wait for a worker's result, and record the duration of each stage."""
        upload_end_time, timeout_s = time.perf_counter(), self._backend.settings.deadline_seconds
        async with _cancel_on_disconnect(self._request):
            result = await self._backend.dispatcher.segment_cloud(
                self._slot, data, self._upload.filename, options, model, timeout_s
            )
        queue_s = time.perf_counter() - upload_end_time - sum(result.stage_seconds.values())
        stage_seconds = {
            "upload": upload_end_time - self._start_time,
            "queue": max(queue_s, 0),
            **result.stage_seconds,
        }
        for stage, duration_s in stage_seconds.items():
            metrics.STAGE_SECONDS.labels(stage).observe(duration_s)
        self._result_headers = _build_headers(result, stage_seconds)
        return result

    async def build_response(
        self, body: bytes, media_type: str, headers: Mapping[str, str] | None = None
    ) -> Response:
        if len(body) > max(self._slot.size_bytes, _RESPONSE_CHUNK_BYTES):
            with suppress(UnavailableError):
                await self._backend.segment_admission.resize_slot(self._slot, len(body), force=True)
        all_headers = {**self._result_headers, **(headers or {})}
        response = _SlotHoldingResponse(body, 200, all_headers, media_type)
        response.slot_context = self._slot_context.pop_all()
        return response


class _SlotHoldingResponse(Response):
    """Holds the admission slot until the last chunk, which bounds the memory of slow clients."""

    slot_context: AsyncExitStack

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, message = self.body, {"type": "http.response.body"}
        last_offset = max(len(body) - 1, 0) // _RESPONSE_CHUNK_BYTES * _RESPONSE_CHUNK_BYTES
        async with self.slot_context:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            for offset in range(0, last_offset, _RESPONSE_CHUNK_BYTES):
                chunk = body[offset : offset + _RESPONSE_CHUNK_BYTES]
                await send({**message, "body": chunk, "more_body": True})
        await send({**message, "body": body[last_offset:]})


@asynccontextmanager
async def _cancel_on_disconnect(request: Request) -> AsyncIterator[None]:
    """Cancel the enclosed block and raise `ClientDisconnect` if the client disconnects."""

    async def wait_for_disconnect() -> None:
        await request.receive()  # after the body, the only possible message is a disconnect
        timeout.reschedule(0)

    try:
        async with asyncio.timeout(None) as timeout:
            disconnect_task = asyncio.create_task(wait_for_disconnect())
            try:
                yield
            finally:
                disconnect_task.cancel()
    except TimeoutError:
        raise ClientDisconnect from None


def _build_headers(result: SegmentationResult, stage_seconds: dict[str, float]) -> dict[str, str]:
    headers = {
        "X-Model": result.model,
        "X-Model-Digest": result.digest,
        "X-Input-Frame": json.dumps(result.frame),
        "Server-Timing": ", ".join(
            f"{stage};dur={1e3 * duration_s:.2f}" for stage, duration_s in stage_seconds.items()
        ),
    }
    if warnings := result.warnings:
        text = json.dumps(warnings)
        while len(text) > _MAX_WARNINGS_HEADER_BYTES:
            warnings = warnings[:-1]
            text = json.dumps([*warnings, "more warnings were omitted: output=json lists them all"])
        headers["X-Warnings"] = text.replace("\x7f", "\\u007f")  # JSON allows DEL; HTTP does not
    return headers
