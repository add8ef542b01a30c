"""The command that runs the MCP proxy, drafts its config, and recovers its runs."""

import os
import shlex
import sys
from functools import partial
from pathlib import Path

import click

from amends import InvalidInput, Orchestrator
from amends.adapters import printable
from amends.cli.options import audit_key
from amends.cli.terminal import print_notice
from amends.cli.working import print_recovered


class _ProxyCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Leave everything after the first `--` to the server, even a word that looks like ours."""
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end] if args[end:] else list({*args} & {*ctx.help_option_names}))
        ctx.params["command"] = args[end + 1 :] or ctx.fail("end with -- and the command that starts the server")
        return rest


@click.command(cls=_ProxyCommand)
@click.argument("mode", type=click.Choice(["init", "recover"]), required=False)
@click.option("--config", metavar="FILE", help="the TOML file; without it `init` prints its draft")
@click.option("--ledger", metavar="LEDGER", help="a path or URL (default: $AMENDS_LEDGER, or FILE with the suffix .db)")
def mcp(mode: str | None, config: str | None, ledger: str | None, command: list[str]) -> int:
    """Give sagas to any MCP server, as a proxy before it.

    End with -- and the command that starts the server, which the proxy talks to over stdio. `init` drafts the config
    from the server's tools. `recover` moves the proxy's unfinished runs once, with no client.
    """
    path = None if config is None else Path(os.path.expanduser(config))  # a client starts us with no shell to do this
    if mode == "init":
        if ledger is not None:
            raise click.UsageError("init takes no --ledger")
        return _init(path, command)
    if path is None:
        raise click.UsageError("give --config FILE; `amends mcp init` drafts one")
    return _run(mode, path, ledger, command)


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
    print_notice(printable(f"Wrote {path}. Give each tool its class there, then have your client start: {start}"))
    return 0


def _run(mode: str | None, path: Path, ledger: str | None, command: list[str]) -> int:
    import asyncio

    from amends.integrations.mcp import config, direct, remote, stdio

    rules = config.load(path)
    server = remote.server_name(rules, path, command)
    ledger = ledger or os.environ.get("AMENDS_LEDGER") or str(path.resolve().with_suffix(".db"))
    orchestrate = partial(Orchestrator, os.path.expanduser(ledger), audit_key=audit_key())
    if mode is None:
        asyncio.run(stdio.serve(rules, server, command, orchestrate))
        return 0
    return print_recovered(asyncio.run(direct.recover(rules, server, command, orchestrate)))
