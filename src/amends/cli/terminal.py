"""How the commands print. Nothing here reads markup, and rich is loaded only when it has something to do."""

import json
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from pydantic import BaseModel

from amends.adapters import printable
from amends.adapters.commands import without_passwords

_STYLES = {
    r"(?m)^\S.*:$|^[A-Z# ]+$": "bold",
    r"\bneeds[_ ]attention\b|This cannot be undone\.": "bold red",
    r"\bwaiting\b": "yellow",
    r"(?m)^ +amends .*": "not bold cyan",
}
_WIDEST = 60  # one long id does not push every row's other cells off the screen


def print_text(text: str) -> None:
    """Print to standard output. Lines are never wrapped, so that a command can be pasted."""
    if not sys.stdout.isatty():
        print(text, flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    styled = Text(text)
    for pattern, style in _STYLES.items():
        styled.highlight_regex(pattern, style)
    Console(soft_wrap=True).print(styled)


def print_notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_error(error: Exception) -> None:
    """Print an error on one line, whatever its text holds."""
    text = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
    hint = " (the command takes that key from AMENDS_AUDIT_KEY, or from --app)" if "audit_key" in text else ""
    print_notice(f"amends: {printable(without_passwords(text))}{hint}")


def counted(count: int, noun: str = "run") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [min(max(map(cell_len, column)), _WIDEST) for column in zip(*lines, strict=True)]
    padded = ((cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)) for row in lines)
    print_text("\n".join("  ".join(cells).rstrip() for cells in padded))


def as_json(model: BaseModel) -> str:
    """Return the model as JSON in ASCII, so that no control character reaches a terminal."""
    return json.dumps(model.model_dump(mode="json"), indent=2)


def print_json_array(models: Iterable[BaseModel]) -> None:
    opening = "["
    for model in models:
        print(opening, textwrap.indent(as_json(model), "  "), sep="\n", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


@contextmanager
def progress(doing: str, *, wanted: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of runs done, and shows it if standard error is a terminal."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task(doing, total=None)
        yield lambda done: display.update(task, description=f"{doing}: {counted(done)}")
