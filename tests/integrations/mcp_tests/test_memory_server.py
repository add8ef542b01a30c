"""The official client, the proxy, and the official memory server, judged by that server's file."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import sys
import tomllib
from pathlib import Path

import pytest

from amends import Orchestrator

from .helpers import AMENDS, MEMORY_CONFIG, NEEDS_EXTRA, amends, decide, said, until

mcp = pytest.importorskip("mcp", reason=NEEDS_EXTRA)
pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(
        os.environ.get("AMENDS_TEST_SERVERS") != "1",
        reason="needs AMENDS_TEST_SERVERS=1 and npm install -g @modelcontextprotocol/server-memory",
    ),
]


class Memory:
    def __init__(self, folder):
        program = shutil.which("mcp-server-memory")
        assert program, "mcp-server-memory is not on PATH: npm install -g @modelcontextprotocol/server-memory"
        self.folder, self.config, self.ledger = folder, folder / "memory.toml", folder / "memory.db"
        self.env = {"MEMORY_FILE_PATH": str(folder / "graph.jsonl")}
        self.command = [sys.executable, str(Path(__file__).with_name("wire.py")), str(folder), program]
        self.config.write_text(MEMORY_CONFIG.read_text())
        self.set("create_entities", "settle = 0.2")

    def set(self, tool, line):
        self.config.write_text(self.config.read_text().replace(f"[tools.{tool}]", f"[tools.{tool}]\n{line}"))

    def drop(self, *starts):
        lines = self.config.read_text().splitlines()
        self.config.write_text("\n".join(line for line in lines if not line.startswith(starts)))

    def client(self):
        arguments = [*AMENDS[1:], "mcp", "--config", str(self.config), "--", *self.command]
        return mcp.Client(mcp.StdioServerParameters(command=AMENDS[0], args=arguments, env=self.env))

    def fault(self, name, text="create_entities"):
        (self.folder / name).write_text(text)

    def rows(self):
        graph = self.folder / "graph.jsonl"
        return [json.loads(line) for line in graph.read_text().splitlines()] if graph.exists() else []

    def names(self):
        return sorted(row["name"] for row in self.rows() if row["type"] == "entity")

    def calls(self, tool):
        calls = self.folder / "calls"
        return calls.read_text().split().count(tool) if calls.exists() else 0

    def signal(self, number):
        os.kill(int((self.folder / "proxy.pid").read_text()), number)

    def runs(self):
        with Orchestrator(self.ledger) as orchestrator:
            orchestrator.verify()
            return orchestrator.runs()[::-1]

    def statuses(self):
        return [report.status for report in self.runs()]

    def approval(self):
        (approval,) = [todo.approval for report in self.runs() for todo in report.todo if todo.approval]
        return approval.id

    async def decide(self, *words):
        await decide(*words, ledger=self.ledger)


@pytest.fixture
def memory(tmp_path):
    return Memory(tmp_path)


def create(client, *names, **options):
    entities = [{"name": name, "entityType": "city", "observations": []} for name in names]
    return client.call_tool("create_entities", {"entities": entities}, **options)


def observe(client, name, fact):
    return client.call_tool("add_observations", {"observations": [{"entityName": name, "contents": [fact]}]})


def delete(client, name):
    return client.call_tool("delete_entities", {"entityNames": [name]})


async def test_a_task_that_fails_halfway_is_undone_and_committed_work_is_spared(memory):
    async with memory.client() as client:
        await create(client, "Kyoto")
        assert "completed" in said(await client.call_tool("amends_commit"))
        before = memory.rows()

        created = await create(client, "Kyoto", "大阪")
        assert [entity["name"] for entity in created.structured_content["entities"]] == ["大阪"]
        await client.call_tool(
            "create_relations", {"relations": [{"from": "Kyoto", "to": "大阪", "relationType": "r"}]}
        )
        await observe(client, "Kyoto", "has temples")
        failed = await observe(client, "Atlantis", "is wet")
        assert failed.is_error and "not found" in said(failed) and "no effect" in said(failed)
        assert len(memory.rows()) == 3

        undone = await client.call_tool("amends_undo", {"reason": "no such city"})
        assert not undone.is_error and "was compensated" in said(undone)
        assert memory.rows() == before
        assert (await client.call_tool("amends_undo")).is_error
    assert memory.statuses() == ["completed", "compensated"]
    undoing = [call for call in (memory.folder / "calls").read_text().split() if call.startswith("delete")]
    assert undoing == ["delete_observations", "delete_relations", "delete_entities"]


async def test_a_client_that_swallows_an_error_and_disconnects_keeps_its_work(memory):
    async with memory.client() as client:
        await create(client, "Osaka")
        await observe(client, "Atlantis", "is wet")
    await until(lambda: memory.statuses() == ["completed"])
    assert memory.runs()[0].failed == ["memory.add_observations"]
    async with memory.client() as client:
        assert "Nothing was undone" in said(await client.call_tool("amends_undo"))
        assert memory.names() == ["Osaka"]
        await client.call_tool("amends_undo", {"run_id": memory.runs()[0].run_id})
    assert (memory.names(), memory.statuses()) == ([], ["compensated"])


async def test_an_error_that_the_config_does_not_explain_is_unknown_until_a_person_says(memory):
    memory.drop("failed_if")
    async with memory.client() as client:
        await create(client, "Osaka")
        for _ in range(2):
            assert "is unknown" in said(await observe(client, "Atlantis", "is wet"))
        assert "needs attention" in said(await client.call_tool("amends_commit"))
        assert "is unknown" in said(await observe(client, "Atlantis", "is wet"))
        assert memory.calls("add_observations") == 1
        await memory.decide("resolve", memory.runs()[0].run_id, "memory.add_observations", "did_not_happen")
        await create(client, "Atlantis")
        assert not (await observe(client, "Atlantis", "is wet")).is_error
    await until(lambda: memory.statuses() == ["completed", "completed"])


async def test_an_undo_waits_for_the_slow_one_of_parallel_calls(memory):
    memory.fault("hold_reply", '"name": "Slow"')
    async with memory.client() as client:
        slow = asyncio.create_task(create(client, "Slow"))
        await until(lambda: memory.names() == ["Slow"])
        fast, failed = await asyncio.gather(create(client, "Fast"), observe(client, "Atlantis", "is wet"))
        assert failed.is_error and not fast.is_error
        undo = asyncio.create_task(client.call_tool("amends_undo"))
        assert "is running" in said(await client.call_tool("amends_report"))
        assert not undo.done() and memory.names() == ["Fast", "Slow"]
        memory.fault("release")
        assert not (await slow).is_error and not (await undo).is_error
    assert (memory.names(), memory.statuses()) == ([], ["compensated"])


async def test_a_lost_reply_is_not_sent_again_when_the_model_asks_again(memory):
    memory.drop("lookup", "snapshot")
    memory.set("create_entities", "timeout = 1")
    memory.fault("lose_reply")
    async with memory.client() as client:
        for _ in range(2):
            answer = await create(client, "Osaka")
            assert answer.is_error and "is unknown" in said(answer)
        await until(memory.names)
        undone = await client.call_tool("amends_undo")
        assert undone.is_error and "needs attention" in said(undone)
        assert (memory.names(), memory.calls("create_entities")) == (["Osaka"], 1)
        result = '{"entities": [{"name": "Osaka"}]}'
        await memory.decide(
            "resolve", memory.runs()[0].run_id, "memory.create_entities", "happened", "--result", result
        )
        await until(lambda: memory.statuses() == ["compensated"])
    assert memory.names() == []


@pytest.mark.parametrize(("fault", "requests"), [("lose_reply", 1), ("lose_request", 2)])
async def test_a_lookup_settles_a_call_that_the_client_gave_up_on(memory, fault, requests):
    memory.fault(fault)
    async with memory.client() as client:
        first = asyncio.create_task(create(client, "Osaka"))
        await until(lambda: memory.calls("create_entities") and (fault == "lose_request" or memory.names()))
        first.cancel()
        await until(lambda: memory.runs()[0].steps["memory.create_entities"].status != "running")
        again = await create(client, "Osaka")
        assert [entity["name"] for entity in again.structured_content["entities"]] == ["Osaka"]
        assert (memory.names(), memory.calls("create_entities")) == (["Osaka"], requests)
        await client.call_tool("amends_undo")
    assert (memory.names(), memory.statuses()) == ([], ["compensated"])


async def test_a_repeat_is_a_new_call_unless_its_id_is_the_same(memory):
    async with memory.client() as client:
        first = await create(client, "Osaka", meta={"amends/call-id": "1"})
        same = await create(client, "Osaka", meta={"amends/call-id": "1"})
        assert same.structured_content == first.structured_content and memory.calls("create_entities") == 1
        assert (await create(client, "Osaka")).structured_content == {"entities": []}
        await client.call_tool("amends_undo")
    assert (memory.names(), memory.statuses()) == ([], ["compensated"])


async def test_an_approval_from_the_command_line_covers_one_call(memory):
    async with memory.client() as client:
        await create(client, "Osaka", "Kyoto")
        for _ in range(2):
            waiting = await delete(client, "Osaka")
            assert waiting.is_error and memory.approval() in said(waiting) and str(memory.ledger) in said(waiting)
        assert "amends approve" not in said(waiting) + said(await client.call_tool("amends_report"))
        await memory.decide("approve", memory.approval())
        assert not (await delete(client, "Osaka")).is_error
        assert "must approve" in said(await delete(client, "Kyoto"))
        await memory.decide("reject", memory.approval())
        assert "did not happen" in said(await delete(client, "Kyoto"))
        refused = await client.call_tool("amends_undo")
        assert refused.is_error and "pivot" in said(refused)
    assert (memory.names(), memory.calls("delete_entities")) == (["Kyoto"], 1)


@pytest.mark.parametrize("ending", ["disconnect", "kill"])
@pytest.mark.parametrize("approved", ["between", "after"])
async def test_an_approval_outlives_its_proxy(memory, ending, approved):
    async with memory.client() as client:
        await create(client, "Osaka")
        await delete(client, "Osaka")
        if ending == "kill":
            memory.signal(signal.SIGKILL)
    approval = memory.approval()
    if approved == "between":
        await memory.decide("approve", approval)
    assert memory.names() == ["Osaka"]
    async with memory.client() as client:
        if approved == "after":
            assert approval in said(await delete(client, "Osaka"))
            await memory.decide("approve", approval)
        await until(lambda: memory.names() == [])
        assert (await delete(client, "Osaka")).structured_content["success"]
    assert memory.calls("delete_entities") == 1
    await until(lambda: memory.statuses() == ["completed"])


@pytest.mark.parametrize(("approved", "ending"), [(False, "amends_undo"), (True, "amends_undo"), (True, None)])
async def test_an_approved_call_that_is_not_asked_for_again_is_made_unless_undone(memory, approved, ending):
    async with memory.client() as client:
        await create(client, "Kyoto")
        await client.call_tool("amends_commit")
        await create(client, "Osaka")
        await delete(client, "Kyoto")
        if approved:
            await memory.decide("approve", memory.approval())
        if ending:
            assert not (await client.call_tool(ending)).is_error
    if not ending:
        async with memory.client():  # the client kills a proxy that is slow to leave, and the next one goes on
            await until(lambda: memory.statuses() == ["completed", "completed"])
    assert memory.names() == ["Kyoto" if ending else "Osaka"]
    assert memory.statuses() == ["completed", "compensated" if ending else "completed"]


async def test_a_call_in_flight_at_a_disconnect_is_recorded(memory):
    memory.fault("hold_reply")
    entities = [{"name": "Osaka", "entityType": "city", "observations": []}]
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "create_entities", "arguments": {"entities": entities}}},
    ]
    lines = "".join(json.dumps({"jsonrpc": "2.0", **message}) + "\n" for message in messages)
    words = ["mcp", "--config", memory.config, "--", *memory.command]
    proxy = asyncio.create_task(asyncio.to_thread(amends, *words, input=lines, env=memory.env))
    await until(memory.names)
    memory.fault("release")
    assert (await proxy).returncode == 0
    assert (memory.statuses(), memory.runs()[0].succeeded) == (["completed"], ["memory.create_entities"])


async def test_an_idempotent_call_is_repeated_and_an_undo_past_its_window_goes_to_a_person(memory):
    memory.set("add_observations", "idempotent = true\ntimeout = 2\nundo.window = 0.001")
    memory.fault("lose_request", "add_observations")
    async with memory.client() as client:
        await create(client, "Osaka")
        await client.call_tool("amends_commit")
        assert not (await observe(client, "Osaka", "has a castle")).is_error
        assert "window" in said(await client.call_tool("amends_undo"))
    assert memory.calls("add_observations") >= 2 and memory.rows()[0]["observations"] == ["has a castle"]


async def test_an_undo_from_the_command_line_is_carried_out_and_the_model_is_told(memory):
    async with memory.client() as client:
        await create(client, "Osaka")
        await memory.decide("undo", memory.runs()[0].run_id)
        await until(lambda: memory.statuses() == ["compensated"])
        refused = await create(client, "Kyoto")
        assert refused.is_error and "support undid it" in said(refused) and memory.names() == []
        assert "support undid it" in said(await client.call_tool("amends_report"))
        assert not (await create(client, "Kyoto")).is_error
    assert memory.names() == ["Kyoto"]


@pytest.mark.parametrize("lookup", [True, False])
async def test_after_kill_9_work_stands_and_the_call_in_flight_is_not_repeated(memory, lookup):
    if not lookup:
        memory.drop("lookup")
    memory.fault("kill_proxy", '"name": "Kyoto"')
    async with memory.client() as client:
        await create(client, "Osaka")
        with pytest.raises(mcp.MCPError):
            await create(client, "Kyoto")
    async with memory.client() as client:
        again = await create(client, "Kyoto")
        assert again.is_error != lookup and ("Kyoto" if lookup else "is unknown") in said(again)
        assert (memory.names(), memory.calls("create_entities")) == (["Kyoto", "Osaka"], 2)
        await until(lambda: memory.statuses() == ["completed" if lookup else "needs_attention"])
        run_id = memory.runs()[0].run_id
        assert run_id in said(await client.call_tool("amends_report"))
        assert (await client.call_tool("amends_undo", {"run_id": run_id})).is_error != lookup
    assert memory.names() == ([] if lookup else ["Kyoto"])


async def test_an_undo_cut_off_by_kill_9_is_finished_by_recover_for_that_server_only(memory):
    memory.drop("name =")
    memory.fault("kill_proxy", "delete_entities")
    async with memory.client() as client:
        await create(client, "Osaka")
        await create(client, "Kyoto")
        with pytest.raises(mcp.MCPError):
            await client.call_tool("amends_undo")
    recover = ["mcp", "recover", "--config", memory.config, "--", *memory.command]
    other = amends(*recover, "--another-store", env=memory.env)
    assert (other.returncode, memory.names()) == (1, ["Osaka"])
    assert "was compensated" in amends(*recover, env=memory.env).stdout
    assert (memory.names(), memory.statuses()) == ([], ["compensated"])


async def test_a_server_that_dies_leaves_its_call_unknown(memory):
    memory.fault("crash", "add_observations")
    async with memory.client() as client:
        await create(client, "Osaka")
        with contextlib.suppress(mcp.MCPError):  # a busy proxy may stop before it answers
            assert "is unknown" in said(await observe(client, "Osaka", "has a castle"))
    async with memory.client() as client:
        assert "is unknown" in said(await observe(client, "Osaka", "has a castle"))
    assert memory.rows()[0]["observations"] == ["has a castle"] and memory.calls("add_observations") == 1


async def test_sigterm_undoes_nothing(memory):
    async with memory.client() as client:
        await create(client, "Osaka")
        memory.signal(signal.SIGTERM)
    async with memory.client():  # a busy proxy may stop before it has ended the run
        await until(lambda: memory.statuses() == ["completed"])
    assert memory.names() == ["Osaka"]


async def test_a_call_cut_off_by_sigterm_is_said_to_be_unknown_and_settled_later(memory):
    memory.fault("lose_reply")
    async with memory.client() as client:
        call = asyncio.create_task(create(client, "Osaka"))
        await until(memory.names)
        memory.signal(signal.SIGTERM)
        with contextlib.suppress(mcp.MCPError):  # a busy proxy may stop before it answers
            assert "is unknown" in said(await call)
    async with memory.client():
        await until(lambda: memory.statuses() == ["completed"])
    assert (memory.names(), memory.calls("create_entities")) == (["Osaka"], 1)


async def test_only_listed_tools_are_offered_or_called_and_reads_begin_no_run(memory):
    direct = mcp.StdioServerParameters(command=memory.command[-1], env=memory.env)
    async with mcp.Client(direct) as client:
        own = {tool.name: tool for tool in (await client.list_tools()).tools}
        resources = await client.list_resources()
    async with memory.client() as client:
        offered = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert offered.keys() - own.keys() == {"amends_report", "amends_commit", "amends_undo"}
        assert own.keys() - offered.keys() == {"delete_observations", "delete_relations"}
        assert offered["read_graph"] == own["read_graph"]
        assert offered["create_entities"].input_schema == own["create_entities"].input_schema
        assert await client.list_resources() == resources
        assert (await client.call_tool("read_graph")).structured_content == {"entities": [], "relations": []}
        refused = await client.call_tool("delete_relations", {"relations": []})
        assert refused.is_error and "[tools.delete_relations]" in said(refused)
    assert (memory.calls("delete_relations"), memory.runs()) == (0, [])


async def test_an_undo_that_cannot_fit_refuses_the_call_and_a_misspelt_field_is_no_undo(memory):
    text = memory.config.read_text().replace("undo.arguments.relations", "undo.arguments.relation")
    memory.config.write_text(text.replace("result.entities[].name", "result.entities[].nmae"))
    async with memory.client() as client:
        refused = await client.call_tool("create_relations", {"relations": []})
        assert "tools.create_relations.undo.arguments.relation:" in said(refused)
        assert memory.calls("create_relations") == 0
        await create(client, "Osaka")
        undone = await client.call_tool("amends_undo")
        assert undone.is_error and "no field 'nmae'" in said(undone)
    assert (memory.names(), memory.statuses()) == (["Osaka"], ["needs_attention"])


async def test_a_draft_guesses_nothing_and_works_as_it_is(memory):
    init = ["mcp", "init", "--config", memory.config, "--", *memory.command]
    assert "exists" in amends(*init).stderr and "undo.tool" in memory.config.read_text()
    memory.config.unlink()
    assert amends(*init, env=memory.env).returncode == 0
    tools = tomllib.loads(memory.config.read_text())["tools"]
    assert len(tools) == 9 and all(rule == {"class": "irreversible"} for rule in tools.values())
    async with memory.client() as client:
        assert "must approve" in said(await create(client, "Osaka"))
    assert memory.names() == []
