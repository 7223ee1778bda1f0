"""Streams a request's file from the raw body or from the multipart field `file`."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any, Literal

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from models.errors import InputError, LimitError
from service.settings import Settings

TUS_VERSION = "1.0.0"

_MULTIPART_OVERHEAD_BYTES = 2**16  # the allowance for boundaries and part headers
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {"type": "object", "properties": {"file": _BINARY_SCHEMA}, "required": ["file"]}
_FORM_HINT = "send the file as the only field, named `file`, and options in the query"


def describe_request_body(description: str) -> dict[str, Any]:
    """Return the OpenAPI request body of a route that reads an `Upload`."""
    content = {
        "application/octet-stream": {"schema": _BINARY_SCHEMA},
        "multipart/form-data": {"schema": _FORM_SCHEMA},
    }
    return {"description": description, "content": content}


class Upload:
    """An uploaded file. The constructor validates the headers without reading the body."""

    def __init__(
        self,
        request: Request,
        input_type: Literal["cloud", "capture", "upload"],
        max_bytes: int,
        settings: Settings,
    ) -> None:
        self._request, self._settings = request, settings
        self._input_type, self._max_bytes = input_type, max_bytes
        headers = request.headers
        if (encoding := headers.get("content-encoding", "identity")).lower() != "identity":
            raise InputError(
                f"Content-Encoding {encoding[:60]!r} is not supported: send the file unencoded"
            )
        media_type, parameters = parse_options_header(headers.get("content-type"))
        boundary = parameters.get(b"boundary") if media_type == b"multipart/form-data" else None
        self._form = _MultipartFileParser(boundary) if boundary else None
        self._overhead_bytes = _MULTIPART_OVERHEAD_BYTES if boundary else 0
        self.content_length = int(headers.get("content-length", 0))
        self._check_size(self.content_length - self._overhead_bytes)

    @property
    def filename(self) -> str | None:
        """The multipart filename, set by the first chunk. It is used only to detect the format."""
        return self._form.filename if self._form else None

    async def iterate_chunks(self) -> AsyncIterator[bytes]:
        """Yield the file's content, without any multipart framing."""
        body_bytes = file_bytes = 0
        async for body_chunk in self._iterate_body():
            body_bytes += len(body_chunk)
            for chunk in self._form.parse_chunk(body_chunk) if self._form else [body_chunk]:
                file_bytes += len(chunk)
                self._check_size(file_bytes)
                yield chunk
            if body_bytes - file_bytes > 2 * self._overhead_bytes:
                raise InputError(f"the form contains data other than the file: {_FORM_HINT}")
        if self._form:
            self._form.check_complete()

    async def _iterate_body(self) -> AsyncIterator[bytes]:
        """Yield the raw body, enforcing the idle timeout and the minimum rate.

        Time spent waiting for the client reduces the timeout, and each received byte extends it by
        `1 / upload_min_rate` seconds. The server's own processing time is not counted.
        """
        max_timeout_s = self._settings.upload_stall_seconds
        min_rate = self._settings.upload_min_rate
        timeout_s, has_more = max_timeout_s, True
        while has_more:
            start_time = time.monotonic()
            try:
                async with asyncio.timeout(timeout_s):
                    message = await self._request.receive()
            except TimeoutError:
                detail = (
                    f"the upload stalled for {max_timeout_s:g} s or fell below {min_rate:,} bytes "
                    "per second: retry the request"
                )
                raise HTTPException(408, detail, {"Connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk, has_more = message.get("body", b""), message.get("more_body", False)
            elapsed_s = time.monotonic() - start_time
            timeout_s = min(max_timeout_s, timeout_s - elapsed_s + len(chunk) / min_rate)
            if chunk:
                yield chunk

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_bytes and self._input_type == "upload":
            raise LimitError(
                f"the body exceeds the {self._max_bytes:,} bytes that remain of Upload-Length"
            )
        if size_bytes > self._max_bytes:
            raise LimitError(
                f"the {self._input_type} exceeds the limit of {self._max_bytes:,} bytes: send a "
                f"smaller file, or increase ECHOSWEEP_MAX_{self._input_type.upper()}_BYTES"
            )


class _MultipartFileParser:
    """Incrementally extracts the only field, `file`, from a multipart body."""

    def __init__(self, boundary: bytes) -> None:
        self.filename: str | None = None
        self._chunks: list[bytes] = []
        self._header_name = self._header_value = self._disposition = b""
        self._has_file = self._is_complete = False
        callbacks: Any = {
            "on_header_field": self._append_header_name,
            "on_header_value": self._append_header_value,
            "on_header_end": self._finish_header,
            "on_headers_finished": self._begin_part,
            "on_part_data": lambda data, start, end: self._chunks.append(data[start:end]),
            "on_end": lambda: setattr(self, "_is_complete", True),
        }
        try:
            self._parser = MultipartParser(boundary, callbacks)
        except FormParserError:
            raise InputError(f"the multipart boundary is invalid: {_FORM_HINT}") from None

    def parse_chunk(self, data: bytes) -> list[bytes]:
        """Return the file content within `data`."""
        try:
            self._parser.write(data)
        except FormParserError:
            raise InputError(f"the multipart body is malformed: {_FORM_HINT}") from None
        chunks, self._chunks = self._chunks, []
        return chunks

    def check_complete(self) -> None:
        if not self._has_file:
            raise InputError(f"the form has no file: {_FORM_HINT}")
        if not self._is_complete:
            raise InputError("the multipart body is truncated: retry the request")

    def _append_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _append_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _finish_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _begin_part(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        field_name = parameters.get(b"name", b"").decode(errors="replace")
        if field_name != "file" or self._has_file:
            cause = "a second file" if field_name == "file" else f"a field {field_name[:60]!r}"
            raise InputError(f"the form has {cause}: {_FORM_HINT}")
        self._has_file, self._disposition = True, b""
        self.filename = parameters.get(b"filename", b"").decode(errors="replace")[-255:] or None
