"""The core imports no extra, and an integration whose extra is missing says how to get it."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
# What only the extras bring, by the name under which it is imported.
PACKAGES = (
    "agents", "httpx", "jinja2", "jmespath", "langchain", "langchain_core", "langgraph", "mcp", "openai",
    "opentelemetry", "psycopg", "pydantic_ai", "requests", "starlette", "temporalio", "uvicorn",
)  # fmt: skip
EXTRAS = {"langchain": "langchain", "openai_agents": "openai-agents", "pydantic_ai": "pydantic-ai"}
WITHOUT_EXTRAS = f"""
import sys
wanted = []

class Absent:
    def find_spec(self, name, path, target=None):
        if name in {PACKAGES}:
            wanted.append(name)
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Absent())
"""


def without_extras(code):
    return subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS + code], capture_output=True, text=True, timeout=100)


def test_importing_amends_looks_for_no_extra():
    done = without_extras("import amends, amends.testing, amends.integrations.http; print(wanted)")

    assert (done.stdout, done.stderr) == ("[]\n", "")


@pytest.mark.parametrize(("module", "extra"), EXTRAS.items())
def test_a_missing_extra_is_reported_with_the_command_that_installs_it(module, extra):
    done = without_extras(f"import amends.integrations.{module}")

    assert extra in PROJECT["optional-dependencies"]
    assert done.stderr.endswith(f"pip install '.[{extra}]'\n")
    assert "MissingExtra" in done.stderr


@pytest.mark.parametrize(
    ("module", "package", "removal"),
    [
        ("langchain", "langchain.agents", "import langgraph._internal._scratchpad as s; del s.PregelScratchpad.resume"),
        ("openai_agents", "agents", "del agents.RunState._find_nested_approval_state"),
        ("pydantic_ai", "pydantic_ai", "del pydantic_ai.RunContext._answered_by"),
    ],
)
def test_a_framework_that_lacks_a_private_name_is_refused_at_import(module, package, removal):
    pytest.importorskip(package, reason=f"needs the {EXTRAS[module]} extra")
    code = f"import {package}; {removal}; import amends.integrations.{module}"

    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)

    assert f"amends[{EXTRAS[module]}] does not support the installed version" in done.stderr
