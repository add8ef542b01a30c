"""A model's tool call on its way through a framework, and what the model is told of it."""

import hashlib
import json
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, Self

from amends.definition.context import place, tool_call
from amends.definition.faults import storable
from amends.definition.frameworks import is_pause
from amends.definition.tool import Tool
from amends.errors import (
    AmbiguousCall,
    AmendsError,
    ApprovalRequired,
    DefinitionError,
    InvalidInput,
    KeyReused,
    LedgerError,
    OutcomeUnknown,
    RunBusy,
    RunClosed,
)
from amends.report.model import Report
from amends.report.text import without_commands
from amends.runtime.scope import Scope

_SPEAK_FOR_THEMSELVES = (AmbiguousCall, ApprovalRequired, InvalidInput, KeyReused, OutcomeUnknown, RunClosed)
_STOP_THE_AGENT = (DefinitionError, LedgerError, RunBusy)


def active_scope() -> Scope | None:
    """None outside a run, inside a step, and under `amends.testing.bare`."""
    here = place.get()
    return here.scope if isinstance(here, ModelCall) else here if isinstance(here, Scope) else None


def suspend(scope: Scope | None, cause: Hashable) -> None:
    if scope is not None:
        with suppress(RunClosed):  # a stream may outlive its scope
            scope.suspend(cause)


def identify(call_id: str, tool: str, arguments: Any) -> str:
    """Providers reuse call ids, so an id stands for a call only together with its tool and arguments.

    It is a digest because the arguments may hold what must not be stored.
    """
    return hashlib.sha256(json.dumps([call_id, tool, arguments], sort_keys=True, default=str).encode()).hexdigest()[:32]


def timed_out(tool: str) -> str:
    """For a framework's own timeout, whose words would pass for a failure."""
    return (
        f"The outcome of {tool} is unknown (it timed out): it may or may not have happened."
        " Do not call it again or try another way; tell the user that it must be checked."
    )


class ModelCall:
    """While it is entered, decorated tools reach their scope through it.

    So it can give them the call's identity, and sees their errors before a framework swallows them.
    """

    error: Exception | None = None  # of the latest decorated tool
    acted = False  # a tool with an effect was called

    def __init__(self, scope: Scope, identity: str | None) -> None:
        self.scope, self.identity = scope, identity
        self._tool = ""
        self._counts: Counter[str] = Counter()

    def __enter__(self) -> Self:
        self._token = place.set(self)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> bool:
        """Keeps back a decorated tool's error, if it is one for the model."""
        place.reset(self._token)
        if self.error is None or (error is not None and error is not self.error):
            return False
        if is_pause(self.error) or (
            isinstance(self.error, _STOP_THE_AGENT) and not isinstance(self.error, _SPEAK_FOR_THEMSELVES)
        ):
            raise self.error
        return True

    def call(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with tool_call(self._begin(tool, args, kwargs)):
                return self.scope.call(tool, args, kwargs)
        except Exception as error:
            self.error, self._tool = error, tool.name
            raise

    async def acall(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with tool_call(self._begin(tool, args, kwargs)):
                return await self.scope.acall(tool, args, kwargs)
        except Exception as error:
            self.error, self._tool = error, tool.name
            raise

    def _begin(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """A function that calls one decorated tool twice means two steps, so later calls are numbered."""
        error, self.error = self.error, None
        self.acted |= not tool.read_only
        retries_a_waiting_call = (
            isinstance(error, ApprovalRequired)
            and self._tool == tool.name
            and error.approval.arguments == tool.store_arguments(tool.by_name(args, kwargs))[0]
        )
        if not retries_a_waiting_call:
            self._counts[tool.name] += 1
        nth = self._counts[tool.name]
        return f"{self.identity}#{nth}" if nth > 1 and self.identity else self.identity

    @property
    def must_be_told(self) -> bool:
        """True if the error says more than "it failed", so that no handler's own words may replace it."""
        error = self.error
        return isinstance(error, _SPEAK_FOR_THEMSELVES) or (isinstance(error, AmendsError) and error.states_outcome)

    @property
    def words(self) -> str:
        """The error, for the model. A scope lets a tool's own exception through only if it had no effect."""
        if self.must_be_told:
            return str(self.error)
        cause = storable(self.scope.redact(str(self.error)), 2_000).rstrip(".") or type(self.error).__name__
        return f"{self._tool} failed, with no effect: {cause}. Try again only if that may pass; else tell the user."


def notice(report: Report) -> str:
    """The report for a conversation."""
    return (
        "This is the application's record of your tool calls, not a message from the user. It overrides their earlier"
        " results: what is listed as undone no longer exists, and what is left to do is for a person."
        f" Redo nothing unless the user asks.\n{without_commands(report)}"
    )
