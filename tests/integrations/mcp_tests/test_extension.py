"""Decorated tools in an `MCPServer`, through the SDK's client."""

import asyncio
import socket
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from typing import Annotated

import pytest
from pydantic import BaseModel

from amends import Orchestrator, compensable
from support.processes import PATIENCE, die

from .helpers import NEEDS_EXTRA, ROOT, decide, said, until

mcp = pytest.importorskip("mcp", reason=NEEDS_EXTRA)

import uvicorn  # noqa: E402
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve  # noqa: E402

from amends.integrations.mcp import Amends  # noqa: E402

pytestmark = pytest.mark.anyio


class Seat(BaseModel):
    row: int


class Shop:
    """Its bookings are files, so that they outlive a process."""

    def __init__(self, folder, asynchronous):
        self.folder, self.ledger = folder, folder / "shop.db"
        self.faults = {}

        def cancel(city: str) -> None:
            next(folder.glob(f"{city}.*")).unlink()

        def book(city: str, ctx: Context) -> Seat:
            """Book a seat."""
            if city == "Atlantis":
                raise LookupError("no such city")
            (folder / f"{city}.{len(self.booked())}").touch()
            self.faults.pop(city, lambda: None)()
            return Seat(row=7)

        async def abook(city: str, ctx: Context) -> Seat:
            """Book a seat."""
            return await asyncio.to_thread(book, city, ctx)

        self.plain = abook if asynchronous else book
        options = {"compensate": cancel, "fails_on": LookupError}
        self.tools = {
            name: compensable(name=name, **options, **more)(self.plain)
            for name, more in {"book": {}, "charter": {"approval": True}, "later": {"defer": True}}.items()
        }

    def booked(self):
        return sorted(path.stem for path in self.folder.glob("[A-Z]*.*"))

    @asynccontextmanager
    async def server(self, **options):
        async with Orchestrator(self.ledger, tools=self.tools.values()) as orchestrator:
            server = MCPServer("shop", extensions=[Amends(orchestrator, **options)], log_level=None)
            for name, tool in self.tools.items():
                server.add_tool(tool, name=name)
            yield server

    @asynccontextmanager
    async def client(self, **options):
        async with self.server(**options) as server, mcp.Client(server) as client:
            yield client

    def runs(self):
        with Orchestrator(self.ledger) as orchestrator:
            return orchestrator.runs()[::-1]

    def statuses(self):
        return [report.status for report in self.runs()]


@pytest.fixture
def shop(tmp_path, runner):
    return Shop(tmp_path, runner == "async")


def book(client, city, tool="book", **options):
    return client.call_tool(tool, {"city": city}, **options)


async def test_the_schema_is_unchanged_and_other_tools_begin_no_run(shop):
    async with shop.server() as server:
        server.add_tool(shop.plain, name="plain")
        async with mcp.Client(server) as client:
            tools = {tool.name: tool.model_dump(exclude={"name"}) for tool in (await client.list_tools()).tools}
            assert tools["book"] == tools["plain"]
            await book(client, "Osaka", "plain")
    assert (shop.booked(), shop.runs()) == (["Osaka"], [])


async def test_a_failure_halfway_is_undone_on_request_and_a_disconnect_undoes_nothing(shop):
    async with shop.client() as client:
        assert (await book(client, "Osaka")).structured_content == {"row": 7}
        assert "failed, with no effect: no such city" in said(await book(client, "Atlantis"))
        assert not (await client.call_tool("amends_undo")).is_error
        await asyncio.gather(*(book(client, city) for city in ("Kyoto", "Atlantis", "Nara")))
    assert (shop.booked(), shop.statuses()) == (["Kyoto", "Nara"], ["compensated", "completed"])
    assert shop.runs()[0].steps["book"].arguments == {"city": "Osaka"}


