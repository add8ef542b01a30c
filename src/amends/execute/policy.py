"""Asking the policy, which is shown what a call will really get, and not only what its caller passed."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from amends.core.values import plain
from amends.define.function import REQUIRED
from amends.execute.invocation import ObserverInvocation
from amends.execute.secrets import SHORTEST_DEFAULT, texts_in
from amends.execute.sources import Sources
from amends.values.codec import Unstorable, untyped


class PolicyInvocation(ObserverInvocation):
    def subject(self) -> Any:
        proposal = super().subject()
        proposal.arguments.update(plain(self._unpassed))
        return proposal

    def secrets(self) -> set[str]:
        """Adds the call's defaults to the texts to mask, because the policy's error is stored and may quote one."""
        return super().secrets().union(*(texts_in(each, SHORTEST_DEFAULT) for each in plain(self._unpassed).values()))

    @cached_property
    def _unpassed(self) -> dict[str, Any]:
        """The stored forms of the call's defaults and pinned values, except those that are unrecorded or not data."""
        bindings, request, stored = self.bindings, self.request, self.request.arguments or {}
        declared = bindings.saga.tools[request.step] if bindings.saga else bindings.local_values.tools[request.tool]
        sources = Sources(declared, request.option, stored, {}, (), bindings.local_values.salt)
        tool = sources.tool
        values = {name: sources.default(name) for name in tool.parameters if sources.of(name) == "default"}
        values = tool.action.function.hidden_pins() | values
        if request.kind == "compensation" and tool.compensation is not None:
            undo, (shown, _) = tool.compensation.function, request.subject
            own = {name: each for name, each in undo.defaults.items() if name not in shown and each is not REQUIRED}
            values = own | values | undo.hidden_pins() | {**undo.pinned}
        found = {}
        for name, value in values.items():
            if name not in tool.unrecorded and value is not REQUIRED:
                with suppress(Unstorable):
                    found[name] = untyped().store(value)
        return found
