"""The example agents and the benchmark run with no key, and nothing in them looks for the network."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
EXAMPLES = {"langchain_agent": "langchain", "openai_agent": "agents", "pydantic_agent": "pydantic_ai"}
OFFLINE = """
import os, runpy, sys

def guard(event, details):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print("tried the network:", details, file=sys.stderr, flush=True)
        os._exit(3)

sys.addaudithook(guard)
sys.argv.pop(0)
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def run_offline(needs, *arguments):
    if missing := [package for package in needs if not find_spec(package)]:
        pytest.skip(f"needs {', '.join(missing)}: pip install '.[dev]'")
    # Pydantic AI keeps quiet under CI and pytest, which a user's terminal is not.
    environment = {name: value for name, value in os.environ.items() if name not in ("CI", "PYTEST_VERSION")}
    command = [sys.executable, "-c", OFFLINE, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=110)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(("example", "package"), EXAMPLES.items())
def test_an_example_agent_is_turned_back(example, package):
    output = run_offline([package], f"examples.agents.{example}")

    assert "Undone:\n  - book_flight\n" in output
    assert output.endswith("Bookings that stand: []\n")


def test_the_benchmark_has_a_row_for_each_framework(tmp_path):
    output = run_offline(EXAMPLES.values(), "benchmarks.framework_calls", "--quick", "--dir", tmp_path)

    assert all(f"| {name}" in output for name in ("LangChain", "OpenAI Agents", "Pydantic AI"))
    assert list(tmp_path.iterdir()) == []
