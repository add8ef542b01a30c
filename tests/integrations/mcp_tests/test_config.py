"""A wrong config names its key, and an expression that finds nothing is no undo."""

import pytest

from amends import DefinitionError, Failed

from .helpers import MEMORY_CONFIG, NEEDS_EXTRA

pytest.importorskip("mcp", reason=NEEDS_EXTRA)

from amends.integrations.mcp.config import incompatibility, load
from amends.integrations.mcp.expressions import Expression

ADD = '[tools.add]\nclass = "automatic"\nundo.tool = "remove"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "rules.toml").write_bytes(text.encode(encoding))
        return load(tmp_path / "rules.toml")

    return read


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "tools: is missing"),
        ("[tools]", "tools: lists no tool"),
        ("[tool.add]", "tool: no such key; did you mean 'tools'?"),
        ("[tools.add\n", "line 1"),
        ("[[tools]]", "tools: must be a table"),
        ('tools.add = "read_only"', "tools.add: must be a table"),
        ("[tools.add]", "tools.add.class: is missing; choose from: read_only,"),
        ('[tools."a.b"]\nclass = "undoable"', "tools.\"a.b\".class: must be 'read_only',"),
        ('[tools."a#b"]\nclass = "read_only"', 'tools."a#b": a name has'),
        ('[tools.amends_undo]\nclass = "read_only"', "tools.amends_undo: the proxy has"),
        ('[tools.add]\nclass = "automatic"', "tools.add.undo: is missing"),
        ('[tools.add]\nclass = "automatic"\nundo = "remove"', "tools.add.undo: must be a table"),
        ('[tools.add]\nclass = "read_only"\napproval = true', "tools.add.approval: a read_only tool"),
        (ADD.replace("automatic", "irreversible"), "tools.add.undo: an irreversible tool has none"),
        (ADD + "Timeout = 3", "tools.add.Timeout: no such key; did you mean 'timeout'?"),
        (ADD + "timeout = 0", "tools.add.timeout: must be greater than 0"),
        (ADD + "timeout = nan", "tools.add.timeout: must be"),
        (ADD + 'approval = "no"', "tools.add.approval: must be a valid boolean"),
        (ADD + "undo.args = {}", "tools.add.undo.args: no such key; did you mean 'arguments'?"),
        (ADD + 'undo.arguments.id = "result.["', "tools.add.undo.arguments.id: 'result.[' is not JMESPath"),
        (ADD + 'undo.arguments.id = ""', "tools.add.undo.arguments.id: '' is not JMESPath"),
        (ADD + 'undo.arguments.id = "[results.id]"', "tools.add.undo.arguments.id: 'results' means nothing here"),
        (ADD + 'undo.arguments.id = "eval(result)"', "tools.add.undo.arguments.id: JMESPath has no function eval"),
        (ADD + 'undo.arguments.id = ["result.id"]', "tools.add.undo.arguments.id: must be a JMESPath expression"),
        (ADD + 'undo.arguments.id = "snapshot.id"', "tools.add.undo.arguments.id: reads snapshot"),
        (ADD + "undo.reread = false", "tools.add.undo.reread: applies only to an undo whose arguments read snapshot"),
        (ADD + "failed_if = true", "tools.add.failed_if: must be a JMESPath expression"),
        (ADD + 'snapshot.tool = "add"', "tools.add.snapshot.tool: 'add' must be listed with"),
        (ADD + 'lookup.tool = "find"', "tools.add.lookup.absent_if: is missing"),
        (ADD + 'depends_on = ["ad"]', "tools.add.depends_on: 'ad' is not listed; did you mean 'add'?"),
    ],
)
def test_a_wrong_config_names_the_key(read, text, message):
    with pytest.raises(DefinitionError, match=r"rules\.toml: ") as raised:
        read(text)
    assert message in str(raised.value)


def test_a_file_from_windows_is_read(read):
    text = MEMORY_CONFIG.read_text().replace("\n", "\r\n").replace('"read_only"', '" Read-Only"')
    rules = read(text, "utf-8-sig").tools
    assert (rules["read_graph"].kind, rules["create_entities"].undo.tool) == ("read_only", "delete_entities")
    with pytest.raises(DefinitionError, match="must be UTF-8"):
        read(text, "utf-16")


def test_arguments_come_from_the_call_its_result_or_constants(read):
    given = "{ id = 'result.items[?new].id', to = 'arguments.to', why = \"'undone'\", hard = true, n = 2 }"
    undo = read(f"{ADD}undo.arguments = {given}").tools["add"].undo
    data = {"arguments": {"to": "x"}, "result": {"items": [{"id": 0, "new": True}, {"id": 1}]}}
    assert undo.filled(data) == {"id": [0], "to": "x", "why": "undone", "hard": True, "n": 2}


@pytest.mark.parametrize(
    ("schemas", "message"),
    [
        ({"adds": {}}, "tools.add: the server has no such tool; did you mean 'adds'?"),
        ({"add": {}}, "tools.add.undo.tool: the server has no tool 'remove'"),
        ({"add": {}, "remove": {"required": ["id"]}}, "tools.add.undo.arguments.id: is missing"),
    ],
)
def test_a_rule_that_does_not_fit_the_server_names_the_key(read, schemas, message):
    assert incompatibility("add", read(ADD).tools["add"], schemas).startswith(message)


@pytest.mark.parametrize("text", ["result.di", "result.items[].di", "result.items[].{id: di}", "result.items[5]"])
def test_an_expression_that_finds_nothing_fails(text):
    with pytest.raises(Failed, match="found nothing"):
        Expression(text, ["result"]).value({"result": {"items": [{"id": 1}]}})


@pytest.mark.parametrize(("text", "value"), [("result.items[].id", []), ("result.other || result.id", 0)])
def test_an_empty_list_and_a_fallback_are_values(text, value):
    assert Expression(text, ["result"]).value({"result": {"items": [], "id": 0}}) == value
