"""The JMESPath expressions of a config: checked when it is read, and strict where a mistake would pass for an undo."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

from amends import Failed
from amends.adapters import needs_extra

with needs_extra("mcp"):
    import jmespath
    from jmespath.exceptions import JMESPathError
    from jmespath.functions import Functions
    from jmespath.visitor import TreeInterpreter

Node: TypeAlias = Any  # a dict with a type, children and perhaps a value
# Only the first child of these sees the root; the rest see what it gave.
_CHAINS = ("subexpression", "index_expression", "projection", "value_projection", "filter_projection", "pipe")


class Expression:
    """Raises `ValueError` for text that cannot work. `names` are those of `choices` that it reads."""

    def __init__(self, text: object, choices: Collection[str]) -> None:
        if not isinstance(text, str):
            raise ValueError("must be a JMESPath expression, in quotes")
        try:
            self._tree: Node = jmespath.compile(text).parsed
        except (JMESPathError, RecursionError) as error:
            raise ValueError(f"{text!r} is not JMESPath ({str(error).splitlines()[0].rstrip(':')})") from None
        self.text, self.names = text, set(_roots(self._tree, choices))
        if strange := sorted(self.names - set(choices)):
            raise ValueError(
                f"{strange[0]!r} means nothing here; begin with {' or '.join(choices)},"
                f" or write '{strange[0]}' for the text itself"
            )
        for node in _nodes(self._tree):
            if node["type"] == "function_expression" and node["value"] not in Functions.FUNCTION_TABLE:
                raise ValueError(f"JMESPath has no function {node['value']}()")

    def holds(self, data: Mapping[str, Any]) -> bool:
        value = TreeInterpreter().visit(self._tree, data)
        return not (value is False or _is_empty(value))

    def value(self, data: Mapping[str, Any]) -> Any:
        """Raises `Failed` for a misspelt field, which JMESPath makes null or [], so that an undo would do nothing."""
        interpreter = _FieldTracker()
        try:
            value = interpreter.visit(self._tree, data)
        except JMESPathError as error:
            raise Failed(f"{self.text} cannot be worked out: {error}") from None
        missing = sorted(interpreter.sought - interpreter.found)
        if value is None or (missing and _has_empty_part(value)):
            why = f": there is no field {missing[0]!r}" if missing else ""
            raise Failed(f"{self.text} found nothing{why}")
        return value


class _FieldTracker(TreeInterpreter):
    def __init__(self) -> None:
        super().__init__()
        self.sought: set[str] = set()
        self.found: set[str] = set()

    def visit_field(self, node: Any, value: Any) -> Any:
        self.sought.add(node["value"])
        if isinstance(value, Mapping) and node["value"] in value:
            self.found.add(node["value"])
        return super().visit_field(node, value)


def _is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def _has_empty_part(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return _is_empty(value) or any(map(_has_empty_part, parts))


def _children(node: Node) -> list[Node]:
    return [child for child in node["children"] if isinstance(child, dict)]


def _nodes(node: Node) -> Iterator[Node]:
    yield node
    for child in _children(node):
        yield from _nodes(child)


def _roots(node: Node, choices: Collection[str]) -> Iterator[str]:
    if node["type"] == "field":
        yield node["value"]
    elif node["type"] in ("current", "identity"):
        yield from choices
    elif node["type"] != "expref":
        for child in _children(node)[: 1 if node["type"] in _CHAINS else None]:
            yield from _roots(child, choices)
