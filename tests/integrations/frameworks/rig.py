"""One way to talk to every framework's agent, so that a scenario is written once."""

import asyncio
import importlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pytest

# Each rig's module, and the package that it needs.
FRAMEWORKS = {
    "langchain": ("with_langchain", "langchain.agents"),
    "langgraph": ("with_langchain", "langchain.agents"),
    "openai-agents": ("with_openai_agents", "agents"),
    "pydantic-ai": ("with_pydantic_ai", "pydantic_ai"),
}
MODES = ("sync", "async", "stream")


class Call(NamedTuple):
    tool: str
    arguments: dict[str, Any]
    id: str


def call(tool, id=None, **arguments):
    return Call(tool, arguments, id or tool)


class Verdict(NamedTuple):
    """A person's answer to one pause."""

    approved: bool
    note: str = "not today"


YES, NO = Verdict(True), Verdict(False)


@dataclass
class Chat:
    told: dict[str, str]  # what the model has read, by call id
    paused: list[str] = field(default_factory=list)  # call ids
    saved: Any = None  # plain data, from which any process can resume


class Rig:
    """A model makes the calls of each of its `turns`, then says that it is done. An exception as a turn is raised."""

    integration: Any

    def __init__(self, framework, mode):
        self.framework, self.mode = framework, mode

    def talk(self, scope, tools, *turns, after=None, answers=None):
        """Runs the agent inside `scope`. `after` is a paused chat, and `answers` are to its calls, by id."""
        script = [[turn] if isinstance(turn, Call) else turn for turn in turns]

        async def inside():
            async with scope:
                return await self.arun(tools, script, after, answers or {})

        if self.mode != "sync":
            return asyncio.run(inside())
        with scope:
            return self.run(tools, script, after, answers or {})

    def run(self, tools, script, after, answers) -> Chat:
        raise NotImplementedError

    async def arun(self, tools, script, after, answers) -> Chat:
        raise NotImplementedError

    def tool(self, function):
        """The framework's own tool object."""
        raise NotImplementedError

    def schema(self, tool):
        """All that a model is shown of a tool."""
        raise NotImplementedError

    def pausing_tool(self):
        """A tool named "confirm", unknown to amends, for which the framework itself pauses."""
        raise NotImplementedError

    def reads(self, message):
        """The text that a model reads when the message is put in its conversation."""
        raise NotImplementedError


def rig_for(framework, mode):
    module, package = FRAMEWORKS[framework]
    pytest.importorskip(package, reason=f"needs {package}: pip install '.[dev]'")
    return importlib.import_module(f"frameworks.{module}").FrameworkRig(framework, mode)
