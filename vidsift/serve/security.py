"""Access control: a request must have the token and come from the app's own pages."""

import re
import secrets
from http import HTTPStatus

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_URL_BYTES = 8 << 10
MAX_REQUEST_BODY_BYTES = 64 << 10
# Any port is allowed, since the local end of an SSH tunnel may use another one. Other host names
# are rejected, to prevent DNS rebinding.
_LOOPBACK_HOST_PATTERN = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::(?P<port>\d{1,5}))?")
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"  # Scripts cannot insert a string as HTML.
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}


class SecurityMiddleware:
    """Checks each request's size, origin and token, and adds security headers to each response.

    The token is accepted in the query parameter `token` or in a cookie. The response to a request
    with the query parameter sets that cookie.

    Args:
        app: The application that receives the accepted requests.
        token: The secret that every request must present.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        rejection = _check_size(request) or _check_origin(request) or self._check_token(request)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                if rejection is None and self._is_valid_token(
                    request.query_params.get("token", "")
                ):
                    cookie = f"{_get_cookie_name(request)}={self._token}"
                    headers.append("Set-Cookie", f"{cookie}; HttpOnly; Path=/; SameSite=Lax")
            await send(message)

        responder = self._app if rejection is None else rejection
        await responder(scope, receive, send_with_headers)

    def _check_token(self, request: HTTPConnection) -> PlainTextResponse | None:
        """Returns an error response unless the query string or the cookie has the token."""
        query_token = request.query_params.get("token", "")
        cookie_token = request.cookies.get(_get_cookie_name(request), "")
        if self._is_valid_token(query_token) or self._is_valid_token(cookie_token):
            return None
        message = "The token is missing or invalid. Open the full URL that vidsift serve printed."
        return PlainTextResponse(message, HTTPStatus.FORBIDDEN)

    def _is_valid_token(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(errors="replace"), self._token.encode())


def _check_size(request: HTTPConnection) -> PlainTextResponse | None:
    """Returns an error response if the URL or the body is too long.

    Uvicorn reads no more of a body than its Content-Length, so checking that header is sufficient
    once chunked bodies are rejected.
    """
    if len(request.scope["raw_path"]) + len(request.scope["query_string"]) > MAX_URL_BYTES:
        message = f"The URL exceeds the limit of {MAX_URL_BYTES >> 10} KiB."
        return PlainTextResponse(message, HTTPStatus.URI_TOO_LONG)
    if "transfer-encoding" in request.headers:
        message = "A request must have Content-Length instead of Transfer-Encoding."
        return PlainTextResponse(message, HTTPStatus.LENGTH_REQUIRED)
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BODY_BYTES:
        message = f"The request body exceeds the limit of {MAX_REQUEST_BODY_BYTES >> 10} KiB."
        return PlainTextResponse(message, HTTPStatus.CONTENT_TOO_LARGE)
    return None


def _check_origin(request: HTTPConnection) -> PlainTextResponse | None:
    """Returns an error response unless the host is loopback and the request is same-origin.

    The cookie does not establish the origin, since a browser also sends it with requests from pages
    on other ports of the same host.
    """
    host = request.headers.get("host", "")
    if not _LOOPBACK_HOST_PATTERN.fullmatch(host):
        message = "The Host header must be 127.0.0.1, localhost or [::1]."
        return PlainTextResponse(message, HTTPStatus.FORBIDDEN)
    server_origin = f"http://{host}"
    has_same_origin = request.headers.get("origin", server_origin) == server_origin
    is_from_app = request.headers.get("sec-fetch-site", "none") in ("none", "same-origin")
    is_index_page = request.scope["path"] == "/"  # Other sites may link to it.
    if has_same_origin and (is_from_app or is_index_page):
        return None
    return PlainTextResponse("Cross-origin requests are not allowed.", HTTPStatus.FORBIDDEN)


def _get_cookie_name(request: HTTPConnection) -> str:
    """Returns a name that includes the port, so that each server has a separate cookie."""
    match = _LOOPBACK_HOST_PATTERN.fullmatch(request.headers["host"])
    port = match["port"] if match else None
    return f"vidsift-{port}"
