"""The README's snippet runs where amends was installed as a user installs it, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

pytestmark = [
    pytest.mark.skipif(
        os.environ.get("AMENDS_TEST_SERVERS") != "1",
        reason="this installs packages from the index; `make test-all` runs it",
    ),
    pytest.mark.timeout(600),
]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(python, folder):
    run(python, "-m", "pip", "wheel", "-q", "--no-deps", ROOT, cwd=folder)
    (built,) = folder.glob("amends-*.whl")
    return built


def git_url(python, folder):
    """A repository of the files as they are now, committed or not."""
    repository = folder / "repository"
    shutil.copytree(ROOT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    run("git", "init", "-q", cwd=repository)
    run("git", "add", ".", cwd=repository)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Test", cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_first_snippet_runs_once_installed(source, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    programs = tmp_path / "venv" / "bin"
    run(programs / "python", "-m", "pip", "install", "-q", source(programs / "python", tmp_path), cwd=tmp_path)

    snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    printed = run(programs / "python", "-c", snippet, cwd=tmp_path)
    assert "was compensated" in printed
    assert "Seats held: 0" in printed
    assert "compensated" in run(programs / "amends", "runs", "--ledger", "trips.db", cwd=tmp_path)

    (package,) = tmp_path.glob("venv/lib/*/site-packages/amends")
    shipped = {file.relative_to(package) for file in package.rglob("*") if file.suffix != ".pyc" and file.is_file()}
    assert Path("py.typed") in shipped
    assert any(file.suffix == ".html" for file in shipped)
