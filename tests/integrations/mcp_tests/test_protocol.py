"""The proxy before a server of the SDK's, with and without the handshake."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

from amends import Orchestrator

from .helpers import AMENDS, NEEDS_EXTRA, amends, said, until

mcp = pytest.importorskip("mcp", reason=NEEDS_EXTRA)
pytestmark = pytest.mark.anyio

SERVER = [sys.executable, str(Path(__file__).with_name("notes_server.py"))]
CONFIG = """
[tools]
read.class = "read_only"
environment.class = "read_only"
ponder = { class = "irreversible", approval = false }
dictate = { class = "automatic", undo = { tool = "remove", arguments.name = "result.result" } }

[tools.write]
class = "mitigable"
failed_if = "starts_with(result, 'Error')"
snapshot = { tool = "read", arguments.name = "arguments.name" }
undo = { tool = "write", arguments = { name = "arguments.name", text = "snapshot" } }
"""
# Lists its tools a page at a time, and echoes whatever else it is sent.
ECHO = """
import json, sys
for line in sys.stdin:
    message = json.loads(line)
    result = {"echo": line}
    if message["method"] == "tools/list":
        result = {"tools": [{"name": "ponder", "execution": {"taskSupport": "optional"}}]}
        if "params" not in message:
            result = {"tools": [{"name": "read", "novel": 1}, {"name": "other"}], "nextCursor": "2"}
    print(json.dumps({"jsonrpc": "2.0", "id": message.get("id"), "result": result}), flush=True)
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "notes.toml").write_text(CONFIG)
    return tmp_path / "notes.toml"


def connect(config, env=None, **options):
    arguments = [*AMENDS[1:], "mcp", "--config", str(config), "--", *SERVER]
    env = {"NOTES": str(config.parent), **(env or {})}
    return mcp.Client(mcp.StdioServerParameters(command=AMENDS[0], args=arguments, env=env), **options)


@pytest.mark.parametrize(("mode", "version"), [("legacy", "2025-11-25"), ("auto", "2026-07-28")])
async def test_the_rest_of_the_protocol_passes_through(config, tmp_path, mode, version):
    progress, note = [], tmp_path / "a"
    note.write_text("old")
    (tmp_path / "locked").write_text("old")

    async def answer(context, params):
        return mcp.types.ElicitResult(action="accept", content={"text": params.message})

    async def on_progress(*update):
        progress.append(update)

    env = {"AMENDS_AUDIT_KEY": "key", "AMENDS_LEDGER": str(tmp_path / "other.db")}
    async with connect(config, env, mode=mode, elicitation_callback=answer) as client:
        assert (client.protocol_version, client.instructions) == (version, "Keep notes.")
        assert (await client.get_prompt("greeting", {"name": "you"})).messages[0].content.text == "Hello, you"
        names = (await client.call_tool("environment")).structured_content["result"]
        assert "NOTES" in names and not env.keys() & names

        await client.call_tool("write", {"name": "a", "text": "new"}, progress_callback=on_progress)
        await until(lambda: progress == [(1, 2, "writing")])
        assert not (await client.call_tool("dictate", {"name": "b"})).is_error
        assert (note.read_text(), (tmp_path / "b").read_text()) == ("new", "What should it say?")
        locked = await client.call_tool("write", {"name": "locked", "text": "new"})
        assert locked.is_error and "no effect" in said(locked)
        assert not (await client.call_tool("amends_undo")).is_error
        assert note.read_text() == "old" and not (tmp_path / "b").exists()

        pondering = asyncio.create_task(client.call_tool("ponder", {"name": "a"}))
        await until(lambda: note.read_text() == "begun")
        pondering.cancel()
        await until(lambda: note.read_text() == "cancelled")
        assert "may or may not have happened" in said(await client.call_tool("amends_commit"))
    with Orchestrator(tmp_path / "other.db", audit_key="key") as orchestrator:
        cancelled, undone = orchestrator.runs()
    assert (cancelled.status, undone.status) == ("needs_attention", "compensated")
    assert [len(each) for each in (undone.corrected, undone.compensated, undone.failed)] == [1, 1, 1]


async def test_long_messages_pass_and_one_too_long_to_record_is_refused(config, tmp_path):
    (tmp_path / "a").write_text("old")
    (tmp_path / "long").write_text("é" * 2_000_000)
    async with connect(config) as client:
        assert said(await client.call_tool("read", {"name": "long"})) == "é" * 2_000_000
        assert "1 MiB" in said(await client.call_tool("write", {"name": "a", "text": "x" * 2_000_000}))
        assert (tmp_path / "a").read_text() == "old"
        assert said(await client.call_tool("write", {"name": "a", "text": "x" * 500_000})) == "x" * 500_000


def test_unknown_messages_pass_unchanged_and_no_call_slips_past(config):
    novel = '{"id": 1,  "method": "novel/thing", "params": {"n": 1.10}}\n'
    call = {"method": "tools/call", "params": {"name": "ponder"}}
    messages = [
        {"id": 2, "method": "tools/list"},
        {"id": 3, "method": "tools/list", "params": {"cursor": "2"}},
        {**call, "id": 4, "params": {"name": "ponder", "task": {}}},
        {**call, "id": 5, "params": {"name": ["ponder"]}},
        [{**call, "id": 6}],
        call,
    ]
    lines = novel + "\nnot JSON\n" + "".join(json.dumps(message) + "\r\n" for message in messages)
    done = amends("mcp", "--config", config, "--", sys.executable, "-c", ECHO, input=lines)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    results = {answer["id"]: answer["result"] for answer in answers if "result" in answer}
    assert (done.returncode, done.stderr, results.keys()) == (0, "", {1, 2, 3})
    assert results[1] == {"echo": novel}
    assert results[2] == {"tools": [{"name": "read", "novel": 1}], "nextCursor": "2"}
    assert results[3]["tools"][0] == {"name": "ponder"} and len(results[3]["tools"]) == 4
    assert sorted(answer["error"]["code"] for answer in answers if "error" in answer) == [
        -32700,
        -32602,
        -32601,
        -32600,
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--config", "CONFIG", "--", "./no-such-program"], "there is no program './no-such-program'"),
        (["--config", "CONFIG", "--", sys.executable, "-c", "exit(3)"], "the server stopped with status 3"),
        (["init", "--", sys.executable, "-c", "exit(3)"], "did not answer as an MCP server"),
        (["--config", "no-such.toml", "--", "server"], "no-such.toml"),
        (["--config", "CONFIG"], "the command that starts the server"),
        (["--", "server", "--config", "x"], "give --config FILE"),
    ],
)
def test_a_command_that_cannot_work_says_why(config, words, cause):
    read, write = os.pipe()  # a client that stays
    done = amends("mcp", *(config if word == "CONFIG" else word for word in words), stdin=read, cwd=config.parent)
    for end in (read, write):
        os.close(end)
    assert done.returncode and cause in done.stderr and "Traceback" not in done.stderr and not done.stdout
