"""What a live value holds, and spelling equal values alike."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any

from pydantic import BaseModel

_SCALARS = frozenset({str, int, float, bool, type(None)})
_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)


def parts(value: Any) -> Iterator[Any]:
    """The value and all that would be stored with it, but for plain scalars."""
    seen: dict[int, object] = {}
    waiting = [value]
    while waiting:
        part = waiting.pop()
        if type(part) in _SCALARS or id(part) in seen:
            continue
        seen[id(part)] = part
        yield part
        if isinstance(part, list | tuple | set | frozenset | deque):
            waiting += part
        elif isinstance(part, Mapping):
            waiting += (*part, *part.values())
        elif isinstance(part, BaseModel):
            declared = type(part).model_fields
            waiting += (each for name, each in part if name not in declared or not declared[name].exclude)
        elif is_dataclass(part) and not isinstance(part, type):
            waiting += (getattr(part, field.name, None) for field in fields(part))


def respell(stored: Any, live: Any, *, scalars: bool = False) -> Any:
    """Sorts what came from a set, whose order differs between processes. With `scalars`, 10.0 becomes 10 too."""
    if isinstance(stored, list) and isinstance(live, set | frozenset):
        return sorted(stored, key=json.dumps)
    if isinstance(stored, list) and isinstance(live, list | tuple | deque) and len(stored) == len(live):
        return [respell(*pair, scalars=scalars) for pair in zip(stored, live, strict=True)]
    if isinstance(stored, dict) and isinstance(live, Mapping) and len(stored) == len(live):
        pairs = zip(stored.items(), live.values(), strict=True)
        return {name: respell(each, source, scalars=scalars) for (name, each), source in pairs}
    if not scalars:
        return stored
    if isinstance(live, Decimal) and live.is_finite():
        return str(live.normalize(_EXACT))
    if isinstance(live, datetime) and live.tzinfo is not None:
        return str(live - datetime.fromtimestamp(0, UTC))
    return int(stored) if isinstance(stored, float) and stored.is_integer() else stored
