"""The shape of a step's result. The ledger holds it, so that a person's result can be checked without definitions."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from amends.core.spec import StepSpec

# A shape is the JSON types allowed, and the fields that an object must have.
Shape = tuple[tuple[str, ...], tuple[str, ...]]

_ANYTHING: Shape = ((), ())
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_IN_WORDS = {
    "string": "text in quotes",
    "boolean": "true or false",
    "number": "a number",
    "array": "a list",
    "object": "an object",
    "null": "null",
}


def result_shape(annotation: Any) -> Shape:
    if annotation is Any or annotation is type(None):
        return _ANYTHING
    try:
        return _shape(annotation)
    # The annotation cannot be hashed, or has no JSON schema. A wrong result can still be corrected later.
    except Exception:
        return _ANYTHING


@lru_cache(maxsize=256)
def _shape(annotation: Any) -> Shape:
    if annotation in _JSON_TYPES:
        return (_JSON_TYPES[annotation],), ()
    schema = TypeAdapter(annotation).json_schema()
    options = list(_options(schema, schema.get("$defs", {})))
    types = [option.get("type") for option in options]
    if not all(each == "integer" or each in _IN_WORDS for each in types):
        return _ANYTHING
    objects = [option.get("required", ()) for option in options if option["type"] == "object"]
    fields = [name for name in objects[0] if all(name in each for each in objects)] if objects else []
    return tuple(dict.fromkeys("number" if each == "integer" else each for each in types)), tuple(fields)


def _options(schema: Any, definitions: Any) -> Iterator[Any]:
    """Yields the members of a union, or else the schema itself, with references followed."""
    if "$ref" in schema:
        yield from _options(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    elif members := schema.get("anyOf") or schema.get("oneOf"):
        for member in members:
            yield from _options(member, definitions)
    else:
        yield schema


def shape_mismatch(rules: StepSpec, result: Any) -> str | None:
    """Says why this value cannot be the result of a step with these rules, if their shape shows that."""
    data = to_jsonable_python(result, by_alias=True, bytes_mode="base64", serialize_unknown=True)
    if rules.result_types and _JSON_TYPES.get(type(data), "null") not in rules.result_types:
        fields = f", with the fields {', '.join(rules.result_fields)}" if rules.result_fields else ""
        return f"it must be {' or '.join(_IN_WORDS[each] for each in rules.result_types if each != 'null')}{fields}"
    if isinstance(data, dict) and (missing := [name for name in rules.result_fields if name not in data]):
        return f"it lacks {', '.join(missing)}"
    return None
