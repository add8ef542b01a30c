"""Reads a page of the manual. Run as a script, it plays the page's blocks in order, in the current folder.

Every ```python block is run, in one namespace. A comment on the line before a block changes that:

    <!-- fragment -->      it cannot run alone, and is passed over
    <!-- file: NAME -->    it is saved under that name, for later blocks to import or run
    <!-- run -->           a shell block that is run too
    <!-- output -->        what the block before it prints, where `...` stands for any text within a line

`<!-- needs: PROGRAM -->`, anywhere on a page, says that its blocks start that server.
"""

import io
import re
import subprocess
import sys
import textwrap
import types
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

LACKS_PACKAGE = 77
_BLOCK = re.compile(
    r"^(?: *<!-- (?P<mark>[^\n]*?) -->\s*\n)? *(?P<fence>`{3,})(?P<language>\w*)[^\n]*\n(?P<text>.*?)^ *(?P=fence) *$",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    line: int
    language: str
    mark: str
    text: str

    @property
    def is_played(self):
        return self.mark == "run" or (self.language == "python" and self.mark != "fragment")


def blocks(page):
    return [
        Block(page.count("\n", 0, it.start("text")), it["language"], it["mark"] or "", textwrap.dedent(it["text"]))
        for it in _BLOCK.finditer(page)
    ]


def prose(page):
    return _BLOCK.sub("", page)


def play(path):
    module = sys.modules["page"] = types.ModuleType("page")
    printed = ""
    for block in blocks(path.read_text(encoding="utf-8")):
        where = f"{path}:{block.line}"
        if block.mark.startswith("file: "):
            Path(block.mark.removeprefix("file: ")).write_text(block.text, encoding="utf-8")
        elif block.mark == "output":
            if not re.fullmatch(".*".join(map(re.escape, block.text.split("..."))), printed):
                sys.exit(f"{where} shows other output than this:\n{printed}")
        elif block.mark == "run":
            done = subprocess.run(["bash", "-ec", block.text], stdout=subprocess.PIPE, text=True)
            printed = done.stdout
            if done.returncode:
                sys.exit(f"{where} ended with status {done.returncode}:\n{printed}")
        elif block.is_played:
            with redirect_stdout(io.StringIO()) as out:
                exec(compile("\n" * block.line + block.text, str(path), "exec"), vars(module))
            printed = out.getvalue()


if __name__ == "__main__":
    sys.path[:1] = [str(Path.cwd()), str(Path(__file__).parent.parent)]
    try:
        play(Path(sys.argv[1]))
    except ImportError as error:
        package = (error.name or "amends").partition(".")[0]
        if package in ("amends", "examples") or getattr(sys.modules.get(package), "__file__", None):
            raise
        print(package)
        sys.exit(LACKS_PACKAGE)