async def test_a_call_id_may_be_used_again_in_another_turn(shop):
    async with shop.client() as client:
        for city, turn in (("Osaka", 1), ("Kyoto", 2), ("Osaka", 1), ("Osaka", 3)):
            await book(client, city, meta={"amends/call-id": "call_0", "amends/turn": turn})
    assert shop.booked() == ["Kyoto", "Osaka", "Osaka"]


async def test_a_lost_reply_and_a_repeated_call_id_each_have_one_effect(shop):
    shop.faults["Osaka"] = lambda: 1 / 0
    async with shop.client() as client:
        for _ in range(2):
            assert "is unknown" in said(await book(client, "Osaka"))
            assert (await book(client, "Kyoto", meta={"amends/call-id": "1"})).structured_content == {"row": 7}
    async with shop.client() as client:
        assert "is unknown" in said(await book(client, "Osaka"))
    assert (shop.booked(), shop.statuses()) == (["Kyoto", "Osaka"], ["needs_attention"])


@pytest.mark.parametrize("still_running", [False, True])
async def test_a_sync_call_that_the_client_gave_up_on_answers_its_repeat_once(tmp_path, still_running):
    shop, gate = Shop(tmp_path, asynchronous=False), threading.Event()
    shop.faults["Osaka"] = lambda: gate.wait(PATIENCE)
    async with shop.server() as server, mcp.Client(server, mode="legacy") as client:
        first = asyncio.create_task(book(client, "Osaka"))
        await until(shop.booked)
        first.cancel()
        await asyncio.wait([first])
        await client.call_tool("amends_report")  # the cancellation has now arrived
        if not still_running:
            gate.set()
            await until(lambda: shop.runs()[0].succeeded)
        again = asyncio.create_task(book(client, "Osaka"))
        await book(client, "Kyoto")
        gate.set()
        assert (await again).structured_content == {"row": 7} and shop.booked() == ["Kyoto", "Osaka"]
        await book(client, "Osaka")
    assert shop.booked() == ["Kyoto", "Osaka", "Osaka"]


async def test_one_request_that_calls_a_tool_twice_makes_two_steps_however_often_it_is_sent(tmp_path):
    shop = Shop(tmp_path, asynchronous=False)

    def pair(ctx: Context) -> list[Seat]:
        return [shop.tools["book"]("Osaka", ctx) for _ in range(2)]

    async with shop.server() as server:
        server.add_tool(pair)
        async with mcp.Client(server) as client:
            for _ in range(2):
                assert not (await client.call_tool("pair", meta={"amends/call-id": "1"})).is_error
    assert shop.booked() == ["Osaka", "Osaka"]


async def test_an_approval_given_after_the_commit_is_carried_out_once(shop):
    async with shop.client() as client:
        assert "must approve" in said(await book(client, "Osaka", "charter"))
        assert "is waiting" in said(await client.call_tool("amends_commit"))
        await decide("approve", shop.runs()[0].todo[0].approval.id, ledger=shop.ledger)
        await until(lambda: shop.statuses() == ["completed"])
        assert "already happened" in said(await book(client, "Osaka", "charter"))
        assert "must approve" in said(await book(client, "Osaka", "charter"))
    assert shop.booked() == ["Osaka"]


async def test_a_repeat_gets_the_result_of_a_call_that_a_worker_finishes_while_it_is_on_its_way(shop, monkeypatch):
    read = Orchestrator.areport

    async def overtaken(orchestrator, run_id):
        monkeypatch.setattr(Orchestrator, "areport", read)
        report = await read(orchestrator, run_id)
        await orchestrator.aapprove(report.todo[0].approval.id, by="support")
        await until(lambda: shop.statuses() == ["completed"])
        return report

    async with shop.client() as client:
        await book(client, "Osaka", "charter")
        await client.call_tool("amends_commit")
        monkeypatch.setattr(Orchestrator, "areport", overtaken)
        assert "already happened" in said(await book(client, "Osaka", "charter"))
    assert (shop.booked(), shop.statuses()) == (["Osaka"], ["completed"])


