"""What a scope and an integration add to a tool call in each agent framework's own loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from statistics import median

from amends import Orchestrator, compensable
from benchmarks import measure

try:
    import agents
    import pydantic_ai
    from agents.testing import ScriptedModel, assistant_message, function_call
    from langchain.agents import create_agent
    from langchain_core.language_models import FakeMessagesListChatModel
    from langchain_core.messages import AIMessage
    from langsmith import tracing_context
    from pydantic_ai.models.function import FunctionModel
except ModuleNotFoundError as missing:
    measure.unavailable(f"the package `{missing.name}`")

from amends.integrations import langchain, openai_agents
from amends.integrations.pydantic_ai import AmendsCapability

CALLS = 10  # in each conversation, one a turn
Talk = Callable[[], Awaitable[object]]
made: list[int] = []


def act(number: int) -> int:
    """Do nothing."""
    made.append(number)
    return number


async def aact(number: int) -> int:
    """Do nothing."""
    return act(number)


class Scripted(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


def with_langchain(tool: Callable[..., object], joined: bool) -> Talk:
    calls = [{"name": tool.__name__, "args": {"number": n}, "id": f"call-{n}"} for n in range(CALLS)]
    model = Scripted(responses=[*(AIMessage("", tool_calls=[call]) for call in calls), AIMessage("Done.")])
    agent = create_agent(model, [tool], middleware=[langchain.AmendsMiddleware()] if joined else [])
    return partial((langchain.watch(agent) if joined else agent).ainvoke, {"messages": [("user", "Go.")]})


def with_openai_agents(tool: Callable[..., object], joined: bool) -> Talk:
    turns = [[function_call(tool.__name__, {"number": n}, call_id=f"call-{n}")] for n in range(CALLS)]
    model, tools = ScriptedModel([*turns, [assistant_message("Done.")]]), [agents.function_tool(tool)]
    agent = agents.Agent(name="bench", model=model, tools=openai_agents.protect(tools) if joined else tools)
    return partial((openai_agents if joined else agents).Runner.run, agent, "Go.", max_turns=CALLS + 1)


def with_pydantic_ai(tool: Callable[..., object], joined: bool) -> Talk:
    calls = [pydantic_ai.ToolCallPart(tool.__name__, {"number": n}) for n in range(CALLS)]
    turns = iter([*calls, pydantic_ai.TextPart("Done.")])

    async def reply(messages: object, info: object) -> pydantic_ai.ModelResponse:
        return pydantic_ai.ModelResponse([next(turns)])

    capabilities = [AmendsCapability()] if joined else []
    return partial(
        pydantic_ai.Agent(FunctionModel(reply), name="bench", tools=[tool], capabilities=capabilities).run, "Go."
    )


FRAMEWORKS = {"LangChain": with_langchain, "OpenAI Agents": with_openai_agents, "Pydantic AI": with_pydantic_ai}
FUNCTIONS = {"sync": act, "async": aact}


async def seconds_a_call(talk: Talk, orchestrator: Orchestrator | None) -> float:
    """The scope's own way in and out is not counted."""
    made.clear()
    async with orchestrator.scope() if orchestrator else nullcontext() as scope:
        start = time.perf_counter()
        await talk()
        seconds = time.perf_counter() - start
    assert made == list(range(CALLS)), "the agent did not make its calls"
    assert scope is None or len(scope.report.succeeded) == CALLS, "the calls were not recorded"
    return seconds / CALLS


def main() -> None:
    options = measure.options(__doc__)
    agents.set_tracing_disabled(True)
    pydantic_ai.BANNER_ENABLED = False  # showing it starts a check for new versions
    conversations = options.size(8, 1)

    def turn(framework: str, kind: str) -> tuple[float, float]:
        """A call alone, and what is added to it. The two alternate, since their difference is small beside either."""
        build, function = FRAMEWORKS[framework], FUNCTIONS[kind]
        tool = compensable(compensate=lambda: None)(function)
        alone, added = [], []
        for _ in range(conversations):
            alone.append(runner.run(seconds_a_call(build(function, False), None)))
            added.append(runner.run(seconds_a_call(build(tool, True), orchestrator)) - alone[-1])
        return median(alone), median(added)

    with (
        options.folder() as folder,
        Orchestrator(folder / "ours") as orchestrator,
        measure.bare_commits(folder / "bare") as commit,
        tracing_context(enabled=False),
        asyncio.Runner() as runner,
    ):
        turns = {(name, kind): partial(turn, name, kind) for name in FRAMEWORKS for kind in FUNCTIONS}
        turns["bare", ""] = lambda: (2 * measure.seconds_each(commit, options.size(1_000, 2)), 0.0)
        measure.warm_up(turns, options, folder)
        found = {
            key: [*map(median, zip(*rounds, strict=True))]
            for key, rounds in measure.interleaved(turns, options.rounds).items()
        }
    bare, _ = found.pop(("bare", ""))
    measure.table(
        "A tool call through each framework",
        ["call", "a turn without amends", "added", "added, against two bare commits"],
        [
            [f"{name}, {kind} tool", measure.duration(alone), measure.duration(added), measure.ratio(added, bare)]
            for (name, kind), (alone, added) in found.items()
        ],
        f"Two bare commits take {measure.duration(bare)}. Each agent runs async, and makes one call a turn.",
    )


if __name__ == "__main__":
    main()
