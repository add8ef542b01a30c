"""Calls whose client gave up on the request, while the tool's thread went on."""

import asyncio
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class AbandonedCall:
    """A call that is kept until its request is answered, in case the client abandons the request first."""

    tool_and_arguments: tuple[str, dict[str, Any]]
    abandoned: asyncio.Event  # shared by the calls of one request
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    succeeded: bool = False
    result: Any = None

    async def adopt_result(self, others: "list[AbandonedCall]") -> None:
        """Takes the result of an equal call that was abandoned, because a client that asks again means that call.

        Only a success is passed on here. The scope itself remembers any other outcome.
        """
        for other in list(others):
            is_equal = other.tool_and_arguments == self.tool_and_arguments
            if is_equal and other.abandoned.is_set() and other.abandoned is not self.abandoned:
                await other.ended.wait()
                if other in others:
                    others.remove(other)
                    if other.succeeded:
                        self.succeeded, self.result = True, other.result
                        return
