"""HTTP requests with retries. Every request sent through this module must be idempotent."""

import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

import httpx

from echosweep_client.cancellation import sleep_unless_cancelled
from echosweep_client.errors import (
    AuthError,
    ClientError,
    InputError,
    NotFoundError,
    UnavailableError,
)

T = TypeVar("T")

_RETRYABLE_STATUSES = frozenset({408, 429, 502, 503})
_ERROR_TYPES: dict[int, type[ClientError]] = {
    **dict.fromkeys((401, 403), AuthError),
    **dict.fromkeys((413, 422), InputError),
    **dict.fromkeys((*_RETRYABLE_STATUSES, 504), UnavailableError),
    404: NotFoundError,
}
_CONNECT_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_INITIAL_BACKOFF_S, _MAX_BACKOFF_S = 0.25, 8.0


class Transport:
    """A thread-safe connection pool to one server."""

    def __init__(self, url: str, api_key: str | None, timeout: float, retry_seconds: float) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise InputError("url must start with http:// or https://")
        api_key = (api_key or "").strip()
        if not api_key.isprintable():  # The error from httpx would contain the key.
            raise AuthError("api_key contains a line break or another control character")
        try:
            base_url = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise InputError(f"url is invalid: {error}") from None
        self._http = httpx.Client(
            base_url=base_url,
            headers={b"Authorization": f"Bearer {api_key}".encode()} if api_key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            # An explicit transport ignores proxy variables, which loopback hosts must not use.
            transport=httpx.HTTPTransport() if base_url.host in _LOOPBACK_HOSTS else None,
        )
        self._netloc = base_url.netloc.decode()
        self._has_responded = False
        self.retry_seconds = retry_seconds

    def close(self) -> None:
        self._http.close()

    def request_json(self, method: str, path: str, **request_options: Any) -> Any:
        return self.send_request(method, path, _read_json, **request_options)

    def send_request(
        self,
        method: str,
        path: str,
        read_body: Callable[[httpx.Response], T],
        *,
        retry_seconds: float | None = None,
        **request_options: Any,
    ) -> T:
        """Return `read_body(response)` of a successful response. A broken body is retried too."""
        retry_seconds = self.retry_seconds if retry_seconds is None else retry_seconds
        retry_deadline, backoff_s = None, _INITIAL_BACKOFF_S
        while True:
            retry_after_s = 0.0
            try:
                with self._http.stream(method, path, **request_options) as response:
                    self._has_responded = True
                    if response.is_success:
                        return read_body(response)
                    error = _create_error(response)
                if response.status_code not in _RETRYABLE_STATUSES:
                    raise error
                header = response.headers.get("Retry-After", "")
                retry_after_s = float(header) if header.isdecimal() else 0
            except httpx.TransportError as cause:
                error = UnavailableError(f"no response from the server at {self._netloc}: {cause}")
                # A server that responded before may be restarting. Otherwise, `url` is wrong.
                if isinstance(cause, _CONNECT_ERRORS) and not self._has_responded:
                    raise error from cause
            if retry_deadline is None:
                retry_deadline = time.monotonic() + retry_seconds
            remaining_s = retry_deadline - time.monotonic()
            if remaining_s <= retry_after_s:
                raise error
            jitter = random.uniform(1, 1.25)  # desynchronises clients that were rejected together
            sleep_unless_cancelled(min(max(retry_after_s, backoff_s) * jitter, remaining_s))
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)


def _read_json(response: httpx.Response) -> Any:
    response.read()
    try:
        return response.json()
    except ValueError:
        raise ClientError("the response is not JSON: check that url is the server's") from None


def _create_error(response: httpx.Response) -> ClientError:
    status = response.status_code
    message, code = f"the server responded with {status} {response.reason_phrase}", None
    response.read()
    if response.headers.get("Content-Type") == "application/problem+json":
        problem = response.json()
        message, code = problem.get("detail", message), problem.get("code")
    elif response.has_redirect_location:
        message += f", a redirect to {response.headers['Location']}: pass that server as url"
    error_type = _ERROR_TYPES.get(status, ClientError)
    return error_type(message, status, response.headers.get("X-Request-Id"), code)
