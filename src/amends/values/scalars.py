"""Converts standard types that JSON lacks, such as bytes, decimals and times, to their tagged form and back."""

import sys
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Interface, IPv6Network
from math import isfinite
from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from re import Pattern
from re import compile as compile_pattern
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic_core import to_jsonable_python

Tag = dict[str, Any]
LONGEST_INT = 13_000  # This is in bits. JSON parsers refuse a number of more than 4,300 digits.


class Scalar(NamedTuple):
    type: type
    write: Callable[[Any], Tag]
    read: Callable[[Any, Tag], Any]  # This is given the class to build, which may be a subclass.


def zone_of(moment: datetime | time) -> Tag:
    """Names a time's zone, unless its offset says all there is. Raises ValueError for rules that have no name."""
    zone: Any = moment.tzinfo
    if zone is None:
        return {}
    if isinstance(zone, ZoneInfo) and zone.key:
        return {"zone": zone.key}
    library = type(zone).__module__.partition(".")[0]
    if library == "pytz" and zone.utcoffset(None) is None:
        return {"zone": zone.zone, "library": "pytz"}
    if library == "dateutil" and "zoneinfo/" in getattr(zone, "_filename", ""):
        return {"zone": zone._filename.rpartition("zoneinfo/")[2], "library": "dateutil.tz"}
    if type(zone) is timezone and zone.tzname(None) != timezone(zone.utcoffset(None)).tzname(None):
        return {"zone_name": zone.tzname(None)}
    is_local = library == "dateutil" and type(zone).__name__ == "tzlocal"  # Another machine may not share this zone.
    if zone.utcoffset(None) is None and not is_local:
        raise ValueError(f"its time zone, a {type(zone).__name__}, has no name to store; use zoneinfo.ZoneInfo")
    return {}


def _write_time(moment: datetime | time) -> Tag:
    text = moment.isoformat()
    shown = text.removesuffix("+00:00") + "Z" if text.endswith("+00:00") else text
    return {"value": shown, **zone_of(moment), **({"fold": 1} if moment.fold else {})}


def _read_time(cls: Any, tag: Tag) -> Any:
    moment = cls.fromisoformat(tag["value"])
    if "zone" in tag:
        library = sys.modules.get(tag.get("library", ""))
        if library is not None and tag["library"] == "pytz":
            moment = moment.astimezone(library.timezone(tag["zone"]))
        else:
            moment = moment.replace(tzinfo=library.gettz(tag["zone"]) if library else ZoneInfo(tag["zone"]))
    elif "zone_name" in tag:
        moment = moment.replace(tzinfo=timezone(moment.utcoffset(), tag["zone_name"]))
    return moment.replace(fold=1) if "fold" in tag else moment


def _write_int(number: int) -> Tag:
    return {"value": int.__int__(number) if number.bit_length() <= LONGEST_INT else hex(number)}


def _read_int(cls: Any, tag: Tag) -> Any:
    return cls(int(tag["value"], 16) if isinstance(tag["value"], str) else tag["value"])


def _write_float(number: float) -> Tag:
    exact = float.__float__(number)
    return {"value": exact if isfinite(exact) else {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}[repr(exact)]}


def _write_duration(span: timedelta) -> Tag:
    return {"value": to_jsonable_python(span), "parts": [span.days, span.seconds, span.microseconds]}


def _as_text(cls: Any) -> Scalar:
    return Scalar(cls, lambda value: {"value": cls.__str__(value)}, lambda cls, tag: cls(tag["value"]))


def _as_base64(cls: type) -> Scalar:
    return Scalar(
        cls,
        lambda value: {"value": urlsafe_b64encode(value).decode()},
        lambda cls, tag: cls(tag["value"].encode() if "utf8" in tag else urlsafe_b64decode(tag["value"])),
    )


_PATHS = (PosixPath, WindowsPath, PurePosixPath, PureWindowsPath)
_ADDRESSES = (IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Interface, IPv6Network)

# The keys are the kinds that the ledger holds, so they must not change.
SCALARS: dict[str, Scalar] = {
    **{cls.__name__: _as_text(cls) for cls in (str, Decimal, Fraction, UUID, *_PATHS, *_ADDRESSES)},
    "bytes": _as_base64(bytes),
    "bytearray": _as_base64(bytearray),
    "int": Scalar(int, _write_int, _read_int),
    "float": Scalar(float, _write_float, lambda cls, tag: cls(float(tag["value"]))),
    "complex": Scalar(complex, lambda z: {"value": complex.__repr__(z).strip("()")}, lambda cls, t: cls(t["value"])),
    "date": Scalar(date, lambda day: {"value": day.isoformat()}, lambda cls, tag: cls.fromisoformat(tag["value"])),
    "time": Scalar(time, _write_time, _read_time),
    "datetime": Scalar(datetime, _write_time, _read_time),
    "timedelta": Scalar(timedelta, _write_duration, lambda cls, tag: cls(*tag["parts"])),
    "ZoneInfo": _as_text(ZoneInfo),
    "Pattern": Scalar(
        Pattern,
        lambda pattern: {"value": str(pattern.pattern), "flags": int(pattern.flags)},
        lambda _, tag: compile_pattern(tag["value"], tag["flags"]),
    ),
}
