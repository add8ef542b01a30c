"""Formats values for a person or a model. Whatever came from a tool or a model is shown as one line of text."""

import json
from datetime import datetime
from typing import Any

_LONGEST_ARGUMENT = 500  # An approval shows this many characters of one text.
_MOST_ITEMS = 100  # An approval shows this many items of one list of plain values.


def printable(text: str) -> str:
    """Spells out escape codes, line breaks and other invisible characters."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def when(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def shown(value: Any, most: int | None = 120) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return printable(text if most is None or len(text) <= most else f"{text[:most]}...")


def abridged(value: Any) -> str:
    """Returns JSON with every field, at any depth. Each long value is cut by itself, so that none hides another."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{abridged(name)}: {abridged(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        most = len(value) if any(isinstance(each, dict | list) for each in value) else _MOST_ITEMS
        rest = [f"and {len(value) - most:,} more"] if len(value) > most else []
        return "[" + ", ".join([*map(abridged, value[:most]), *rest]) + "]"
    if isinstance(value, str) and len(value) > _LONGEST_ARGUMENT:
        return f"{abridged(value[:_LONGEST_ARGUMENT])} and {len(value) - _LONGEST_ARGUMENT:,} more characters"
    return json.dumps(value, ensure_ascii=False)
