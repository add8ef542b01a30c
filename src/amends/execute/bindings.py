"""The code behind a run, and what a process knows of it beyond the ledger."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from amends.define.saga import Saga
from amends.define.tool import Tool
from amends.engine.requests import Invoke
from amends.execute.secrets import texts_in
from amends.values.codec import SECRETS


@dataclass
class LocalValues:
    """What a process knows of a run beyond its ledger."""

    tools: dict[str, Tool] = field(default_factory=dict)  # by step in a saga, by name in a scope
    selves: dict[str, object] = field(default_factory=dict)
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)  # the unrecorded ones, by step
    results: dict[str, Any] = field(default_factory=dict)  # those that could not be stored
    errors: dict[str, BaseException] = field(default_factory=dict)
    secrets: dict[str, set[str]] = field(default_factory=dict, repr=False)  # of each step that met an error

    # The unrecorded arguments of calls that may have no step yet, by the identity of their stored arguments.
    arriving: dict[int, dict[str, Any]] = field(default_factory=dict, repr=False)
    salt: str = ""  # of the digests of withheld arguments: the run's nonce
    saga: Saga | None = None  # the one that `run` or `start` was given, unless it is listed

    def all_secrets(self) -> set[str]:
        """The texts to mask in an error that belongs to no one step, and so may quote any."""
        values = (value for each in [*self.arguments.values()] for value in each.values())
        passed = (value for value in values if isinstance(value, (*SECRETS, str)))
        return set().union(*self.secrets.values(), *map(texts_in, passed))


@dataclass
class Bindings:
    """The code behind one run."""

    run_id: str
    saga: Saga | None
    local_values: LocalValues
    context: Any
    provide: Mapping[str, Callable[[Any], Any]]
    observers: Mapping[str, Callable[[Any], Any]]  # policy, approver, on_attention and on_event
    now: Callable[[], float]


class View(Protocol):
    """What user code may see of its run. Each is built only if it is asked for."""

    def report(self) -> Any: ...

    def subject(self, request: Invoke) -> Any:
        """What an observer is given."""
