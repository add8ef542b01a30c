"""The proxy's TOML file. Every error names its key."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError

from amends import DefinitionError
from amends.adapters import suggestion
from amends.integrations.mcp.controls import NAMES
from amends.integrations.mcp.expressions import Expression
from amends.integrations.mcp.session import IDLE

Class = Literal["read_only", "automatic", "conditional", "mitigable", "irreversible"]
Seconds = Annotated[float, Field(gt=0, lt=1e9)]
Name = Annotated[str, Field(pattern=r"^[^#\x00]{1,120}$")]


def _reading(*choices: str) -> PlainValidator:
    return PlainValidator(lambda text: Expression(text, choices))


def _argument(*choices: str) -> PlainValidator:
    """A number or a boolean stands for itself."""

    def read(value: object) -> Expression:
        return Expression(f"`{json.dumps(value)}`" if isinstance(value, int | float) else value, choices)

    return PlainValidator(read)


def _keyword(value: object) -> object:
    return re.sub(r"[- ]", "_", value.strip().lower()) if isinstance(value, str) else value


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Helper(Table):
    """A call that the proxy makes itself."""

    tool: Name
    arguments: dict[str, Annotated[Expression, _argument("arguments")]] = {}

    def filled(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return {name: expression.value(data) for name, expression in self.arguments.items()}


class Lookup(Helper):
    arguments: dict[str, Annotated[Expression, _argument("arguments", "snapshot")]] = {}
    absent_if: Annotated[Expression, _reading("arguments", "snapshot", "found", "error")]
    result: Annotated[Expression, _reading("arguments", "snapshot", "found")]


class Call(Table):
    timeout: Seconds = 300
    idempotent: bool = False
    approval: bool | None = None
    failed_if: Annotated[Expression | None, _reading("arguments", "result", "error")] = None


class Undo(Helper, Call):
    arguments: dict[str, Annotated[Expression, _argument("arguments", "result", "snapshot")]] = {}
    window: Seconds | None = None
    reread: bool = True

    def reads(self, name: str) -> bool:
        return any(name in expression.names for expression in self.arguments.values())


class Rule(Call):
    kind: Annotated[Class, BeforeValidator(_keyword), Field(alias="class")]
    undo: Undo | None = None
    snapshot: Helper | None = None
    lookup: Lookup | None = None
    settle: Annotated[float, Field(ge=0, lt=1e9)] | None = None
    depends_on: list[str] = []
    priority: int = 0

    @property
    def helpers(self) -> dict[str, Helper]:
        every = {"undo": self.undo, "snapshot": self.snapshot, "lookup": self.lookup}
        return {key: helper for key, helper in every.items() if helper is not None}


class Config(Table):
    name: Name | None = None
    idle: Seconds = IDLE
    tools: dict[Name, Rule]


_HELPERS: dict[str, type[Table]] = {"undo": Undo, "snapshot": Helper, "lookup": Lookup}


def load(path: Path) -> Config:
    try:
        config = Config.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
        problems = list(_contradictions(config))
    except UnicodeDecodeError:
        problems = ["TOML must be UTF-8; save it so"]
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        problems = [f"not valid TOML: {error}"]
    except ValidationError as error:
        errors = sorted(error.errors(), key=lambda each: each["type"] != "extra_forbidden")  # the cause comes first
        problems = [f"{key(*each['loc'])}: {_problem(each)}" for each in errors]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise DefinitionError(f"{path}: {'; '.join(problems[:5])}{more}")
    return config


def key(*parts: object) -> str:
    """Returns a dotted key as TOML spells it."""
    words = (str(part) for part in parts if part != "[key]")
    return ".".join(
        word if re.fullmatch(r"[\w-]+", word, re.A) else json.dumps(word, ensure_ascii=False) for word in words
    )


def _problem(error: Any) -> str:
    *path, last = error["loc"]
    match error["type"]:
        case "extra_forbidden":
            table = _HELPERS[path[2]] if path[2:] else Rule if path else Config
            return (
                f"no such key; {suggestion(last, [field.alias or name for name, field in table.model_fields.items()])}"
            )
        case "missing":
            return f"is missing; choose from: {', '.join(get_args(Class))}" if last == "class" else "is missing"
        case "model_type" | "dict_type":
            return "must be a table" + (', such as { tool = "name" }' if last in _HELPERS else "")
        case "string_pattern_mismatch":
            return "a name has 1 to 120 characters, and no #"
    return str(error["msg"]).removeprefix("Value error, ").replace("Input should", "must")


def _contradictions(config: Config) -> Iterator[str]:
    if not config.tools:
        yield "tools: lists no tool, so every call would be refused"
    for name, rule in config.tools.items():
        if name in NAMES:
            yield f"{key('tools', name)}: the proxy has a tool of that name"
        for *place, problem in _rule_contradictions(rule, config.tools):
            yield f"{key('tools', name, *place)}: {problem}"


def _rule_contradictions(rule: Rule, rules: Mapping[str, Rule]) -> Iterator[tuple[str, ...]]:
    if rule.kind == "read_only":
        for option in sorted(rule.model_fields_set - {"kind"}):
            yield option, "a read_only tool passes straight through, and takes only class"
        return
    if rule.kind == "irreversible" and rule.undo:
        yield "undo", 'an irreversible tool has none; for a call that only corrects it, use class = "mitigable"'
    if rule.kind != "irreversible" and not rule.undo:
        yield "undo", f"is missing; a tool that is {rule.kind} needs one"
    if rule.undo and "reread" in rule.undo.model_fields_set and not rule.undo.reads("snapshot"):
        yield "undo", "reread", "applies only to an undo whose arguments read snapshot"
    for other in rule.depends_on:
        if other not in rules:
            yield "depends_on", f"{other!r} is not listed; {suggestion(other, rules)}"
    for option, helper in rule.helpers.items():
        if option != "undo" and (helper.tool not in rules or rules[helper.tool].kind != "read_only"):
            yield option, "tool", f'{helper.tool!r} must be listed with class = "read_only"'
        places = {("arguments", name): each for name, each in helper.arguments.items()}
        others = {("absent_if",): helper.absent_if, ("result",): helper.result} if isinstance(helper, Lookup) else {}
        for place, expression in (*places.items(), *others.items()):
            if "snapshot" in expression.names and rule.snapshot is None:
                yield option, *place, "reads snapshot, and this tool has none"


def incompatibility(name: str, rule: Rule, schemas: Mapping[str, Any]) -> str | None:
    """Says why a rule does not fit the server's tools, given as their input schemas by name."""
    if name not in schemas:
        return f"{key('tools', name)}: the server has no such tool; {suggestion(name, schemas)}"
    for option, helper in rule.helpers.items():
        place = ("tools", name, option)
        if helper.tool not in schemas:
            return f"{key(*place, 'tool')}: the server has no tool {helper.tool!r}; {suggestion(helper.tool, schemas)}"
        schema = schemas[helper.tool]
        known = schema.get("properties")
        for given in helper.arguments:
            if known is not None and given not in known and not schema.get("additionalProperties"):
                return (
                    f"{key(*place, 'arguments', given)}: {helper.tool} has no such argument; {suggestion(given, known)}"
                )
        for needed in schema.get("required") or ():
            if needed not in helper.arguments:
                return f"{key(*place, 'arguments', needed)}: is missing; {helper.tool} requires it"
    return None
