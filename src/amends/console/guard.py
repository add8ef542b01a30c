"""Who gets in: the Host, login and CSRF checks that every request passes, and the headers of every answer."""

import inspect
import secrets
from collections.abc import Awaitable, Callable, Collection
from urllib.parse import parse_qsl

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

Login = Callable[[Request], str | Response | Awaitable[str | Response | None] | None]

LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_COOKIE = "amends_csrf"
_LARGEST_FORM = 4 * 2**20  # It has room for the largest result that can be stored, percent-encoded.
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
        " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache, private",
}


class Guard:
    """Middleware that checks each request. One that passes has `amends.by` and `amends.csrf` in its ASGI scope."""

    def __init__(self, app: ASGIApp, login: Login, hosts: Collection[str]) -> None:
        self._app, self._login, self._hosts = app, login, {_host_name(host) for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope)
        by = await self._admit(request)
        if isinstance(by, Response):
            await by(scope, receive, send)
            return
        csrf = request.cookies.get(_COOKIE) or secrets.token_urlsafe()
        await self._app({**scope, "amends.by": by, "amends.csrf": csrf}, receive, send_with_headers)

    async def _admit(self, request: Request) -> str | Response:
        host = _host_name(request.headers.get("host", ""))
        if host not in self._hosts:
            return _refusal(f"This console does not answer to the name {host!r}; its hosts= lists those it does.", 400)
        if request.method not in ("GET", "HEAD") and not _is_same_origin(request):
            return _refusal("This request came from another site. Nothing was changed.")
        try:
            answer: object = await run_in_threadpool(self._login, request)
            by = await answer if inspect.isawaitable(answer) else answer
        except HTTPException as error:  # This is how a FastAPI application refuses a request.
            return PlainTextResponse(str(error.detail), error.status_code, error.headers)
        if isinstance(by, Response) or (isinstance(by, str) and by.strip()):
            return by
        if by and not isinstance(by, str):
            raise TypeError(f"login must return the person's name, None or a Response, not a {type(by).__name__}")
        return _refusal("You are not signed in, or may not use this console.")


def keep_csrf_token(request: Request, response: Response) -> None:
    """Sets the CSRF cookie. It has no path, so it belongs to wherever the browser sees the console mounted."""
    if not request.cookies.get(_COOKIE):
        secure = request.scope.get("scheme") == "https"
        response.set_cookie(_COOKIE, request.scope["amends.csrf"], path=None, secure=secure, httponly=True)


async def checked_form(request: Request) -> dict[str, str]:
    """Returns the fields of a form, if it came from a page that this browser was given."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _LARGEST_FORM:
            raise HTTPException(413, "That form is larger than 4 MiB. Nothing was changed.")
    form = dict(parse_qsl(body.decode(errors="replace")))
    if not is_token(form.get("csrf", ""), request.scope["amends.csrf"]):
        raise HTTPException(403, "That form lacks this browser's CSRF token, so nothing was changed. Reload the page.")
    return form


def is_token(given: str, token: str) -> bool:
    return secrets.compare_digest(given.encode(), token.encode())


def _is_same_origin(request: Request) -> bool:
    """Checks a request's origin. Sec-Fetch-Site holds behind any proxy, but is sent only to HTTPS and loopback."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] == "same-origin"
    return "origin" not in headers or headers["origin"].partition("://")[2] == headers["host"]


def _host_name(host: str) -> str:
    name, colon, port = host.strip().lower().rpartition(":")
    return name if colon and port.isdigit() else name + colon + port


def _refusal(text: str, status: int = 403) -> Response:
    return PlainTextResponse(text, status, _HEADERS)