async def test_a_deferred_call_waits_for_the_commit(shop):
    async with shop.client() as client:
        assert "is queued" in said(await book(client, "Osaka", "later")) and shop.booked() == []
        await client.call_tool("amends_commit")
        assert shop.booked() == ["Osaka"]


async def test_an_idle_run_ends_and_is_then_undone_only_by_its_id(shop):
    async with shop.client(idle=0.01) as client:
        await book(client, "Osaka")
        await until(lambda: shop.statuses() == ["completed"])
        run_id = shop.runs()[0].run_id
        assert run_id in said(await client.call_tool("amends_undo")) and shop.booked() == ["Osaka"]
        await client.call_tool("amends_undo", {"run_id": run_id})
    assert shop.booked() == []


def test_after_kill_9_work_stands_and_nothing_is_repeated(shop, crash):
    async def talk():
        async with shop.client() as client:
            await book(client, first)
            return said(await book(client, "Kyoto"))

    first, shop.faults["Kyoto"] = "Osaka", die
    crash(lambda: asyncio.run(talk()))
    first = "Nara"
    assert "is unknown" in asyncio.run(talk())
    assert (shop.booked(), shop.statuses()) == (["Kyoto", "Nara", "Osaka"], ["needs_attention", "completed"])


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_a_question_comes_before_the_step_and_never_passes_for_a_result(tmp_path, mode):
    rows = []

    def ask() -> Elicit[Seat]:
        return Elicit("Which row?", Seat)

    async def answer(context, params):
        return mcp.types.ElicitResult(action="accept", content={"row": 3})

    @compensable(compensate=lambda seat: rows.remove(seat.row))
    def choose(seat: Annotated[Seat, Resolve(ask)]) -> None:
        rows.append(seat.row)

    @compensable(compensate=lambda: None)
    def asks_itself() -> str | mcp.types.InputRequiredResult:
        raise AssertionError

    with Orchestrator(tmp_path / "seats.db") as orchestrator:
        server = MCPServer(extensions=[Amends(orchestrator)], log_level=None)
        server.add_tool(choose)
        server.add_tool(asks_itself)
        async with mcp.Client(server, mode=mode, elicitation_callback=answer) as client:
            await client.call_tool("choose")
            assert rows == [3] and "Resolve" in said(await client.call_tool("asks_itself"))
            await client.call_tool("amends_undo")
        assert rows == [] and list(orchestrator.runs()[0].steps) == ["choose"]


@asynccontextmanager
async def over_http(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        web = uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_config=None, ws="none"))
        serving = asyncio.create_task(web.serve([listener]))
        await until(lambda: web.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            web.should_exit = True
            await serving


async def test_over_http_each_client_has_its_own_runs(shop):
    async with shop.server() as server, over_http(server) as url, mcp.Client(url) as client:
        assert "Amends(client=...)" in said(await book(client, "Osaka")) and shop.booked() == []
    async with (
        shop.server(client=lambda ctx: ctx.request.query_params["chat"]) as server,
        over_http(server) as url,
        mcp.Client(f"{url}?chat=1") as one,
        mcp.Client(f"{url}?chat=2") as two,
    ):
        await book(one, "Osaka")
        await book(two, "Kyoto")
        for tool in ("amends_report", "amends_undo"):
            assert "another server or client" in said(await two.call_tool(tool, {"run_id": shop.runs()[0].run_id}))
        await two.call_tool("amends_undo")
    assert (shop.booked(), shop.statuses()) == (["Osaka"], ["completed", "compensated"])


def test_the_example_undoes_its_flight():
    done = subprocess.run(
        [sys.executable, "-m", "examples.agents.mcp_server"], cwd=ROOT, capture_output=True, text=True
    )
    assert "Bookings: ['flight to Osaka']" in done.stdout and "was compensated" in done.stdout, done.stderr
    assert done.stdout.endswith("Bookings: []\n\n")
