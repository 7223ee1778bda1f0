"""A uvicorn server on an existing socket. The caller handles signals."""

import asyncio
import math
import socket
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from models.errors import InputError
from service.settings import Settings

_MAX_HEADER_BYTES = 2**16


def open_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket. IPv4 is preferred if `host` resolves to both families."""
    try:
        addresses = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise InputError(
            f"cannot listen on {host}:{port} ({cause}): choose another host or port"
        ) from None


def get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: Settings, lame_duck_s: int = 0) -> None:
        class ConfiguredProtocol(TimeoutH11Protocol):
            read_timeout_s = settings.upload_stall_seconds
            write_timeout_s = settings.download_stall_seconds

        config = uvicorn.Config(
            app,
            http=ConfiguredProtocol,
            h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.keep_alive_seconds,
            timeout_lame_duck=lame_duck_s,
            timeout_graceful_shutdown=math.ceil(settings.drain_seconds),
        )
        super().__init__(config)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        if cancelled_tasks := self.server_state.tasks:  # each still has to send its 503
            await asyncio.wait(cancelled_tasks)


class TimeoutH11Protocol(H11Protocol):
    """Adds timeouts for headers, for the rest of a rejected body, and for blocked writes.

    uvicorn has none of these. Its other parser, httptools, is unsuitable: it accepts headers of
    any size, and drops the body of a request that offers an HTTP/2 upgrade, as Java's client and
    `curl --http2` do.
    """

    read_timeout_s: float
    write_timeout_s: float
    _read_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_read_timer(self.read_timeout_s)

    def on_response_complete(self) -> None:
        _cancel_timer(self._read_timer)
        if not self.transport.is_closing():
            self._start_read_timer(self.read_timeout_s, allow_keep_alive=True)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(self.write_timeout_s, self.transport.abort)

    def resume_writing(self) -> None:
        _cancel_timer(self._write_timer)
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel_timer(self._read_timer)
        _cancel_timer(self._write_timer)
        super().connection_lost(exc)

    def _start_read_timer(self, timeout_s: float, allow_keep_alive: bool = False) -> None:
        self._read_timer = self.loop.call_later(
            timeout_s, self._handle_read_timeout, allow_keep_alive
        )

    def _handle_read_timeout(self, allow_keep_alive: bool) -> None:
        if allow_keep_alive and self.conn.their_state is h11.IDLE:
            self._start_read_timer(self.timeout_keep_alive)
        elif self.cycle is None or self.cycle.response_complete:
            self.transport.close()


def _cancel_timer(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
