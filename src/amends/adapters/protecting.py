"""The rules of `protect`: every tool is either decorated already or listed with its options."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from amends.define.decorator import compensable
from amends.define.frameworks import function_of
from amends.define.function import signature
from amends.define.options import StepOptions, names, suggestion
from amends.define.tool import tool_of
from amends.errors import DefinitionError

T = TypeVar("T")
OptionsByName: TypeAlias = Mapping[str, StepOptions | None]


@dataclass(frozen=True)
class Decorate:
    """Applies `@compensable`, with the options that were listed, to the function inside a framework's tool."""

    name: str
    options: StepOptions

    def __call__(self, function: Callable[..., Any], injected: Collection[str] = ()) -> Callable[..., Any]:
        """Decorates `function`. `injected` names what the framework fills, which its annotations may not show."""
        options = StepOptions(**self.options)
        stated = names(f"tool {self.name!r}", "unrecorded", options.get("unrecorded", ()))
        options["unrecorded"] = [
            *stated,
            *(each for each in signature(function).parameters if each in injected),
        ]
        named: dict[str, Any] = {"name": self.name, **options}
        return compensable(**named)(function)


def protect_each(
    named: Iterable[tuple[str, T]], options_by_name: OptionsByName | None, rebuild: Callable[[T, Decorate], T]
) -> list[T]:
    """Checks the listing and returns the tools. `rebuild` returns a copy of a tool with its function decorated."""
    tools, listed = list(named), options_by_name or {}
    known = [name for name, _ in tools]
    for name, options in listed.items():
        if name not in known:
            raise DefinitionError(
                f"protect: there is no tool {name!r}; {suggestion(str(name), known, 'the tools are')}"
            )
        if known.count(name) > 1:
            raise DefinitionError(f"protect: two tools are named {name!r}; rename one")
        if not (options is None or isinstance(options, Mapping)):
            raise DefinitionError(f"protect: the options of {name!r} must be a dict, such as {{'compensate': cancel}}")
    if unlisted := [name for name, tool in tools if name not in listed and not tool_of(function_of(tool))]:
        raise DefinitionError(
            f"protect: nothing says how to undo {', '.join(unlisted)}. List each with its options, such as"
            " {'compensate': cancel} or {'compensability': 'read_only'}, or with None if it has no effect of its own"
        )
    return [
        tool if (options := listed.get(name)) is None else rebuild(tool, Decorate(name, options))
        for name, tool in tools
    ]
