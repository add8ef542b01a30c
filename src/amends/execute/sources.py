"""Where each of a step's arguments comes from when one of its functions is called."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

from amends.core.spec import Kind
from amends.define.arguments import SELF, Arguments, kind_of
from amends.define.function import REQUIRED
from amends.define.tool import Tool

Source = Literal["stored", "passed", "default", "provide"]


class Sources:
    """Finds the source of each argument. `passed` has the caller's unrecorded values that this process still has."""

    def __init__(
        self,
        declared: Tool,
        option: int,
        stored: Mapping[str, Any],
        passed: Mapping[str, Any],
        provided: Collection[str],
        salt: str,
    ) -> None:
        self.declared, self.tool = declared, declared.option(option)
        self.stored, self.passed, self.provided, self.salt = stored, passed, provided, salt

    def of(self, name: str) -> Source:
        """Returns an argument's source. A passed value is never replaced by a default, unless it is that default."""
        tool = self.tool
        kind = kind_of(self.stored[name]) if name in self.stored else None
        if kind == "value":
            return "stored"
        if name in self.passed:
            return "passed"
        if kind in ("secret", "object"):
            return "provide" if self.default(name) is REQUIRED else "default"
        if name in tool.unrecorded and name in self.provided:
            return "provide"
        return "default" if kind or tool.parameters.get(name, REQUIRED) is not REQUIRED else "provide"

    def is_left_out(self, name: str) -> bool:
        """Tells whether the action is left to apply its own default, which a decorator may validate or replace."""
        was_passed = name in self.stored and kind_of(self.stored[name]) != "default"
        default = self.tool.parameters.get(name, REQUIRED)
        return (
            not was_passed and default is not REQUIRED and self.of(name) == "default" and self.default(name) is default
        )

    def default(self, name: str) -> Any:
        """Returns the default that the step's entry stands for, or REQUIRED. An alternative may inherit its tool's."""
        if name not in self.stored:
            return self.tool.parameters.get(name, REQUIRED)
        for tool in (self.tool, self.declared):
            if Arguments(tool, self.salt).is_default(name, self.stored[name]):
                return tool.parameters[name]
        return REQUIRED

    def incompatibility(self, kind: Kind, *, attempting: bool, has_self: bool) -> str | None:
        """Says why the action or the compensation cannot be given its arguments here."""
        tool = self.tool
        call = tool.compensation if kind == "compensation" and tool.compensation else tool.action
        functions = list(call.hooks.values())
        if call is not tool.action:
            functions += [call.function, *([tool.action.hooks["snapshot"]] if tool.guarded_by_snapshot else [])]
        names = {name for function in functions for name in function.defaults}
        if any(function.takes_any_keyword for function in functions):
            names.update(self.keywords())
        if call is tool.action and attempting:
            names.update(self.of_action())
        names = (names & {*tool.parameters, *self.stored}) - {*(SELF if has_self else ())}
        for name in sorted(names - {*self.provided}):
            if self.of(name) == "provide":
                return f"needs {name!r}, which is never stored. Add Orchestrator(provide={{{name!r}: ...}})"
        return self.changed_default(names)

    def changed_default(self, names: Iterable[str]) -> str | None:
        """Says why the step cannot go on, if one of those parameters has lost the default that it was called with."""
        for name in sorted(names):
            if name in self.tool.parameters and self.of(name) == "default" and self.default(name) is REQUIRED:
                return f"began with a default for {name!r} that has changed since. Register {self.tool.where} as it was"
        return None

    def of_action(self) -> list[str]:
        """Names the action's arguments. A default whose parameter a deploy has removed is not among them."""
        tool, stored = self.tool, self.stored
        kinds = ("value", "secret", "object") if tool.action.function.takes_any_keyword else ("value",)
        return [
            *tool.parameters,
            *(name for name in stored if name not in tool.parameters and kind_of(stored[name]) in kinds),
        ]

    def keywords(self) -> list[str]:
        """Names the arguments that a hook gets through `**kwargs`, which are all but the unrecorded ones."""
        tool = self.tool
        return [
            name
            for name, entry in self.stored.items()
            if kind_of(entry) == "value"
            or (kind_of(entry) == "default" and name in tool.parameters and name not in tool.unrecorded)
        ]
