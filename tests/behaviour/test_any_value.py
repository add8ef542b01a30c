"""Any value reaches a compensation after a restart as it was, or is refused if it is of no standard type."""

import dataclasses
import enum
import math
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, PrivateAttr

from amends import InvalidInput, Orchestrator, compensable
from amends.ledger.memory import MemoryLedger


class Color(enum.Enum):
    RED = 1
    BLUE = (0, "b")


class Size(enum.StrEnum):
    SMALL = "s"


class Sku(str):
    __slots__ = ()


class Point(NamedTuple):
    x: Any
    y: Any = None


@dataclasses.dataclass
class Box:
    content: Any


class Change(BaseModel):
    first: Any = None
    second: Any = None


class UrgentChange(Change):
    reason: str = "none"


class Session(BaseModel):
    _state: Any = PrivateAttr(None)


class Labelled(list):
    """Holds more than its items."""


def with_attribute(holder, name):
    def build(value):
        setattr(made := holder(), name, value)
        return made

    return build


offsets = st.integers(-86_399, 86_399).map(lambda seconds: timedelta(seconds=seconds))
zones = (
    st.none()
    | st.sampled_from([UTC, ZoneInfo("Europe/London"), ZoneInfo("Australia/Lord_Howe"), ZoneInfo("UTC")])
    | st.builds(timezone, offsets)
    | st.builds(timezone, offsets, st.just("CET"))
)
text = st.text(max_size=5) | st.sampled_from(["$amends", "value", "keys", "1", "1'", "null", "YWJj"])
hashable_scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), text, st.binary(max_size=5), st.uuids(), st.dates(),
    st.decimals().filter(lambda number: not number.is_snan()), st.datetimes(timezones=zones),
    st.times(timezones=zones), st.timedeltas(), st.fractions(), st.complex_numbers(), st.ip_addresses(),
    st.sampled_from([*Color, *Size, Path("a/b"), PurePosixPath("/x"), PureWindowsPath("c:/x")]), text.map(Sku),
)  # fmt: skip
keys = hashable_scalars | st.tuples(hashable_scalars, hashable_scalars) | st.frozensets(hashable_scalars, max_size=2)


def holders(inner):
    items, mappings = st.lists(inner, max_size=3), st.dictionaries(keys | text, inner, max_size=3)
    fields = st.fixed_dictionaries({}, optional={"first": inner, "second": inner})
    return st.one_of(
        items, items.map(tuple), items.map(deque), items.map(lambda each: deque(each, 5)), mappings,
        mappings.map(OrderedDict), mappings.map(lambda each: defaultdict(list, each)), inner.map(Point),
        inner.map(Box), fields.map(Change.model_validate), fields.map(UrgentChange.model_validate),
    )  # fmt: skip


leaves = (
    keys | st.sets(keys, max_size=3) | st.binary(max_size=5).map(bytearray) | st.lists(keys, max_size=3).map(Counter)
)
standard = st.recursive(leaves, holders, max_leaves=6)
awkward = st.one_of(
    st.builds(object), st.builds(range, st.integers(0, 3)), st.just("\ud800"), st.just(len), st.just(Box),
    st.builds(with_attribute(Session, "_state"), leaves), st.builds(with_attribute(Labelled, "label"), leaves),
    st.builds(with_attribute(lambda: Box(1), "note"), leaves), st.builds(defaultdict, st.just(lambda: 1)),
)  # fmt: skip
anything = st.recursive(leaves | awkward, holders, max_leaves=4)

# Each gives an annotation that admits a value, and the value put in its place.
PLACES = {
    "bare": lambda value: (None, value),
    "its class": lambda value: (type(value) if type(value).__module__ != __name__ else Any, value),
    "in a dict": lambda value: (dict[str, Any], {"key": value}),
    "in a list": lambda value: (list, [value]),
    "in a subclass": lambda value: (Change, UrgentChange(first=value)),
    "in a union": lambda value: (Change | Box | None, Box(value)),
}
places = st.sampled_from(list(PLACES))
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=250, suppress_health_check=list(HealthCheck)
)


def portrait(value):
    """All that tells one value from another, written without the library's help."""
    if isinstance(value, BaseModel):
        inside = dict(value), value.model_fields_set, value.__pydantic_private__
    elif isinstance(value, Box):
        inside = vars(value)
    elif isinstance(value, set | frozenset):
        return type(value), sorted(repr(portrait(each)) for each in value)
    elif isinstance(value, dict):
        return type(value), [portrait(item) for item in value.items()], getattr(value, "default_factory", None)
    elif isinstance(value, list | tuple | deque):
        extras = getattr(value, "maxlen", None), getattr(value, "label", "no label")
        return type(value), [portrait(each) for each in value], extras
    elif isinstance(value, datetime | time):
        return type(value), value.isoformat(), value.fold, str(value.tzinfo)
    else:
        return type(value), hex(value) if type(value) is int else repr(value)
    return type(value), portrait(inside)


def journey(annotation, value):
    """Returns the value as the action, and then the compensation in a second orchestrator, were given it."""

    def keep(value):
        seen.append(value)
        return value

    if annotation is not None:
        keep.__annotations__ = {"value": annotation, "return": annotation}
    seen, ledger = [], MemoryLedger()
    tool = compensable(compensate=lambda value, result: seen.extend((value, result)))(keep)
    with Orchestrator(ledger) as first, first.scope("r"):
        try:
            tool(value)
        except InvalidInput:
            assert seen == []
            return None
    with Orchestrator(ledger, tools=[tool]) as second:
        second.undo("r", by="ops")
        second.recover()
        assert second.report("r").status == "compensated"
    return seen


@seeded
@given(standard, places)
@example({1: "a", "1": "b", "1'": "c"}, "bare")
@example({"$amends": "bytes", "value": "YWJj"}, "in a dict")
@example({"$amends": "withheld", "digest": "0"}, "bare")
@example([10**5000, -math.inf, -0.0, Decimal("1.10"), Decimal("sNaN")], "in a subclass")
@example(datetime(2027, 10, 31, 1, 30, tzinfo=ZoneInfo("Europe/London"), fold=1), "its class")
def test_a_standard_value_comes_back_as_itself(value, place):
    annotation, value = PLACES[place](value)
    seen = journey(annotation, value)

    assert seen is not None, "it was refused"
    assert [portrait(each) for each in seen] == [portrait(value)] * 3


@seeded
@given(anything, places.filter(lambda place: place != "its class"))
def test_any_other_value_comes_back_as_itself_or_is_refused(value, place):
    annotation, value = PLACES[place](value)
    seen = journey(annotation, value)

    assert seen is None or [portrait(each) for each in seen] == [portrait(value)] * 3
