"""What the proxy takes as evidence, and how its undo treats a note that has changed."""

import asyncio

import pytest

from amends import Orchestrator

from .helpers import NEEDS_EXTRA, said
from .test_protocol import connect

mcp = pytest.importorskip("mcp", reason=NEEDS_EXTRA)
pytestmark = pytest.mark.anyio

RESTORES = """
class = "automatic"
failed_if = "starts_with(result, 'Error')"
snapshot = { tool = "read", arguments.name = "arguments.name" }
undo.tool = "write"
undo.arguments = { name = "arguments.name", text = "snapshot" }
"""
CONFIG = f"""
[tools.read]
class = "read_only"
[tools.stumble]
class = "automatic"
failed_if = "contains(error, 'MCP error -32000')"
undo = {{ tool = "remove", arguments.name = "arguments.name" }}
[tools.create]
class = "automatic"
failed_if = "contains(result, 'Error')"
undo = {{ tool = "remove", arguments.name = "arguments.name" }}
[tools.append]{RESTORES}
[tools.remove]{RESTORES.replace("failed_if", "# ")}
[tools.write]{RESTORES}"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "notes.toml").write_text(CONFIG)
    return tmp_path / "notes.toml"


@pytest.fixture
def note(tmp_path):
    (tmp_path / "a").write_text("original")
    return tmp_path / "a"


def last_run(config):
    with Orchestrator(config.with_suffix(".db")) as orchestrator:
        return orchestrator.runs()[0]


async def test_no_error_code_proves_that_a_tool_had_no_effect_unless_the_config_says_so(config):
    types = mcp.types
    for_the_client = (
        types.MISSING_REQUIRED_CLIENT_CAPABILITY,
        types.UNSUPPORTED_PROTOCOL_VERSION,
        types.URL_ELICITATION_REQUIRED,
    )
    async with connect(config, mode="legacy") as client:
        assert "is unknown" in said(await client.call_tool("stumble", {"name": "a", "code": types.METHOD_NOT_FOUND}))
        for code in for_the_client:
            with pytest.raises(mcp.MCPError, match="is unknown") as raised:
                await client.call_tool("stumble", {"name": "a", "code": code})
            assert raised.value.error.code == code
        with pytest.raises(mcp.MCPError):
            await client.call_tool("stumble", {"name": "b", "code": -32000})

    assert [step.status for step in last_run(config).steps.values()] == [*["unknown"] * 4, "failed"]


@pytest.mark.parametrize("reread", [True, False])
async def test_an_undo_spares_a_later_edit_unless_the_config_says_not_to_reread(config, note, reread):
    config.write_text(CONFIG if reread else f"{CONFIG}undo.reread = false")
    async with connect(config) as client:
        await client.call_tool("write", {"name": "a", "text": "the agent's"})
        note.write_text("a colleague's")
        undone = await client.call_tool("amends_undo")

    assert (note.read_text(), undone.is_error) == (("a colleague's", True) if reread else ("original", False))


async def test_changes_to_one_note_by_several_tools_are_undone_newest_first(config, note):
    config.write_text(f"{CONFIG}priority = 1")  # which would otherwise undo the first call first
    async with connect(config) as client:
        await client.call_tool("write", {"name": "a", "text": "first"})
        await client.call_tool("append", {"name": "a", "text": " second"})
        await client.call_tool("remove", {"name": "a"})
        undone = await client.call_tool("amends_undo")

    assert (note.read_text(), undone.is_error) == ("original", False)


async def test_a_refused_call_is_made_good_by_a_corrected_one_whatever_the_order_of_its_arguments(config):
    async with connect(config) as client:
        await client.call_tool("create", {"text": "", "name": "a"})
        await client.call_tool("create", {"text": "", "name": "b"})
        await client.call_tool("create", {"text": "corrected", "name": "a"})

    first, other, corrected = last_run(config).steps.values()
    assert (first.made_good_by, other.made_good_by) == (corrected.name, None)


@pytest.mark.parametrize(("line", "until_deadline"), [("", True), ("settle = 5", False)])
async def test_a_request_can_land_until_its_deadline_unless_the_config_gives_settle(config, note, line, until_deadline):
    config.write_text(CONFIG + line)
    async with connect(config) as client:
        await client.call_tool("write", {"name": "a", "text": "the agent's"})
    with Orchestrator(config.with_suffix(".db")) as orchestrator:
        (added,) = (
            entry.event for entry in orchestrator.history(last_run(config).run_id) if entry.type == "step_added"
        )
    assert added.rules.action.lands_until_deadline is until_deadline


async def test_an_undo_does_not_overtake_the_sessions_first_call(config, note):
    async with connect(config) as client:
        write = client.call_tool("write", {"name": "a", "text": "the agent's"})
        await asyncio.gather(write, client.call_tool("amends_undo"))
    assert (note.read_text(), last_run(config).status) == ("original", "compensated")
