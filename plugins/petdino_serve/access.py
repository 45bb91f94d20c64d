"""Rejects other sites' pages and incorrect tokens, before a request's body is read."""

import base64
import secrets
from contextlib import suppress
from http import HTTPStatus

from fastapi.datastructures import Headers
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from petdino_cli.listener import has_loopback_host, is_cross_origin

PAGE_PATHS = ("/", "/docs")
PUBLIC_PATHS = (*PAGE_PATHS, "/docs.js", "/openapi.json", "/health")
"""They hold no user data, and so need no token."""


class AccessMiddleware:
    """With a `token`, any Host header is accepted: a page that rebinds its name to this server lacks the token."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app = app
        self.token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._make_rejection(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (rejection or self.app)(scope, receive, send)

    def _make_rejection(self, path: str, headers: Headers) -> JSONResponse | None:
        if is_cross_origin(headers, is_linkable=path in PAGE_PATHS):
            message = "The server accepts no requests from the pages of other origins."
            return JSONResponse({"detail": message}, HTTPStatus.FORBIDDEN)
        if self.token is None and not has_loopback_host(headers):
            message = "The Host header must be 127.0.0.1 or localhost, unless the server has a PETDINO_TOKEN."
            return JSONResponse({"detail": message}, HTTPStatus.FORBIDDEN)
        if self.token is None or path in PUBLIC_PATHS:
            return None
        if secrets.compare_digest(_parse_token(headers.get("Authorization", "")), self.token.encode()):
            return None
        message = "The token is missing or incorrect; send the server's PETDINO_TOKEN as `Authorization: Bearer TOKEN`."
        return JSONResponse({"detail": message}, HTTPStatus.UNAUTHORIZED, {"WWW-Authenticate": "Bearer"})


def _parse_token(authorization: str) -> bytes:
    """Return a bearer token, or the password of basic authentication, which is all that Label Studio can send."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.encode() if scheme.lower() == "bearer" else b""
