"""What an exception says about the outside world, and its text for the ledger."""

import re
import traceback
from collections.abc import Iterator

from amends.core.events import Ending, Fault
from amends.definition.frameworks import is_pause
from amends.definition.values import Unstorable
from amends.errors import Conflict, Failed, Transient

# By name, because client libraries do not derive these from the built-in classes.
_CUT_OFF = re.compile(
    r"Time[dD]?[oO]ut|Deadline|Disconnect|Connection(Error|Reset|Aborted|Closed|Lost)|BrokenPipe"
    r"|IncompleteRead|^(Read|Write|RemoteProtocol|ChunkedEncoding|Cancelled)Error"
)
_MOST_TEXT = 8_000


def stated_ending(error: object) -> Ending | None:
    """What an exception, or what `classify` made of one, says outright."""
    kind = error if isinstance(error, type) else type(error)
    for signal, ending in ((Failed, "failed"), (Transient, "transient"), (Conflict, "conflict")):
        if issubclass(kind, signal):
            return ending  # type: ignore[return-value]
    return "paused" if isinstance(error, BaseException) and is_pause(error) else None


def proves_no_effect(error: BaseException, fails_on: tuple[type, ...]) -> bool:
    return isinstance(error, fails_on) and not any(map(_is_cut_off, _causes(error)))


def _is_cut_off(error: BaseException) -> bool:
    if isinstance(error, ConnectionRefusedError):
        return False  # never connected, so nothing was sent
    return any(_CUT_OFF.search(kind.__name__) for kind in type(error).__mro__)


def _causes(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    chain: list[BaseException | None] = [error]
    while chain:
        if (each := chain.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            chain += [
                each.__cause__,
                each.__context__,
                *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()),
            ]


def unchain(error: BaseException, handling: BaseException | None) -> None:
    """What our caller was handling is no cause of a step's error, though Python chains the two."""
    for each in _causes(error) if handling is not None else ():
        if each.__context__ is handling:
            object.__setattr__(each, "__context__", None)


def fault(error: BaseException) -> Fault:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__", "").startswith("amends."):
        frames = frames.tb_next
    described = traceback.TracebackException(type(error), error, frames)
    text = str(described)
    plain = type(error) in (Failed, Transient, Conflict, Unstorable) and text
    message = text if plain else f"{type(error).__name__}: {text}".removesuffix(": ")
    return Fault(message=storable(message, 2_000), traceback=storable("".join(described.format()), _MOST_TEXT))


def storable(text: str, most: int = _MOST_TEXT) -> str:
    if len(text) > most:
        text = f"{text[: most // 2]} [...] {text[-most // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
