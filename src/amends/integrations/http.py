"""What an httpx or requests error proves about a call. Neither library is imported."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http.client import responses as phrases
from traceback import walk_tb
from typing import Any

from amends.errors import Conflict, Failed, Transient

__all__ = ["classify"]

_CLIENTS = ("httpx", "httpx2", "requests")
_NEVER_CONNECTED = ("ConnectError", "ConnectTimeout", "PoolTimeout")
_BAD_URL = ("InvalidURL", "UnsupportedProtocol", "MissingSchema", "InvalidSchema")
_SEND_ELSEWHERE = (307, 308)  # Other redirects may follow a request that was carried out.


def classify(error: BaseException) -> Failed | Transient | Conflict | None:
    """Say whether an HTTP error proves that nothing happened; `None` means that it is unknown.

    Pass it as `classify=` for a function that makes one request with an effect and calls
    `raise_for_status()`.
    """
    if any(_leaves_doubt(link) for link in _chain(error)):
        return None
    return _judge_error(error)


def _judge_error(error: BaseException) -> Failed | Transient | Conflict | None:
    if _is(error, *_NEVER_CONNECTED) or _wraps_failure_to_connect(error):
        return Transient("could not connect to the server")
    if _is(error, *_BAD_URL):
        return Failed("the URL is not valid")
    response = getattr(error, "response", None)
    if _is(error, "HTTPError") and response is not None:
        return _judge_status(response.status_code, _retry_after(response.headers))
    return None


def _wraps_failure_to_connect(error: BaseException) -> bool:
    """requests raises the same ConnectionError for a refused connection and for a broken one."""
    if not (_is(error, "ConnectionError") and error.args):
        return False
    return _failed_to_connect(getattr(error.args[0], "reason", None))


def _failed_to_connect(reason: object) -> bool:
    return _is(reason, "NewConnectionError", "ConnectTimeoutError", packages=("urllib3",))


def _judge_status(status: int, wait: float | None) -> Failed | Transient | Conflict | None:
    message = f"the server answered {status} {phrases.get(status, '')}".rstrip()
    if status == 412:
        return Conflict(message)
    # A bare 503 is also what a proxy says when the server behind it dies in mid-request.
    if status in (421, 425, 429) or (status in (413, 503) and wait is not None):
        return Transient(message, retry_after=wait)
    # 408 is also sent for a handler that ran too long, and 409 for a key still being processed.
    # Codes above 451 are proxies' own, such as 499 for a request that was given up half-way.
    if 400 <= status <= 451 and status not in (408, 409):
        return Failed(message)
    return None


def _retry_after(headers: Any) -> float | None:
    """Seconds to wait, from either form of the header (RFC 9110, section 10.2.3)."""
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}", value):
        return float(value)
    until = _http_date(value)
    if until is None:
        return None
    now = _http_date(headers.get("Date", "")) or datetime.now(UTC)  # The server's clock set it.
    return max(0.0, (until - now).total_seconds())


def _http_date(text: str) -> datetime | None:
    try:
        moment = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _leaves_doubt(error: BaseException) -> bool:
    """Whether this error, or a redirect or retry on the way to it, may have had an effect."""
    if _is(error, "HTTPError", "RequestException") and _judge_error(error) is None:
        return True
    # An error in connecting keeps no history, so earlier exchanges show only in the frames of the
    # client. They are found there by type, which outlasts the names of private variables.
    held = [getattr(error, "response", None)]
    for frame, _ in walk_tb(error.__traceback__):
        if _package(frame.f_globals.get("__name__", "")) in (*_CLIENTS, "urllib3"):
            held += frame.f_locals.values()
    return any(_may_have_landed(value) for value in held)


def _may_have_landed(value: Any) -> bool:
    if _is(value, "Response"):
        return any(
            not _turned_away(response.status_code, _retry_after(response.headers))
            or _may_have_landed(getattr(getattr(response, "raw", None), "retries", None))
            for response in (*value.history, value)
        )
    if _is(value, "Retry", packages=("urllib3",)):
        return not all(
            _turned_away(attempt.status) if attempt.status else _failed_to_connect(attempt.error)
            for attempt in value.history
        )
    return False


def _turned_away(status: int, wait: float | None = None) -> bool:
    return status in _SEND_ELSEWHERE or _judge_status(status, wait) is not None


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The error, its causes, and whatever was being handled when it was raised."""
    seen: set[int] = set()
    pending: list[BaseException | None] = [error]
    while pending:
        link = pending.pop()
        if link is not None and id(link) not in seen:
            seen.add(id(link))
            pending += [link.__cause__, link.__context__]
            yield link


def _is(value: object, *names: str, packages: tuple[str, ...] = _CLIENTS) -> bool:
    """`isinstance` by name, for classes of packages that may not be installed."""
    return any(cls.__name__ in names and _package(cls.__module__) in packages for cls in type(value).__mro__)


def _package(module: str) -> str:
    return module.partition(".")[0]
