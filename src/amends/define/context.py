"""Where a decorated tool finds itself when it is called: in a scope, inside a step, or nowhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from amends.core.scope import call_id
from amends.define.generators import GeneratorAwareVar
from amends.errors import NestedCall, NoActiveRun
from amends.values.codec import untyped

if TYPE_CHECKING:
    from amends.define.tool import Tool


class CallHandler(Protocol):
    """Takes the calls of decorated tools. It is an open scope, a running step, or something that stands for one."""

    def call(self, tool: "Tool", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    async def acall(self, tool: "Tool", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class CallSite(NamedTuple):
    """What the caller of a tool says about the call."""

    id: str | None = None
    proposal: bool = False
    reruns: Callable[[str], bool] | None = None  # It tells whether an id from an earlier entry means this same call.
    on_replay: Callable[[str], object] | None = None  # It gets the step's name, if the step had already succeeded.


call_handler = GeneratorAwareVar[CallHandler]("amends.call_handler")
call_site: ContextVar[CallSite | None] = ContextVar("amends.call_site", default=None)


class Current:
    """The call in progress. In a lookup, `key` is that of the call being looked up."""

    __slots__ = (
        "_context",
        "_deadline",
        "_in_step",
        "_read_errors",
        "_wrapped",
        "attempt",
        "forced",
        "key",
        "run_id",
        "step",
    )

    def __init__(
        self,
        run_id: str,
        step: str,
        key: str,
        attempt: int,
        deadline: float | None = None,
        context: Any = None,
        forced: bool = False,
        wrapped: Callable[..., Any] | None = None,
    ) -> None:
        self.run_id, self.step, self.key, self.attempt, self.forced = run_id, step, key, attempt, forced
        self._deadline, self._context, self._wrapped = deadline, context, wrapped
        self._read_errors: tuple[Exception, ...] = ()
        self._in_step = False  # It is true while a step's action or hook is running, when no other run may begin.

    @property
    def deadline(self) -> datetime | None:
        return None if self._deadline is None else datetime.fromtimestamp(self._deadline, UTC)

    @property
    def context(self) -> Any:
        return untyped().load(self._context)

    def __repr__(self) -> str:
        return f"Current(run_id={self.run_id!r}, step={self.step!r}, key={self.key!r}, attempt={self.attempt})"

    def call(self, tool: "Tool", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._admitted(tool):
            return tool.action.function.fn(*args, **kwargs)

    async def acall(self, tool: "Tool", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._admitted(tool):
            return await tool.action.function.fn(*args, **kwargs)

    @contextmanager
    def _admitted(self, tool: "Tool") -> Iterator[None]:
        """Lets a step call the tool that it stands for, once, and any read that needs no approval."""
        is_own = tool.wrapper is self._wrapped
        if is_own:
            self._wrapped = None
        elif not tool.read_only or tool.action.always_asks or "approval" in tool.action.hooks:
            raise NestedCall(
                f"{tool.name} was not called: from inside {self.step or 'a hook'} of run {self.run_id!r} it would"
                " escape the ledger and its approvals. Make it a step of its own."
            )
        try:
            yield
        except Exception as error:
            self._read_errors += () if is_own else (error,)
            raise


def came_from_a_read(error: BaseException) -> bool:
    """Tells whether a read-only tool inside the running step raised this, which says nothing of the step's effect."""
    here = call_handler.get()
    return isinstance(here, Current) and any(each is error for each in here._read_errors)


def current() -> Current:
    """Returns the call that this action or hook is part of."""
    here = call_handler.get()
    if not isinstance(here, Current):
        raise NoActiveRun("current() works only inside an action or a hook; in a unit test, use amends.testing.bare()")
    return here


@contextmanager
def tool_call(id: str | None, *, turn: str | int | None = None, proposal: bool = False) -> Iterator[None]:
    """Gives the framework's call id to the tool called inside, so that a resumed agent repeats nothing.

    `turn` names the model's reply that asked for the call, since some providers use the same ids in every reply.
    With `proposal`, the tool is not run: it raises `ApprovalRequired` if it would, and otherwise returns None.
    """
    token = call_site.set(CallSite(call_id(id, turn), proposal))
    try:
        yield
    finally:
        call_site.reset(token)
