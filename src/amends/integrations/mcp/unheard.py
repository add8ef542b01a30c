"""Results that no client heard, because it gave up on a request whose thread went on."""

import asyncio
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Made:
    """One call of one request."""

    call: tuple[str, dict[str, Any]]
    abandoned: asyncio.Event  # its request's
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    succeeded: bool = False
    result: Any = None


async def take_up(others: list[Made], mine: Made) -> None:
    """An equal call means the one that was given up on, so it gets that result. The engine knows of other outcomes."""
    for other in list(others):
        if other.call == mine.call and other.abandoned.is_set() and other.abandoned is not mine.abandoned:
            await other.ended.wait()
            if other in others:
                others.remove(other)
                if other.succeeded:
                    mine.succeeded, mine.result = True, other.result
                    return
