"""Identifying a model's tool call. Providers reuse call ids, or send none, so an id alone identifies nothing."""

import hashlib
import json
from typing import Any, NamedTuple

from amends.core.scope import call_id

_encode = json.JSONEncoder(sort_keys=True, default=str).encode


def digest(provider_id: str, tool: str, arguments: Any) -> str:
    """Identifies a call within one turn. It is a digest because the arguments may hold what must not be stored."""
    return hashlib.sha256(_encode([provider_id, tool, arguments]).encode()).hexdigest()[:32]


def turn_of(position: int, reply: str) -> str:
    """Names a turn by its position in its conversation, and by text that no other reply of a model has."""
    return f"{position}.{hashlib.sha256(reply.encode(errors='replace')).hexdigest()[:16]}"


class CallId(NamedTuple):
    """A call's `digest`, and its turn if that is known."""

    digest: str
    turn: str | None

    def text(self, nth: int = 1) -> str:
        """Returns the id that the ledger holds for the call's `nth` use of one decorated tool."""
        return call_id(self.digest if nth == 1 else f"{self.digest}#{nth}", self.turn) or ""

    def reruns(self, nth: int, earlier: str) -> bool:
        """Tells whether the id `earlier` is this call's, from before its agent was started again from the beginning."""
        if self.turn is None:
            return False
        position = self.turn.partition(".")[0]
        return earlier.startswith(f"{position}.") and earlier.endswith(CallId(self.digest, None).text(nth))
