"""What one error of a client library says about its request. Classes are known by package and name, not imported."""

import errno
from traceback import walk_tb
from types import FrameType
from typing import Any, Literal

from amends.define.frameworks import class_names, is_a

Symptom = Literal[
    "unsent",  # No connection was made.
    "lost",  # The request timed out, the connection was lost, or the reply was cut off.
    "unreadable",  # A whole reply came, which the client could not use.
    "server_error",  # The server said that it could not serve the request.
]

_HTTPX = {
    "unsent": "ConnectError ConnectTimeout PoolTimeout",
    "lost": "TimeoutException NetworkError RemoteProtocolError ProxyError",
    "unreadable": "DecodingError TooManyRedirects",
}
# A class has the entry of its nearest listed ancestor. A wrapper is "unsent" if what it wraps is, and else "lost".
_CLASSES = {
    "builtins": {"unsent": "ConnectionRefusedError", "lost": "ConnectionError TimeoutError"},
    "asyncio": {"lost": "CancelledError IncompleteReadError"},
    "concurrent": {"lost": "CancelledError BrokenExecutor"},
    "http": {"lost": "IncompleteRead BadStatusLine", "unreadable": "LineTooLong UnknownProtocol"},
    "imaplib": {"lost": "abort"},
    "multiprocessing": {"lost": "TimeoutError"},
    "smtplib": {"unsent": "SMTPConnectError", "lost": "SMTPServerDisconnected"},
    "socket": {"unsent": "gaierror"},
    "ssl": {"unsent": "SSLCertVerificationError", "lost": "SSLError"},
    "subprocess": {"lost": "TimeoutExpired"},
    "urllib": {"lost": "ContentTooShortError"},
    "aiohttp": {
        "unsent": "ClientConnectorError ConnectionTimeoutError ServerFingerprintMismatch",
        "lost": "ClientConnectionError ClientPayloadError",
        "unreadable": "ContentTypeError TooManyRedirects RedirectClientError HttpProcessingError",
    },
    "anyio": {"lost": "BrokenResourceError EndOfStream IncompleteRead"},
    "botocore": {
        "unsent": "EndpointConnectionError ConnectTimeoutError",
        "lost": "ConnectionError HTTPClientError IncompleteReadError",
        "unreadable": "ResponseParserError ChecksumError FlexibleChecksumError",
    },
    "grpc": {"lost": "FutureTimeoutError FutureCancelledError"},
    "httpcore": _HTTPX,
    "httpcore2": _HTTPX,
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "openai": {
        "wrapper": "APIConnectionError",
        "lost": "WebSocketConnectionClosedError",
        "unreadable": "APIResponseValidationError LengthFinishReasonError ContentFilterFinishReasonError",
    },
    "psycopg_pool": {"unsent": "PoolTimeout PoolClosed TooManyRequests"},
    "pymongo": {"lost": "ConnectionFailure ExecutionTimeout WTimeoutError"},
    "redis": {"lost": "ConnectionError TimeoutError"},
    "requests": {
        "wrapper": "ConnectionError",
        "lost": "Timeout ChunkedEncodingError RetryError",
        "unreadable": "ContentDecodingError JSONDecodeError TooManyRedirects",
    },
    "sqlalchemy": {"unsent": "TimeoutError", "lost": "DisconnectionError"},
    "stripe": {"wrapper": "APIConnectionError"},
    "urllib3": {
        "unsent": "ConnectTimeoutError EmptyPoolError",
        "wrapper": "MaxRetryError SSLError",
        "lost": "TimeoutError ProtocolError ProxyError",
        "unreadable": "DecodeError",
    },
}
_ENTRIES: dict[tuple[str, str], Any] = {
    (package, name): entry
    for package, entries in _CLASSES.items()
    for entry, names in entries.items()
    for name in names.split()
}
PACKAGES = frozenset(_CLASSES)

