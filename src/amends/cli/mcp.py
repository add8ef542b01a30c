"""`amends mcp`: the proxy, drafting its config, and recovering its runs."""

import argparse
import os
import shlex
import sys
from functools import partial
from pathlib import Path

from amends import InvalidInput, Orchestrator
from amends.cli.options import Commands, is_unreadable
from amends.cli.terminal import aside, say
from amends.report.text import printable

_USAGE = """amends mcp --config FILE [--ledger LEDGER] -- COMMAND...
       amends mcp init [--config FILE] -- COMMAND...
       amends mcp recover --config FILE [--ledger LEDGER] -- COMMAND..."""


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "mcp",
        help="give sagas to any MCP server, as a proxy before it",
        usage=_USAGE,
        description="Be a stdio proxy before the MCP server that COMMAND starts. `init` drafts the config from the"
        " server's tools. `recover` moves the proxy's unfinished runs once, with no client.",
        allow_abbrev=False,
    )
    _add_options(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(handler=partial(_handle, type(parser)))


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", metavar="FILE", type=_path, help="the TOML file; without it `init` prints its draft"
    )
    parser.add_argument("--ledger", help="a path or URL (default: $AMENDS_LEDGER, or FILE with the suffix .db)")


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # a client starts us with no shell to do this


def _handle(new_parser: type[argparse.ArgumentParser], args: argparse.Namespace) -> int:
    """Everything after the first `--` is the server's, even a word that looks like ours."""
    words: list[str] = args.words
    parser = new_parser(prog="amends mcp", usage=_USAGE, allow_abbrev=False)
    _add_options(parser)
    parser.add_argument("mode", nargs="?", choices=("init", "recover"))
    if "--" not in words[:-1]:
        parser.error("end with -- and the command that starts the server")
    ours, command = words[: words.index("--")], words[words.index("--") + 1 :]
    parser.parse_args(ours, args)
    if args.mode == "init":
        if args.ledger is not None:
            parser.error("init takes no --ledger")
        return _init(args.config, command)
    if args.config is None:
        parser.error("give --config FILE; `amends mcp init` drafts one")
    return _run(args, command)


def _init(path: Path | None, command: list[str]) -> int:
    import asyncio

    from amends.integrations.mcp.direct import draft

    if path is not None and path.exists():
        raise InvalidInput(f"{path} exists, and was left as it is; name a new file, or none to print the draft")
    text = asyncio.run(draft(command))
    if path is None:
        sys.stdout.buffer.write(text.encode())  # TOML is UTF-8, whatever the locale
        return 0
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    start = shlex.join(["amends", "mcp", "--config", str(path.resolve()), "--", *command])
    aside(printable(f"Wrote {path}. Give each tool its class there, then have your client start: {start}"))
    return 0


def _run(args: argparse.Namespace, command: list[str]) -> int:
    import asyncio

    from amends.integrations.mcp import config, direct, remote, stdio

    rules = config.load(args.config)
    server = remote.server_name(rules, args.config, command)
    ledger = args.ledger or os.environ.get("AMENDS_LEDGER") or str(args.config.resolve().with_suffix(".db"))
    audit_key = os.fsencode(os.environ.get("AMENDS_AUDIT_KEY", "")) or None
    orchestrate = partial(Orchestrator, os.path.expanduser(ledger), audit_key=audit_key)
    if args.mode is None:
        asyncio.run(stdio.serve(rules, server, command, orchestrate))
        return 0
    reports = asyncio.run(direct.recover(rules, server, command, orchestrate))
    say("\n\n".join(map(str, reports)) or "There is nothing to move.")
    return int(any(is_unreadable(each) or "definition" in (todo.reason for todo in each.todo) for each in reports))
