"""A model's tool call on its way through a framework, and what the model is told of it."""

import re
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

from pydantic_core import to_jsonable_python

from amends.adapters.identity import CallId, turn_of
from amends.core.values import plain
from amends.define.context import CallSite, call_handler, call_site
from amends.define.frameworks import is_pause
from amends.define.tool import Tool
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
from amends.execute.error_info import storable
from amends.execute.redaction import redact
from amends.report import advice
from amends.report.model import Deferred
from amends.runtime.cache import BoundedCache
from amends.runtime.scope import Scope

_WORDED_FOR_A_MODEL = (AmbiguousCall, ApprovalRequired, InvalidInput, KeyReused, OutcomeUnknown, RunClosed)
_STOP_THE_AGENT = (DefinitionError, LedgerError, RunBusy)

# The ledger has only what a `record` hook chose, so each orchestrator's latest such results are kept whole here.
_whole_results: WeakKeyDictionary[object, BoundedCache[tuple[str, str, str], Any]] = WeakKeyDictionary()
_MOST_WHOLE_RESULTS = 256


def active_scope() -> Scope | None:
    """Returns the open scope. There is none outside a run, inside a step, or under `amends.testing.bare`."""
    here = call_handler.get()
    return here.scope if isinstance(here, ModelCall) else here if isinstance(here, Scope) else None


def suspend(scope: Scope | None, cause: Hashable) -> None:
    """Leaves the run waiting, unless a stream has outlived its scope."""
    if scope is not None:
        with suppress(RunClosed):
            scope.suspend(cause)


def _states_outcome(error: Exception | None) -> bool:
    return isinstance(error, _WORDED_FOR_A_MODEL) or (isinstance(error, AmendsError) and error.states_outcome)


def error_words(tool: str, error: Exception, scope: Scope | None) -> str:
    """Returns an error's words for a model. A scope lets a tool's own exception through only if it had no effect."""
    if _states_outcome(error):
        return str(error)
    text = scope.redact(str(error)) if scope else redact(str(error))
    return advice.failed(tool, storable(text, 2_000) or type(error).__name__)


class PartialResult(NamedTuple):
    """What a replayed call returned in place of its result, of which a `record` hook stored only a part."""

    tool: Tool
    recorded: Any

    def words(self, needed_whole: type | None = None) -> str:
        """Returns the words for the model, or raises if the tool's type is one that the framework must act on."""
        declared = str(self.tool.action.function.signature.return_annotation)
        if needed_whole and re.search(rf"\b{needed_whole.__name__}\b", declared):
            raise AmendsError(
                f"{self.tool.name} already happened and was not repeated, but the {needed_whole.__name__} that it"
                " returned is lost: only what its record hook chose was stored. The agent cannot go on without it."
            )
        return advice.result_partly_stored(self.tool.name, to_jsonable_python(self.recorded, fallback=str))


class ModelCall:
    """One tool call of a model. While it is entered, decorated tools reach their scope through it.

    That lets it give them the call's id, and see their errors before a framework swallows them.
    """

    error: Exception | None = None  # The latest decorated tool raised it.
    partial_result: PartialResult | None = None  # The latest decorated tool returned it.
    acted = False  # A tool with an effect was called.
    records = False  # A tool with a `record` hook was called.
    replayed = False  # A tool gave the result of an earlier call.

    def __init__(self, scope: Scope, id: CallId, *, proposal: bool = False) -> None:
        self.scope, self.id, self._proposal = scope, id, proposal
        self._tool, self._uses = "", dict[str, int]()
        self._inner_replies: dict[tuple[str, int, str], dict[str, int]] = {}

    def __enter__(self) -> Self:
        self._token = call_handler.set(self)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> bool:
        """Suppresses a decorated tool's error if it is one for the model, and raises it if it is not."""
        call_handler.reset(self._token)
        if self.error is None or (error is not None and error is not self.error):
            return False
        if is_pause(self.error) or (
            isinstance(self.error, _STOP_THE_AGENT) and not isinstance(self.error, _WORDED_FOR_A_MODEL)
        ):
            raise self.error
        return True

    @staticmethod
    def identify(digest: str, position: int, reply: str, *, resumable: bool = False, agent: str = "") -> CallId:
        """Returns the id of a call from the model's `reply`, which is at `position` in its conversation.

        An agent inside a tool starts again with that tool, unless it is `resumable`, and its model then gives new
        replies. So its turns are named after the outer call, and are the same the second time. `agent` tells apart
        the agents of one tool, where some may be resumed and not started again.
        """
        if not resumable and isinstance(outer := call_handler.get(), ModelCall):
            replies = outer._inner_replies.setdefault((agent, position, digest), {})
            reply = f"{outer.id.text()} {agent} {replies.setdefault(reply, len(replies))}"
        return CallId(digest, turn_of(position, reply))

    def call(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        replays: list[str] = []
        token = call_site.set(site := self._begin(tool, args, kwargs, replays))
        try:
            return self._returned(tool, site, self.scope.call(tool, args, kwargs), bool(replays))
        except Exception as error:
            self.error, self._tool = error, tool.name
            raise
        finally:
            call_site.reset(token)

    async def acall(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        replays: list[str] = []
        token = call_site.set(site := self._begin(tool, args, kwargs, replays))
        try:
            return self._returned(tool, site, await self.scope.acall(tool, args, kwargs), bool(replays))
        except Exception as error:
            self.error, self._tool = error, tool.name
            raise
        finally:
            call_site.reset(token)

    def _begin(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any], replays: list[str]) -> CallSite:
        """Numbers the uses of a decorated tool, because a function that calls one twice means two steps."""
        error, self.error, self.partial_result = self.error, None, None
        self.acted |= not tool.read_only
        retries_a_waiting_call = (
            isinstance(error, ApprovalRequired)
            and self._tool == tool.name
            and error.approval.arguments == plain(tool.store_arguments(tool.by_name(args, kwargs))[0])
        )
        nth = self._uses[tool.name] = self._uses.get(tool.name, 0) + (not retries_a_waiting_call)
        return CallSite(self.id.text(nth), self._proposal, partial(self.id.reruns, nth), replays.append)

    def _returned(self, tool: Tool, site: CallSite, result: Any, replayed: bool) -> Any:
        """Gives a replayed call its whole result, if this process still has it."""
        self.replayed |= replayed
        if "record" not in tool.action.hooks or site.proposal or isinstance(result, Deferred):
            return result
        self.records = True
        kept = _whole_results.setdefault(self.scope.orchestrator, BoundedCache(_MOST_WHOLE_RESULTS))
        key = (self.scope.run_id, tool.name, site.id or "")
        if not replayed:
            kept[key] = result
            return result
        try:
            return kept[key]
        except KeyError:
            self.partial_result = PartialResult(tool, result)
            return result

    @property
    def must_be_told(self) -> bool:
        """Whether the error says more than "it failed", so that no handler's own words may replace it."""
        return _states_outcome(self.error)

    @property
    def words(self) -> str:
        """The latest error, in words for the model."""
        assert self.error is not None
        return error_words(self._tool, self.error, self.scope)
