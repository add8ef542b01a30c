"""The stored form of a value: JSON data, with a tag wherever JSON alone would lose its meaning.

A tagged value is `{"$amends": kind, "value": shown, ...}`, where `shown` is what a report displays for it.
"""

from typing import Any

TAG = "$amends"


def withheld(digest: str) -> dict[str, str]:
    """Returns a placeholder for an argument that counts in its call's identity, but is neither stored nor shown."""
    return {TAG: "withheld", "digest": digest}


def verbatim(stored: Any) -> dict[str, Any]:
    """Marks a value that is rebuilt as it stands: its text is not parsed, and its constructors are not run."""
    return {TAG: "verbatim", "value": stored}


def is_withheld(stored: Any) -> bool:
    return type(stored) is dict and stored.get(TAG) == "withheld"


def plain(stored: Any) -> Any:
    """Returns a copy of a stored value as plain JSON, without its tags and its withheld arguments."""
    if type(stored) is list:
        return [plain(each) for each in stored]
    if type(stored) is not dict:
        return stored
    if TAG in stored:
        if "keys" not in stored:
            return plain(stored.get("value"))
        stored = stored["value"]  # This is a user's mapping, in which TAG is a key like any other.
    return {name: plain(each) for name, each in stored.items() if not is_withheld(each)}
