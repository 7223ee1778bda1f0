"""Authenticates requests by API key or, on a server without keys, by their local origin."""

import hashlib
import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from service.api.errors import ErrorCode, build_problem_response

# A browser must load the web viewer or the API reference before the user can enter a key.
_PUBLIC_PATHS = frozenset({"/", "/healthz", "/readyz", "/docs", "/openapi.json", "/favicon.ico"})
_PUBLIC_PREFIXES = ("/static/", "/docs/", "/v2/health/")


@dataclass(frozen=True)
class Tenant:
    name: str  # appears in the log
    id: str  # a hash of the name, which is safe in Redis keys and object keys

    @classmethod
    def from_name(cls, name: str) -> Self:
        return cls(name, hashlib.sha256(name.encode()).hexdigest()[:16])

    @classmethod
    def from_secret(cls, secret: str) -> Self:
        """Derive the name with a slow hash, because it is logged and the secret may be weak."""
        derived_key = hashlib.pbkdf2_hmac("sha256", secret.encode(), b"echosweep tenant", 100_000)
        return cls.from_name(f"key-{derived_key.hex()[:16]}")


LOCAL_TENANT = Tenant.from_name("local")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.removesuffix(".") == "localhost"


class AuthMiddleware:
    """Rejects a request before its body is read, or sets `scope["tenant"]`."""

    def __init__(self, app: ASGIApp, api_keys: Iterable[tuple[str | None, str]]) -> None:
        self.app = app
        # Lookup by hash prevents the response time from revealing anything about a secret.
        self._tenants_by_hash = {
            _hash_secret(secret.encode()): (
                Tenant.from_name(name) if name else Tenant.from_secret(secret)
            )
            for name, secret in api_keys
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        check_request = self._check_api_key if self._tenants_by_hash else _check_local_origin
        rejection = check_request(scope, Headers(scope=scope))
        await (rejection or self.app)(scope, receive, send)

    def _check_api_key(self, scope: Scope, headers: Headers) -> Response | None:
        if _is_public_path(scope["path"]):
            return None
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        tenant = self._tenants_by_hash.get(_hash_secret(secret.strip().encode("latin-1")))
        if tenant and scheme.lower() == "bearer":
            scope["tenant"] = tenant
            return None
        cause = "the API key is not valid" if scheme else "this server requires an API key"
        return build_problem_response(
            ErrorCode.UNAUTHORIZED,
            f"{cause}: send the header `Authorization: Bearer SECRET`",
            {"WWW-Authenticate": "Bearer"},
        )


def _check_local_origin(scope: Scope, headers: Headers) -> Response | None:
    """Reject DNS rebinding and cross-origin requests, which any website can send to loopback."""
    host = headers.get("host", "localhost")
    try:
        is_local_host = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        is_local_host = False
    if not is_local_host:
        return build_problem_response(
            ErrorCode.FORBIDDEN_ORIGIN,
            f"a server without API keys rejects Host {host[:100]!r}: use localhost or 127.0.0.1, "
            "or set ECHOSWEEP_API_KEYS",
        )
    is_cross_origin = headers.get("origin", f"http://{host}") != f"http://{host}"
    if not _is_public_path(scope["path"]):  # any site may link to the web viewer
        is_cross_origin |= headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if is_cross_origin:
        return build_problem_response(
            ErrorCode.FORBIDDEN_ORIGIN,
            "a server without API keys rejects cross-origin requests: use its web viewer at /",
        )
    scope["tenant"] = LOCAL_TENANT
    return None


def _is_public_path(path: str) -> bool:
    return path in _PUBLIC_PATHS or path.startswith(_PUBLIC_PREFIXES)


def _hash_secret(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()
