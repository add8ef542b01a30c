"""Deciding whether an exception, with all that led up to it, can be evidence that a call had no effect."""

import sys
from collections.abc import Iterator
from typing import Any

from amends.define.frameworks import is_a
from amends.errors import Failed
from amends.execute.client_errors import PACKAGES, frames_in, get, http_status, package_of, symptom

_HTTP_CLIENTS = "httpx httpx2 requests urllib3 aiohttp"
_SEE_OTHER = (301, 302, 303)  # These may follow a request that was carried out.
_SEND_ELSEWHERE = (307, 308)
_LIBRARIES = PACKAGES | sys.stdlib_module_names | {"aiohappyeyeballs", "psycopg", "trio"}


def leaves_doubt(error: BaseException) -> bool:
    """Tells whether a request may have landed unanswered: this one, or an earlier one of the client or the caller."""
    links = list(causes(error))
    connecting = {id(part) for link in links if symptom(link) == "unsent" for part in _raised_inside(link)}
    return any(
        (symptom(link) in ("lost", "unreadable") and id(link) not in connecting) or _follows_another_request(link)
        for link in links
    )


def may_pass(error: BaseException) -> bool:
    """Tells whether the error is trouble with the network or the server, which a later try may not meet."""
    return any(symptom(link) in ("unsent", "lost", "server_error") for link in causes(error))


def shows_absence(error: BaseException) -> bool:
    """Tells whether a read's error says that there is nothing to read, rather than that it could not be read."""
    is_missing = isinstance(error, LookupError | FileNotFoundError | Failed) or http_status(error) in (404, 410)
    no_row = is_a(error, "django sqlalchemy", "ObjectDoesNotExist NoResultFound")
    return (is_missing or no_row) and not may_pass(error)


def reported_failure(value: Any, is_compensation: bool) -> str | None:
    """Describes a value that a client returns in place of raising, for a request that did not succeed.

    An action's exit status may be its answer, as for a shell tool, so only a compensation's counts.
    """
    if value is None or type(value).__module__ == "builtins":
        return None
    if is_a(value, _HTTP_CLIENTS, "Response BaseHTTPResponse HTTPResponse ClientResponse"):
        status = get(value, "status_code") or get(value, "status")
        return f"a response with the status {status}" if isinstance(status, int) and status >= 400 else None
    if is_compensation and is_a(value, "subprocess", "CompletedProcess") and value.returncode:
        return f"a process with the exit status {value.returncode}"
    return None


def is_refusal(status: int) -> bool:
    """Tells whether this HTTP status says that the request was not carried out.

    Some servers choose the format of a reply, and send 406, only after saving. 408 is also sent for a handler that ran
    too long, and 409 for a key that is still being processed. Codes above 451 are proxies' own.
    """
    return 400 <= status <= 451 and status not in (406, 408, 409)


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yields the error, its causes, the members of a group, and whatever was being handled when each was raised."""
    seen: set[int] = set()
    pending = [error]
    while pending:
        if id(link := pending.pop()) not in seen:
            seen.add(id(link))
            yield link
            pending += _direct_causes(link)


def _direct_causes(error: BaseException) -> list[BaseException]:
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return [each for each in (error.__cause__, error.__context__, *members) if each is not None]


def _raised_inside(error: BaseException) -> Iterator[BaseException]:
    """Yields the low-level errors that a client turned into this one, such as the socket's timeout in connecting.

    An error that reached the caller's own code is not among them: it ended an earlier request.
    """
    seen: set[int] = set()
    pending = _direct_causes(error)
    while pending:
        link = pending.pop()
        caught_in = link.__traceback__ and package_of(link.__traceback__.tb_frame)
        if id(link) not in seen and (caught_in is None or caught_in in _LIBRARIES):
            seen.add(id(link))
            yield link
            pending += _direct_causes(link)


def _follows_another_request(error: BaseException) -> bool:
    """Tells whether a request may have landed before this error: one that was redirected, or that a client retried."""
    if http_status(error) in _SEE_OTHER or _urllib_was_redirected(error):
        return True
    if is_a(error, "botocore", "ClientError"):
        return bool(get(error, "response", "ResponseMetadata", "RetryAttempts"))
    if is_a(error, "botocore", "ConnectionError"):
        return any(frame.f_locals.get("attempts", 1) > 1 for frame in frames_in(error, "botocore"))
    if is_a(error, "stripe", "StripeError"):
        return _stripe_may_have_retried(error)
    if is_a(error, "aiohttp", "ClientError") and _aiohttp_retried(error):
        return True
    headers = get(error, "request", "headers")
    if is_a(headers, "httpx httpx2", "Headers") and headers.get("x-stainless-retry-count", "0") != "0":
        return True  # openai counts its retries in this header.
    return _client_shows_earlier_request(error)


def _urllib_was_redirected(error: BaseException) -> bool:
    """Looks for a redirect in urllib's frames. It keeps no history, but the handler that follows one has its status."""
    return any(frame.f_locals.get("code") in _SEE_OTHER for frame in frames_in(error, "urllib"))


