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

    tools: dict[str, Tool] = field(default_factory=dict)  # The key is a tool's name.
    selves: dict[str, object] = field(default_factory=dict)  # It has each method's object, by its tool's name.
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)  # It has the unrecorded arguments, by step.
    results: dict[str, Any] = field(default_factory=dict)  # It has the results that could not be stored, by step.
    errors: dict[str, BaseException] = field(default_factory=dict)
    secrets: dict[str, set[str]] = field(default_factory=dict, repr=False)  # An error keeps its step's secrets.

    # The unrecorded arguments of calls that may have no step yet, by the identity of their stored arguments.
    arriving: dict[int, dict[str, Any]] = field(default_factory=dict, repr=False)
    salt: str = ""  # It is the run's nonce, which salts the digests of withheld arguments.
    saga: Saga | None = None  # It is the saga that `run` or `start` was given, unless that is listed.

    def all_secrets(self) -> set[str]:
        """Returns the texts to mask in an error that belongs to no one step, and so may quote any step's secrets."""
        values = (value for each in [*self.arguments.values()] for value in each.values())
        passed = (value for value in values if isinstance(value, (*SECRETS, str)))
        return set().union(*self.secrets.values(), *map(texts_in, passed))


@dataclass
class Bindings:
    """The definitions, observers and local values with which one run's functions are called."""

    run_id: str
    saga: Saga | None
    local_values: LocalValues
    context: Any
    provide: Mapping[str, Callable[[Any], Any]]
    observers: Mapping[str, Callable[[Any], Any]]  # They are policy, approver, on_attention and on_event.
    now: Callable[[], float]


class View(Protocol):
    """What user code may see of its run. Each part is built only if it is asked for."""

    def report(self) -> Any: ...

    def subject(self, request: Invoke) -> Any:
        """Returns the argument that an observer is called with."""
