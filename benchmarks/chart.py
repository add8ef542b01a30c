"""Draws the table of `benchmarks.peers` as an SVG, from any Markdown file that holds that table."""

import argparse
from html import escape
from itertools import dropwhile, takewhile
from pathlib import Path

from benchmarks.peers import CONTENDERS, TITLE

PANELS = ("sync", "sync, failing", "async", "async, 64 at once")
WIDTH, LABEL, FIGURE, ROW = 400, 100, 60, 22  # pixels, of one panel
HEIGHT = ROW * (len(CONTENDERS) + 2)
COLOURS = {"amends": "#1a66c2", "bare commits": "#d0d4d9"}


def read(markdown: str) -> dict[str, dict[str, float]]:
    """Return sagas a second, by work and contender."""
    lines = [[cell.strip() for cell in line.strip().strip("|").split("|")] for line in markdown.splitlines()]
    table = list(takewhile(lambda cells: len(cells) > 1, dropwhile(lambda cells: not {*CONTENDERS} <= {*cells}, lines)))
    rows = {cells[0]: dict(zip(table[0], cells, strict=True)) for cells in table[2:]}
    if missing := [work for work in PANELS if work not in rows]:
        raise ValueError(f"it has no table from `python -m benchmarks peers` with the row {missing[0]!r}")
    return {
        work: {name: float(rows[work][name].replace(",", "")) for name in CONTENDERS if rows[work][name]}
        for work in PANELS
    }


def _panel(number: int, work: str, rates: dict[str, float]) -> str:
    scale = (WIDTH - LABEL - FIGURE) / max(rates.values())
    parts = [f'<text x="{LABEL}" y="{ROW - 6}" font-weight="bold">{escape(work)}</text>']
    for row, (name, rate) in enumerate(rates.items(), 1):
        top, length = row * ROW, rate * scale
        parts += [
            f'<text x="{LABEL - 8}" y="{top + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABEL}" y="{top}" width="{length:.1f}" height="17" fill="{COLOURS.get(name, "#868e96")}"/>',
            f'<text x="{LABEL + length + 6:.1f}" y="{top + 13}">{rate:,.0f}</text>',
        ]
    place = f"{number % 2 * WIDTH} {2 * ROW + number // 2 * HEIGHT}"
    return "\n".join([f'<g transform="translate({place})">', *parts, "</g>"])


def draw(rates: dict[str, dict[str, float]]) -> str:
    title = f"{TITLE}: four steps, a durable local store. Longer is faster; each panel has its own scale."
    size = f"{2 * WIDTH} {ROW + (len(rates) + 1) // 2 * HEIGHT + ROW}"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size}" font-family="sans-serif" font-size="13">',
            f"<title>{title}</title>",
            '<rect width="100%" height="100%" fill="white"/>',
            f'<text x="{WIDTH}" y="{ROW + 2}" text-anchor="middle">{title}</text>',
            *(_panel(number, *panel) for number, panel in enumerate(rates.items())),
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default="docs/performance.md", help="default: %(default)s")
    parser.add_argument("--out", type=Path, default="docs/images/speed.svg", help="default: %(default)s")
    given = parser.parse_args()
    try:
        svg = draw(read(given.results.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        parser.error(f"cannot draw {given.results}: {error}")
    given.out.parent.mkdir(parents=True, exist_ok=True)
    given.out.write_text(svg, encoding="utf-8")


if __name__ == "__main__":
    main()
