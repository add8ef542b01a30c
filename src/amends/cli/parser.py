"""Where this command line differs from click's: options may come anywhere, and a misuse gets one line."""

import re
from itertools import pairwise

import click

from amends.adapters import printable
from amends.adapters.commands import without_passwords


class Group(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Read `amends --ledger PATH runs` as `amends runs --ledger PATH`."""
        at = 0
        while at < len(args) and args[at].partition("=")[0] in ("--ledger", "--app", "--json"):
            at += 2 if args[at] in ("--ledger", "--app") else 1
        if args[at:] and args[at] not in (*self.commands, *ctx.help_option_names):
            ctx.fail(f"argument COMMAND: invalid choice: {args[at]!r} (choose from {str([*self.commands])[1:-1]})")
        return super().parse_args(ctx, [*args[at : at + 1], *args[:at], *args[at + 1 :]] or ["--help"])

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Accept options after the arguments that follow `--`, so that a pasted command can be added to."""
        options = {name: each for each in self.get_params(ctx) if isinstance(each, click.Option) for name in each.opts}
        start = args.index("--") if "--" in args else len(args)
        end = start + 1 + sum(isinstance(each, click.Argument) for each in self.params)
        while end < len(args) and args[end].partition("=")[0] not in options:
            end += 1
        words = [*args[:start], *args[end:]]
        for word, value in pairwise([*words, "--help"]):  # `--note $UNSET --dry-run` must not lose the dry run
            if word in options and not options[word].is_flag and value.partition("=")[0] in options:
                ctx.fail(f"argument {word}: expected one argument")
        ctx.ignore_unknown_options = any(re.fullmatch(r"-\d*\.?\d+", word) for word in words)  # an id may be -1
        return super().parse_args(ctx, [*words, *args[start:end]])


def describe_misuse(error: click.UsageError) -> str:
    unknown = re.fullmatch(r"(?s)No such option:? '?(.*?)'?\.?|Got unexpected extra arguments? \((.*)\)", error.message)
    text = f"unrecognized arguments: {unknown[1] or unknown[2]}" if unknown else error.message
    if isinstance(error, click.BadParameter) and (param := error.param):
        name = param.opts[-1] if isinstance(param, click.Option) else param.human_readable_name
        missing = isinstance(error, click.MissingParameter)
        text = f"the following arguments are required: {name}" if missing else f"argument {name}: {text}"
    return (
        f"amends: {printable(without_passwords(text))} (see {error.ctx.command_path if error.ctx else 'amends'} --help)"
    )
