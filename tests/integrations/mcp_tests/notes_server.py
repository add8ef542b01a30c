"""A server that uses much of the protocol, with each note a file in the folder $NOTES."""

import asyncio
import os
from pathlib import Path
from typing import Annotated

from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, Resolve
from pydantic import BaseModel

server = MCPServer("notes", instructions="Keep notes.", log_level=None)
notes = Path(os.environ["NOTES"])


class Answer(BaseModel):
    text: str


def ask() -> Elicit[Answer]:
    return Elicit("What should it say?", Answer)


@server.tool(structured_output=False)
async def write(name: str, text: str, ctx: Context) -> str:
    if name == "locked":
        return "Error: it is locked"
    await ctx.report_progress(1, 2, "writing")
    (notes / name).write_text(text)
    return text


@server.tool(structured_output=False)
def read(name: str) -> str:
    return (notes / name).read_text()


@server.tool()
def dictate(name: str, answer: Annotated[Answer, Resolve(ask)]) -> str:
    (notes / name).write_text(answer.text)
    return name


@server.tool()
def remove(name: str) -> None:
    (notes / name).unlink()


@server.tool()
def stumble(name: str, code: int) -> None:
    (notes / name).write_text("written")
    raise MCPError(code, "after the effect")


@server.tool(structured_output=False)
def append(name: str, text: str) -> str:
    with (notes / name).open("a") as note:
        note.write(text)
    return text


@server.tool(structured_output=False)
def create(name: str, text: str) -> str:
    if not text:
        return "Error: it is empty"
    (notes / name).write_text(text)
    return name


@server.tool()
async def ponder(name: str) -> None:
    (notes / name).write_text("begun")
    try:
        await asyncio.Event().wait()
    finally:
        (notes / name).write_text("cancelled")


@server.tool()
def environment() -> list[str]:
    return list(os.environ)


@server.prompt()
def greeting(name: str) -> str:
    return f"Hello, {name}"


server.run()
