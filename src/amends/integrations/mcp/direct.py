"""Being a server's only client: to draft a config from its tools, and to recover runs without the proxy."""

import textwrap
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from mcp import Client, MCPError, StdioServerParameters
from mcp.types import Tool

from amends import AmendsError, Orchestrator, Report
from amends.adapters import printable
from amends.integrations.mcp.config import Config, key
from amends.integrations.mcp.controls import NAMES
from amends.integrations.mcp.remote import Json, remote_tools
from amends.integrations.mcp.upstream import find_program, server_environment

_HEADER = """\
# Rules for `amends mcp`. Every tool begins as irreversible: each call waits for a person, and nothing undoes it.
# A server's hints prove nothing, so check what each tool does, then give it its class:
#
#   class = "read_only"        it has no effect, and passes straight through
#   class = "automatic"        another tool undoes it ("mitigable" if that only corrects it); say which, and how:
#   undo.tool = "delete_note"
#   undo.arguments.id = "result.id"                 # JMESPath, over the call's `arguments` and `result`
#   failed_if = "contains(error, 'not found')"      # errors that prove no effect; any other is unknown
#
# Delete a tool's table to hide and refuse it."""


@asynccontextmanager
async def _connect(command: Sequence[str]) -> AsyncIterator[Client]:
    server = StdioServerParameters(command=find_program(command[0]), args=list(command[1:]), env=server_environment())
    try:
        async with Client(server) as client:
            yield client
    except* (MCPError, AmendsError) as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        blame = f"{command[0]} did not answer as an MCP server: " if isinstance(error, MCPError) else ""
        raise AmendsError(f"{blame}{error}") from None


async def draft(command: Sequence[str]) -> str:
    async with _connect(command) as client:
        page = await client.list_tools()
        tools, cursors = list(page.tools), set()
        while page.next_cursor is not None and page.next_cursor not in cursors:
            cursors.add(page.next_cursor)
            page = await client.list_tools(cursor=page.next_cursor)
            tools += page.tools
    tables = {tool.name: _table(tool) for tool in tools if tool.name not in NAMES}
    if not tables:
        raise AmendsError(f"{command[0]} has no tools")
    return "\n\n".join([_HEADER, *tables.values()]) + "\n"


def _table(tool: Tool) -> str:
    notes = [textwrap.shorten(tool.description or "", 300)]
    for label, schema in (("Arguments", tool.input_schema), ("Result", tool.output_schema or {})):
        notes.append(f"{label}: {', '.join(schema['properties'])}" if schema.get("properties") else "")
    if tool.annotations and tool.annotations.read_only_hint:
        notes.append('The server says that it only reads. If so, use class = "read_only".')
    comments = [f"# {printable(line)}" for note in notes for line in textwrap.wrap(note, 110)]
    return "\n".join([f"[{key('tools', tool.name)}]", *comments, 'class = "irreversible"'])


async def recover(
    config: Config, server: str, command: Sequence[str], orchestrate: Callable[..., Orchestrator]
) -> list[Report]:
    async with _connect(command) as client:

        async def call_tool(params: Json) -> Json:
            try:
                result = await client.session.call_tool(
                    params["name"], params["arguments"], meta=params.get("_meta"), allow_input_required=True
                )
            except MCPError as error:
                return {"error": error.error.model_dump(mode="json")}
            return {"result": result.model_dump(mode="json", by_alias=True, exclude_none=True)}

        async with orchestrate(tools=remote_tools(server, config, call_tool).values()) as orchestrator:
            return await orchestrator.arecover()
