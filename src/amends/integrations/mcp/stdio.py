"""The life of the proxy's process: between a client on standard input and output, and a server that it starts."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from amends import AmendsError, Orchestrator
from amends.integrations.mcp.config import Config
from amends.integrations.mcp.proxy import Proxy
from amends.integrations.mcp.remote import remote_tools
from amends.integrations.mcp.session import Session, unfinished_runs
from amends.integrations.mcp.upstream import Upstream

_SHUTDOWN = 1.0  # seconds to end the run in, after a signal or the server's exit; recovery does the rest


async def serve(config: Config, server: str, command: Sequence[str], orchestrate: Callable[..., Orchestrator]) -> None:
    """Runs the proxy until its client or its server goes. `orchestrate` opens the ledger, given the `tools`."""
    loop, leaving, interrupted = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def interrupt(*_: object) -> None:
        for event in (leaving, interrupted):
            loop.call_soon_threadsafe(event.set)

    upstream = await Upstream.start(command)
    try:
        tools = remote_tools(server, config, partial(upstream.request, "tools/call"))
        async with orchestrate(tools=tools.values()) as orchestrator:
            session = Session(orchestrator, {"mcp": server}, config.idle, await unfinished_runs(orchestrator))
            proxy = Proxy(config, server, tools, orchestrator, session, upstream, _write)
            relay = asyncio.create_task(_relay(upstream, proxy))
            relay.add_done_callback(interrupt)
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, interrupt)
            threading.Thread(target=_read, args=(loop, proxy, leaving), daemon=True).start()

            life = asyncio.create_task(_live(orchestrator, session, proxy, leaving))
            await _either(life, interrupted)
            if (await asyncio.wait([life], timeout=_SHUTDOWN))[0]:
                life.result()
            if crashed := relay.done():
                relay.result()
    finally:
        status = await upstream.stop()
    await asyncio.wait([relay], timeout=_SHUTDOWN)  # the answers to whatever passed through
    if crashed and status:
        raise AmendsError(f"the server stopped with status {status}")


async def _live(orchestrator: Orchestrator, session: Session, proxy: Proxy, leaving: asyncio.Event) -> None:
    """Runs a worker until the client leaves. It carries out people's decisions, and finishes dead proxies' runs."""

    async def work() -> None:
        await _either(asyncio.create_task(proxy.introduced.wait()), leaving)
        await orchestrator.awork(leaving)

    worker = asyncio.create_task(work())
    await leaving.wait()
    if proxy.calls:
        await asyncio.wait(proxy.calls.values())
    await session.close()
    await worker


async def _either(task: "asyncio.Task[object]", event: asyncio.Event) -> None:
    await asyncio.wait([task, asyncio.create_task(event.wait())], return_when=asyncio.FIRST_COMPLETED)


async def _relay(upstream: Upstream, proxy: Proxy) -> None:
    async for line, message in upstream.messages():
        await proxy.from_server(line, message)


def _read(loop: asyncio.AbstractEventLoop, proxy: Proxy, leaving: asyncio.Event) -> None:
    # A file of its own, because Python cannot shut down while a thread is reading sys.stdin.
    with suppress(RuntimeError), open(os.dup(sys.stdin.fileno()), "rb") as lines:  # the loop may have closed
        with suppress(OSError):
            for line in lines:
                loop.call_soon_threadsafe(proxy.from_client, line)
        loop.call_soon_threadsafe(leaving.set)


def _write(line: bytes) -> None:
    rest = memoryview(line)
    with suppress(OSError):  # the client has gone, and its calls still have to be recorded
        while rest:
            rest = rest[os.write(sys.stdout.fileno(), rest) :]
