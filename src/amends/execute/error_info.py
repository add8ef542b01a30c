"""What an exception says about the outside world, and its text for the ledger."""

import traceback
from collections.abc import Collection
from functools import lru_cache

from amends.core.events import Ending, ErrorInfo
from amends.define.frameworks import is_pause
from amends.errors import Conflict, Failed, Transient
from amends.execute.evidence import causes
from amends.execute.redaction import redact
from amends.values.codec import Unstorable

_MOST_TEXT = 8_000


def stated_ending(error: object) -> Ending | None:
    """Returns the ending that an exception, or what `classify` made of one, states outright."""
    kind = error if isinstance(error, type) else type(error)
    for signal, ending in ((Failed, "failed"), (Transient, "transient"), (Conflict, "conflict")):
        if issubclass(kind, signal):
            return ending  # type: ignore[return-value]
    return "paused" if isinstance(error, BaseException) and is_pause(error) else None


def unchain(error: BaseException, handling: BaseException | None) -> None:
    """Unlinks a step's error from the exception that our caller was handling, which Python chains to it as a cause."""
    for each in causes(error) if handling is not None else ():
        if each.__context__ is handling:
            object.__setattr__(each, "__context__", None)


def error_info(error: BaseException, secrets: Collection[str] = ()) -> ErrorInfo:
    """Returns an error's text for the ledger. It is redacted before it is cut, since half a secret would be missed."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__", "").startswith("amends."):
        frames = frames.tb_next
    if error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup):
        described, stack = traceback.TracebackException(type(error), error, frames), ""
    else:
        described = traceback.TracebackException(type(error), error, None)
        stack = _stack_text(
            tuple((at.f_code.co_filename, line, at.f_code.co_name) for at, line in traceback.walk_tb(frames))
        )
    text = str(described)
    plain = type(error) in (Failed, Transient, Conflict, Unstorable) and text
    message = text if plain else f"{type(error).__name__}: {text}".removesuffix(": ")
    return ErrorInfo(
        message=storable(redact(message, secrets), 2_000),
        traceback=storable(redact(stack + "".join(described.format()), secrets)),
    )


@lru_cache(maxsize=256)
def _stack_text(locations: tuple[tuple[str, int, str], ...]) -> str:
    """Formats a traceback's frames. Steps fail in the same few places, and reading their source is slow."""
    frames = [traceback.FrameSummary(*location) for location in locations]
    return "".join(["Traceback (most recent call last):\n", *traceback.format_list(frames)]) if frames else ""


def storable(text: str, most: int = _MOST_TEXT) -> str:
    """Returns text that a ledger can store: cut in the middle if it is too long, and with lone surrogates escaped."""
    if len(text) > most:
        text = f"{text[: most // 2]} [...] {text[-most // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
