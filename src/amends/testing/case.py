"""What the explorer is given: one saga or agent, in a world of its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from amends import DefinitionError, Proposal, Saga
from amends.adapters import Amount

Check = Callable[[Any, Any], object]  # A check takes the state found and the state expected.


@dataclass(frozen=True, kw_only=True)
class Case:
    """One case to explore. Give `saga` and its `input`, or an `agent` to run in a scope and its `tools`.

    `observe()` returns the outside state that matters. `completed` and `compensated` replace the comparison of that
    state after such a run: each takes the state found and the one expected, and returns False or fails an assertion.
    The rest goes to the orchestrator and the run.
    """

    observe: Callable[[], Any]
    saga: Saga | None = None
    input: object = None
    agent: Callable[..., Any] | None = None  # It takes no argument, or the scope.
    tools: Sequence[Callable[..., Any]] = ()
    completed: Check | None = None
    compensated: Check | None = None
    context: Any = None
    provide: Mapping[str, Callable[[Any], Any]] | None = None
    policy: Callable[[Proposal], Any] | None = None
    auto_approve_cost: Amount = 0

    def __post_init__(self) -> None:
        if (self.saga is None) == (self.agent is None):
            raise DefinitionError("Case: give either saga= or agent=")
        if self.saga is not None and self.tools:
            raise DefinitionError("Case: tools= goes with agent=; a saga has its steps")
        if self.agent is not None and self.input is not None:
            raise DefinitionError("Case: input= goes with saga=; give an agent its input with a lambda")
        if self.agent is not None and not self.tools:
            raise DefinitionError("Case: agent= needs tools=, to recover with after a crash")
        for name in ("observe", "agent", "completed", "compensated"):
            value = getattr(self, name)
            if not callable(value) and (value is not None or name == "observe"):
                raise DefinitionError(f"Case: {name} must be a function, not a {type(value).__name__}")