def _stripe_may_have_retried(error: BaseException) -> bool:
    """Tells whether a retry by Stripe's client may hide an earlier try that landed.

    A retry repeats a POST's idempotency key, so Stripe answers it as it did the first try, with some exceptions.

    The rate limiter (429) comes before that check, 409 says that the key is in use, and a DELETE has no key. Only an
    error in connecting shows whether there was a retry, so the others count only if retries were turned off.
    """
    scopes = [frame.f_locals for frame in frames_in(error, "stripe")]
    if is_a(error, "stripe", "APIConnectionError"):
        return any(scope.get("num_retries") for scope in scopes)
    status, deletes = http_status(error), any(str(scope.get("method")).lower() == "delete" for scope in scopes)
    if status is None or not (status in (409, 429) or status >= 500 or (deletes and status == 404)):
        return False
    requestors = [scope["self"] for scope in scopes if is_a(scope.get("self"), "stripe", "_APIRequestor")]
    return bool(scopes) and not (requestors and get(requestors[-1], "_options", "max_network_retries") == 0)


def _aiohttp_retried(error: BaseException) -> bool:
    """Tells whether aiohttp repeated a PUT or a DELETE. It does so once on a lost connection, and clears this flag."""
    return any(
        frame.f_locals.get("retry_persistent_connection") is False and frame.f_locals.get("method") in ("PUT", "DELETE")
        for frame in frames_in(error, "aiohttp")
    )


def _client_shows_earlier_request(error: BaseException) -> bool:
    """Tells whether an HTTP client's frames or history show an earlier request that may have landed.

    An error in connecting keeps no history, so earlier exchanges show only in the client's frames. They are found there
    by type, which outlasts the names of private variables.
    """
    if not is_a(error, _HTTP_CLIENTS, "HTTPError InvalidURL RequestException ClientError"):
        return False
    own = get(error, "response")
    in_frames = [own, *(value for frame in frames_in(error, _HTTP_CLIENTS) for value in frame.f_locals.values())]
    responses = [value for value in in_frames if is_a(value, _HTTP_CLIENTS, "Response ClientResponse")]
    history = [earlier for each in (error, *responses) for earlier in get(each, "history") or ()]
    retries = [*in_frames, *(get(each, "raw", "retries") for each in (*responses, *history))]
    others = [] if http_status(error) is not None and own is None else [each for each in responses if each is not own]
    return (
        any(_status(each) in _SEE_OTHER for each in history)
        or not all(_was_turned_away(_status(each)) for each in others)
        or not all(
            _was_turned_away(attempt.status) if attempt.status else symptom(attempt.error) == "unsent"
            for retry in retries
            if is_a(retry, "urllib3", "Retry")
            for attempt in retry.history
        )
    )


def _status(response: Any) -> int:
    return get(response, "status_code") or get(response, "status") or 0


def _was_turned_away(status: int) -> bool:
    return status in _SEND_ELSEWHERE or is_refusal(status)
