"""The manual's examples run and print what it shows, its links lead somewhere, and its reference is whole."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import manual
import pytest

import amends
import amends.testing
from amends.define.options import StepOptions

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def text_of(page):
    return page.read_text(encoding="utf-8")


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def play(page, folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AMENDS_")}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, manual.__file__, page]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=100)


@each_page([page for page in PAGES if any(block.is_played for block in manual.blocks(text_of(page)))])
def test_the_examples_on_a_page_run(page, tmp_path):
    for program in re.findall(r"<!-- needs: (\S+) -->", text_of(page)):
        if os.environ.get("AMENDS_TEST_SERVERS") != "1" or not shutil.which(program):
            pytest.skip(f"this page starts a server: put `{program}` on PATH and set AMENDS_TEST_SERVERS=1")
    done = play(page, tmp_path)
    if done.returncode == manual.LACKS_PACKAGE:
        pytest.skip(f"this page imports {done.stdout.split()[-1]}, from an extra; `make test-all` installs it")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("text", "status", "complaint"),
    [
        ("Text.\n\n```python\nx = 1\n```\n\n- Item\n  ```python\n  assert x == 2\n  ```\n", 1, 'page.md", line 9'),
        ("```python\nprint('a\\nb')\n```\n<!-- output -->\n```text\na...\n```\n", 1, "other output"),
        ("<!-- run -->\n```sh\nfalse\ntrue\n```\n", 1, "status 1"),
        ("```python\nimport amends.no_such_module\n```\n", 1, "ModuleNotFoundError"),
        ("```python\nfrom json import no_such_name\n```\n", 1, "ImportError"),
        ("```python\nimport no_such_package\n```\n", manual.LACKS_PACKAGE, ""),
        ("<!-- fragment -->\n```python\nno_such_name\n```\n", 0, ""),
    ],
    ids=["assertion", "output", "command", "own module", "name", "extra", "fragment"],
)
def test_a_wrong_page_is_caught(text, status, complaint, tmp_path):
    (tmp_path / "page.md").write_text(text)
    done = play(tmp_path / "page.md", tmp_path)
    assert done.returncode == status
    assert complaint in done.stderr


def anchors(page):
    headings = re.findall(r"^#+ +(.*)", manual.prose(text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


@each_page(PAGES)
def test_the_relative_links_on_a_page_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", manual.prose(text_of(page)))
    broken = []
    for link in re.findall(r'(?:\]\(|\b(?:src|href)=")([^)"\s]+)', prose):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
                broken.append(link)
    assert broken == []


def reference(heading=None):
    """The API page, or the part of it under one heading."""
    page = text_of(ROOT / "docs/api.md")
    return page if heading is None else page.partition(f"# {heading}\n")[2].partition("\n## ")[0]


def unnamed(names, text):
    return [name for name in names if not re.search(rf"`(\w+\.)*{name}[`(]", text)]


def written(name, function):
    """As the reference spells it: with defaults, and without annotations or the guard against misuse."""
    given = inspect.signature(function).parameters.values()
    shown = [each.replace(annotation=each.empty) for each in given if each.name not in ("self", "misuse")]
    return f"{name}{inspect.Signature(shown)}"


def members(kind):
    """`call` and `acall` are how a tool reaches the run that it is in."""
    return [name for name in dir(kind) if not name.startswith("_") and name not in ("call", "acall")]


def test_the_reference_has_every_public_name():
    assert unnamed([*amends.__all__, *amends.testing.__all__], reference()) == []


def test_the_reference_has_every_option_and_no_other():
    assert set(re.findall(r"^\| `(\w+)` \|", reference("Options"), re.MULTILINE)) == set(StepOptions.__annotations__)


def test_the_reference_has_every_method_and_attribute():
    with amends.Orchestrator(amends.MemoryLedger()) as orchestrator:
        owners = {
            "Orchestrator": orchestrator,
            "Scope": orchestrator.scope(),
            "Clock": amends.Clock,
            "Ledger": amends.Ledger,
        }
    missing = {name: unnamed(members(owner), reference(f"`{name}`")) for name, owner in owners.items()}
    assert missing == {name: [] for name in owners}


def test_the_reference_has_every_argument_and_default():
    callables = (
        "Saga",
        "Compensation",
        "compensable",
        "current",
        "tool_call",
        "Orchestrator",
        "SQLiteLedger",
        "Transient",
    )
    wanted = [written(name, getattr(amends, name)) for name in callables]
    scope_methods = [name for name in members(amends.Scope) if inspect.isfunction(getattr(amends.Scope, name))]
    wanted += [written("step", amends.Saga.step)]
    wanted += [written(name, getattr(amends.Scope, name)) for name in scope_methods]
    for name, method in inspect.getmembers(amends.Orchestrator, inspect.isfunction):
        is_twin = name.startswith("a") and hasattr(amends.Orchestrator, name[1:])
        if not name.startswith("_"):
            wanted.append(written(name[1:] if is_twin and name != "arun" else name, method))  # `arun` adds on_cancel.
    text = " ".join(reference().replace('"', "'").split())
    assert [signature for signature in wanted if f"`{signature}`" not in text] == []


@pytest.mark.parametrize("name", ["Report", "StepReport", "Todo", "Approval", "Entry", "Proposal"])
def test_the_reference_has_every_field(name):
    fields = [field for field in inspect.get_annotations(getattr(amends, name)) if not field.startswith("_")]
    assert fields
    assert unnamed(fields, reference(f"`{name}`")) == []


def test_the_reference_has_all_that_current_gives():
    with amends.testing.bare():
        names = members(amends.current())
    assert unnamed(names, reference("Inside a call")) == []
