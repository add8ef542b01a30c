"""The options of steps and compensations, and the checks on their values."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, Unpack

from amends.core.spec import Choice, Compensability
from amends.errors import DefinitionError

if TYPE_CHECKING:
    from tenacity import BaseRetrying

Duration: TypeAlias = float | timedelta
Hook: TypeAlias = Callable[..., Any]
Amount: TypeAlias = int | float | Decimal | str

LONGEST = 1e9  # The longest duration, in seconds, is about 30 years.


class CallOptions(TypedDict, total=False):
    """The options of one call, which is an action or a compensation."""

    timeout: Duration | None
    retry: "int | BaseRetrying"
    fails_on: type[Exception] | Collection[type[Exception]]
    classify: Callable[[Exception], Any] | None
    verify: Hook | None
    idempotent: bool | Duration
    lookup: Hook | None
    settle: Duration | None
    check: Hook | None
    approval: bool | Hook


class Compensation:
    """Declares how a step is undone. It has its own attempts and key, and inherits none of the step's options."""

    def __init__(
        self,
        fn: Hook,
        *,
        window: Duration | None = None,
        cost: Amount | Hook | None = None,
        reread: Hook | Literal[False] | None = None,
        version: str | Callable[[Any], Any] | None = None,
        **options: Unpack[CallOptions],
    ) -> None:
        where = f"Compensation({getattr(fn, '__name__', fn)})"
        check_names(where, options, (*CallOptions.__annotations__, "window", "cost", "reread", "version"))
        if version is not None and not reread:
            raise DefinitionError(f"{where}: version is only compared after a reread; add reread=")
        self.fn = fn
        self.window = None if window is None else seconds(where, "window", window)
        self.cost = cost if cost is None or callable(cost) else amount(f"{where}: cost", cost)
        self.reread = reread or None
        self.may_use_snapshot_as_guard = reread is None
        self.version = version
        self.options = options


class StepOptions(CallOptions, total=False):
    """The options of a step: those of its action, and how it is undone, ordered and recorded."""

    compensate: Hook | Compensation | None
    correct: Hook | Compensation | None
    compensability: Compensability | Literal["automatic", "conditional", "mitigable", "irreversible", "read_only"]
    idempotency_key: Hook | None
    snapshot: Hook | None
    record: Hook | None
    external_id: Hook | None
    target: Hook | None
    depends_on: str | Sequence[str]
    priority: int
    pivot: bool
    alternatives: Sequence[Hook]
    on_failure: Choice | Hook
    on_unknown: Literal["ask", "compensate"]
    unrecorded: str | Collection[str]
    args: Hook | None
    defer: bool


def suggestion(word: object, choices: Collection[str], listing: str = "choose from") -> str:
    """Names the choice that a mistyped word is closest to, or lists all the choices if none is close."""
    close = get_close_matches(str(word), choices, 1) or get_close_matches(str(word).lower(), choices, 1)
    return f"did you mean {close[0]!r}?" if close else f"{listing}: {', '.join(choices) or 'none'}"


def check_names(where: str, options: Mapping[str, object], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            raise DefinitionError(f"{where}: there is no option {name!r}; {suggestion(name, known, 'the options are')}")


def seconds(where: str, option: str, value: object, *, zero: bool = False) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    is_number = isinstance(number, int | float) and not isinstance(number, bool)
    if is_number and isinstance(number, int | float) and number < LONGEST and (number > 0 or (zero and number == 0)):
        return float(number)
    raise DefinitionError(f"{where}: {option} must be positive seconds or a timedelta, under 30 years, not {value!r}")


def amount(what: str, value: object) -> str:
    """Checks an amount of money, and returns it as exact text."""
    try:
        number = Decimal(str(value))
        if math.isfinite(number) and number >= 0:
            return str(number)
    except (InvalidOperation, ValueError):
        pass
    raise DefinitionError(f"{what} must be an amount of zero or more, not {value!r}")


def one_of(where: str, option: str, value: object, choices: Collection[str]) -> Any:
    if not isinstance(value, str) or value not in choices:
        raise DefinitionError(f"{where}: {option} must be one of {', '.join(choices)}, not {value!r}")
    return value


def of_type(where: str, option: str, value: object, kind: type) -> Any:
    if type(value) is not kind:
        raise DefinitionError(f"{where}: {option} must be of type {kind.__name__}, not {value!r}")
    return value


def names(where: str, option: str, value: object) -> tuple[str, ...]:
    listed = (value,) if isinstance(value, str) else tuple(value) if isinstance(value, Collection) else (value,)
    if not all(isinstance(name, str) for name in listed):
        raise DefinitionError(f"{where}: {option} must be a list of names, not {value!r}")
    return tuple(map(str, listed))


def is_plain_text(text: str) -> bool:
    return "\0" not in text and text == text.encode(errors="replace").decode()


def label(what: str, value: object, error: type[DefinitionError] = DefinitionError) -> str:
    """Checks that a name or an id is one that every ledger and shell can hold, and returns it."""
    if isinstance(value, str) and value.strip() and len(value) <= 255 and is_plain_text(value):
        return value
    raise error(f"{what} must be text of 1 to 255 characters, not {repr(value)[:80]}")
