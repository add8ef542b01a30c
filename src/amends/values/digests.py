"""Digests of values that are not stored. They are equal for equal values, in any process and in any release."""

import hashlib
import json
from dataclasses import fields
from datetime import date, time, timedelta
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, BaseModel

from amends.values.codec import SECRETS

_ADDRESSES = (PurePath, AnyUrl, IPv4Address, IPv6Address, IPv4Network, IPv6Network)
SCALARS = (str, bytes, int, float, Decimal, UUID, Enum, date, time, timedelta, *_ADDRESSES, *SECRETS)
OPAQUE = {"opaque": True}  # This spells a client, a sentinel, or any other object that is not data.
_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_DATA = (*SCALARS, list, tuple, set, frozenset, dict, BaseModel)
_DEEPEST = 16


def digest(*parts: Any) -> str:
    """Returns a digest of JSON data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def spell(value: Any, depth: int = _DEEPEST) -> Any:
    """Returns a value as JSON data to take a digest of. It reveals secrets, so it must not be stored."""
    if value is None or type(value) in (str, bool):
        return value
    if not issubclass(type(value), _DATA) and not hasattr(type(value), "__dataclass_fields__"):
        return OPAQUE  # Only the type is looked at, since `isinstance` would evaluate a lazy object.
    if isinstance(value, SECRETS):
        return spell(value.get_secret_value(), depth)
    if isinstance(value, Enum):
        return spell(value.value, depth)
    if isinstance(value, int | float | Decimal):
        number = Decimal(float.__repr__(value) if isinstance(value, float) else value)
        return {"number": str(number.normalize(_EXACT) if number.is_finite() else number)}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, SCALARS):
        return value if isinstance(value, str) else str(value)
    if not depth:
        return OPAQUE
    if isinstance(value, list | tuple):
        return [spell(each, depth - 1) for each in value]
    if isinstance(value, set | frozenset | dict):
        members = value.items() if isinstance(value, dict) else value
        return {"members": sorted(json.dumps(spell(each, depth - 1), sort_keys=True) for each in members)}
    if isinstance(value, BaseModel):
        return [type(value).__name__, spell(dict(value), depth - 1), sorted(value.model_fields_set)]
    return [type(value).__name__, [spell(getattr(value, field.name, None), depth - 1) for field in fields(value)]]