_NETWORK_DOWN = (errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH)
# With these statuses, a server or a proxy reports a timeout or a lost connection.
_GATEWAY_GAVE_UP = (408, 499, 502, 504, 520, 524)
# These SQL states are connection errors, shutdowns and "statement completion unknown".
_POSTGRES_LOST = ("08", "57P01", "57P02", "40003")
_POSTGRES_TIMED_OUT = ("57014", "55P03")  # The server itself ended the statement, and rolled it back.
_GRPC_LOST = ("CANCELLED", "DEADLINE_EXCEEDED", "UNAVAILABLE", "UNKNOWN", "INTERNAL", "DATA_LOSS")


def symptom(error: BaseException) -> Symptom | None:
    """Says what an error shows by itself, whatever led up to it. It is None for a real answer or an unknown error."""
    entry: Symptom | Literal["wrapper"] | None
    cls: type = type(error)
    entry = next(filter(None, map(_ENTRIES.get, class_names(cls))), None)
    if entry == "wrapper" or (is_a(error, "sqlalchemy", "DBAPIError") and get(error, "connection_invalidated")):
        wrapped = _wrapped(error)
        return "unsent" if wrapped is not None and symptom(wrapped) == "unsent" else "lost"
    if entry is not None:
        return entry
    if (status := http_status(error)) is not None:
        if status < 300 and is_a(error, "stripe", "APIError"):
            return "unreadable"
        return "lost" if status in _GATEWAY_GAVE_UP else "server_error" if status >= 500 else None
    if is_a(error, "grpc", "RpcError"):
        return _grpc_symptom(error)
    if is_a(error, "psycopg psycopg2", "OperationalError") or is_a(error, "asyncpg", "PostgresError"):
        return _postgres_symptom(error)
    return "lost" if isinstance(error, OSError) and error.errno in _NETWORK_DOWN else None


def http_status(error: BaseException) -> int | None:
    """Returns the status of the reply that a client raised this error for."""
    status = None
    if is_a(error, "httpx httpx2 requests", "HTTPError") or is_a(error, "openai", "APIStatusError"):
        status = get(error, "response", "status_code")
    elif is_a(error, "aiohttp", "ClientResponseError"):
        status = get(error, "status")
    elif is_a(error, "botocore", "ClientError"):
        status = get(error, "response", "ResponseMetadata", "HTTPStatusCode")
    elif is_a(error, "stripe", "StripeError"):
        status = get(error, "http_status")
    elif is_a(error, "urllib", "HTTPError"):
        status = get(error, "code")
    return status if isinstance(status, int) else None


def _wrapped(error: BaseException) -> BaseException | None:
    candidates = (get(error, "reason"), *error.args[:1], error.__cause__, error.__context__)
    return next((each for each in candidates if isinstance(each, BaseException)), None)


def _grpc_symptom(error: Any) -> Symptom | None:
    try:
        code, details = error.code().name, error.details() or ""
    except (AttributeError, TypeError):  # The base class has neither method.
        return None
    if code == "UNAVAILABLE" and details.startswith(("failed to connect to all addresses", "DNS resolution failed")):
        return "unsent"
    if code == "RESOURCE_EXHAUSTED" and "CLIENT: Received message larger" in details:
        return "unreadable"
    return "lost" if code in _GRPC_LOST else None


def _postgres_symptom(error: BaseException) -> Symptom | None:
    if any(frame.f_code.co_name == "connect" for frame in frames_in(error, "psycopg psycopg2 asyncpg")):
        return "unsent"
    state = get(error, "sqlstate") or get(error, "pgcode")
    if not state or state.startswith(_POSTGRES_LOST):
        return "lost"
    return "server_error" if state in _POSTGRES_TIMED_OUT else None


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def frames_in(error: BaseException, packages: str) -> list[FrameType]:
    """Returns the frames of these packages that the error passed through."""
    return [frame for frame, _ in walk_tb(error.__traceback__) if package_of(frame) in packages.split()]


def get(value: Any, *path: str) -> Any:
    """Follows attributes and keys. Returns None if one is missing, as in an error that was built by hand."""
    try:
        for name in path:
            value = value[name] if isinstance(value, dict) else getattr(value, name)
    except Exception:  # httpx raises RuntimeError for a request that was never set.
        return None
    return value
