"""What an httpx or requests error proves about a call. Neither library is imported."""

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http.client import responses as phrases
from typing import Any

from amends import Conflict, Failed, Transient
from amends.adapters.clients import causes, http_status, is_a, is_refusal, leaves_doubt, symptom

__all__ = ["classify"]

_CLIENTS = "httpx httpx2 requests"
_ERRORS = "HTTPError RequestException"
_BAD_URL = "InvalidURL UnsupportedProtocol MissingSchema InvalidSchema"


def classify(error: BaseException) -> Failed | Transient | Conflict | None:
    """Say whether an HTTP error proves that nothing happened; `None` means that it is unknown.

    Pass it as `classify=` for a function that makes one request with an effect and calls
    `raise_for_status()`.
    """
    if leaves_doubt(error) or any(is_a(each, _CLIENTS, _ERRORS) and not _judge_error(each) for each in causes(error)):
        return None
    return _judge_error(error)


def _judge_error(error: Any) -> Failed | Transient | Conflict | None:
    if is_a(error, _CLIENTS, _BAD_URL):
        return Failed("the URL is not valid")
    if not is_a(error, _CLIENTS, _ERRORS):
        return None
    if symptom(error) == "unsent":
        return Transient("could not connect to the server")
    status = http_status(error)
    return None if status is None else _judge_status(status, _retry_after(error.response.headers))


def _judge_status(status: int, wait: float | None) -> Failed | Transient | Conflict | None:
    message = f"the server answered {status} {phrases.get(status, '')}".rstrip()
    if status == 412:
        return Conflict(message)
    # A bare 503 is also what a proxy says when the server behind it dies in mid-request.
    if status in (421, 425, 429) or (status in (413, 503) and wait is not None):
        return Transient(message, retry_after=wait)
    return Failed(message) if is_refusal(status) else None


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
