"""Checking the options that govern every run of an orchestrator or a worker."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from amends.define.function import signature
from amends.define.options import Amount, Duration, amount, seconds
from amends.engine.run import Settings
from amends.errors import DefinitionError


def configure(
    where: str,
    given: Mapping[str, Callable[[Any], Any] | None],
    provide: Mapping[str, Callable[[Any], Any]] | None,
    approval_ttl: Duration,
    auto_approve_cost: Amount,
    lease: Duration,
) -> tuple[Settings, dict[str, Callable[[Any], Any]]]:
    """Checks the options, and returns the settings and the observers that were given."""
    if not isinstance(provide, Mapping | None):
        raise DefinitionError(f"{where}: provide must map parameter names to functions, not be {provide!r}")
    observers = {name: fn for name, fn in given.items() if fn is not None}
    for name, fn in (*observers.items(), *(provide or {}).items()):
        if not callable(fn):
            raise DefinitionError(f"{where}: {name!r} must be given as a function, not a {type(fn).__name__}")
        try:
            with suppress(ValueError):  # A built-in may have no signature.
                signature(fn, follow_wrapped=False).bind(None)
        except TypeError:
            raise DefinitionError(f"{where}: {name!r} must take one argument") from None
    settings = Settings(
        approval_ttl=seconds(where, "approval_ttl", approval_ttl),
        auto_approve_cost=Decimal(amount(f"{where}: auto_approve_cost", auto_approve_cost)),
        lease=seconds(where, "lease", lease),
        has_policy="policy" in observers,
        has_approver="approver" in observers,
        has_on_attention="on_attention" in observers,
    )
    return settings, observers
