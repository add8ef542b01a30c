"""A call is known by its turn as well as its id, since providers repeat their ids or send none."""

import asyncio
import json
import pickle
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from amends import Orchestrator, compensable, tool_call
from amends.testing import FakeClock
from frameworks.rig import FRAMEWORKS, NO, YES, Call, call

FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.fixture
def door():
    return []


@pytest.fixture
def tools(door, travel):
    @compensable(compensate=lambda: None)
    def lock(on: bool) -> str:
        """Lock or unlock the door."""
        door.append(on)
        return f"change {len(door)}"

    return [lock, *travel.tools]


def lock(on, id="call_0"):
    return Call("lock", {"on": on}, id)


# The OpenAI Agents SDK itself refuses an id that is empty, or is reused within one run.
with_reused_ids = pytest.mark.parametrize("framework", [name for name in FRAMEWORKS if name != "openai-agents"])


@pytest.mark.parametrize("id", ["call_0", ""])
@with_reused_ids
def test_every_turn_may_use_the_same_id(rig, orchestrator, tools, door, id):
    rig.talk(orchestrator.scope(), tools, *(lock(on, id) for on in (True, False, True, True)))

    assert door == [True, False, True, True]


def test_separate_conversations_in_one_scope_may_use_the_same_id(rig, orchestrator, tools, door):
    with orchestrator.scope():
        for on in (True, False, True, True):
            rig.talk(nullcontext(), tools, lock(on))

    assert door == [True, False, True, True]


def test_equal_calls_in_separate_conversations_each_need_their_own_answer(rig, orchestrator, tools, travel):
    with orchestrator.scope(atomic=False) as scope:
        first = rig.talk(nullcontext(), tools, call("payment", "call_0"))
        rig.talk(nullcontext(), tools, after=first, answers={"call_0": YES})
        second = rig.talk(nullcontext(), tools, call("payment", "call_0"))

        again = rig.talk(nullcontext(), tools, after=first, answers={"call_0": YES})
        assert (travel.world.effects, again.told) == ("+payment", {"call_0": "payment-1"})

        chat = rig.talk(nullcontext(), tools, after=second, answers={"call_0": YES})

    assert (travel.world.effects, chat.told) == ("+payment +payment", {"call_0": "payment-2"})
    assert scope.report.status == "completed"


@with_reused_ids
def test_a_rejection_reaches_its_own_turn_and_not_an_earlier_one(rig, orchestrator, tools, travel):
    payment = call("payment", "call_0")

    with orchestrator.scope(atomic=False) as scope:
        first = rig.talk(nullcontext(), tools, payment)
        second = rig.talk(nullcontext(), tools, payment, after=first, answers={"call_0": YES})
        rig.talk(nullcontext(), tools, after=second, answers={"call_0": NO})

    assert (travel.world.effects, scope.report.failed) == ("+payment", ["payment#2"])


@pytest.mark.parametrize("restart", [False, True])
@with_reused_ids
def test_a_pause_between_turns_with_one_id_repeats_and_drops_nothing(rig, travel, tools, door, restart):
    turns = lock(True), lock(False), [lock(True), call("payment", "call_1")]

    with Orchestrator(travel.ledger, tools=tools) as first, Orchestrator(travel.ledger, tools=tools) as second:
        paused = rig.talk(first.scope("trip", replay=False), tools, *turns)
        scope = (second if restart else first).scope("trip", replay=False)
        rig.talk(scope, tools, lock(False), after=paused, answers={"call_1": YES})

    assert (door, travel.world.effects, scope.report.status) == ([True, False, True, False], "+payment", "completed")


@pytest.mark.parametrize("framework", ["langchain", "langgraph"])
def test_equal_calls_with_no_id_in_one_turn_are_made_once_each_across_a_pause(rig, orchestrator, tools, door):
    with orchestrator.scope() as scope:
        paused = rig.talk(nullcontext(), tools, [lock(True, ""), lock(True, ""), call("payment")])
        rig.talk(nullcontext(), tools, after=paused, answers={"payment": YES})

    assert (door, scope.report.status) == ([True, True], "completed")


@pytest.mark.parametrize("mode", ["async"])
@pytest.mark.parametrize("framework", ["langchain", "pydantic-ai"])
def test_sub_agents_may_use_their_parents_ids_and_each_others(rig, orchestrator, tools, door):
    async def clerk(on: bool) -> str:
        """Have the door locked or unlocked twice, by two clerks."""
        for _ in range(2):
            await asyncio.create_task(_ask_sub_agent(rig, tools, lock(on)))
        return "done"

    rig.talk(orchestrator.scope(), [clerk], *(call("clerk", "call_0", on=on) for on in (True, False, True)))

    assert door == [True, True, False, False, True, True]


async def _ask_sub_agent(rig, tools, *turns):
    if rig.framework == "pydantic-ai":
        return await rig.arun(tools, [[turn] for turn in turns], None, {})
    from langchain.agents import create_agent

    from frameworks.with_langchain import PROMPT, scripted

    model = scripted(*([turn] for turn in turns))
    agent = create_agent(model, tools, middleware=[rig.integration.AmendsMiddleware()], checkpointer=False)
    return await agent.ainvoke(PROMPT)


@pytest.mark.parametrize("mode", ["async"])
@pytest.mark.parametrize("framework", ["langchain", "pydantic-ai"])
def test_a_sub_agent_that_starts_again_with_its_tool_repeats_nothing(rig, orchestrator, tools, door, travel):
    async def clerk() -> str:
        """Have the door seen to, then pay."""
        await _ask_sub_agent(rig, tools, lock(True), lock(False), lock(True))
        return await travel.tools[3]()

    with orchestrator.scope() as scope:
        paused = rig.talk(nullcontext(), [clerk], call("clerk", "call_0"))
        rig.talk(nullcontext(), [clerk], after=paused, answers={"call_0": YES})

    assert (door, travel.world.effects, scope.report.status) == ([True, False, True], "+payment", "completed")


@pytest.mark.parametrize("mode", ["sync"])
@pytest.mark.parametrize("framework", ["langchain"])
def test_resumed_sub_agents_of_one_tool_may_use_the_same_id(rig, orchestrator, travel):
    from langchain.agents import create_agent

    from frameworks.with_langchain import PROMPT, scripted

    models = [scripted([call("payment", "call_0")]) for _ in range(2)]

    def clerk() -> str:
        """Have two clerks pay."""
        for model in models:
            create_agent(model, travel.tools, middleware=[rig.integration.AmendsMiddleware()]).invoke(PROMPT)
        return "done"

    with orchestrator.scope() as scope:
        chat = rig.talk(nullcontext(), [clerk], call("clerk", "call_0"))
        for paid in range(2):
            assert travel.world.calls == ["payment"] * paid
            chat = rig.talk(nullcontext(), [clerk], after=chat, answers={"call_0": YES})

    assert (travel.world.effects, scope.report.status) == ("+payment +payment", "completed")


@pytest.mark.parametrize("mode", ["async"])
@pytest.mark.parametrize("framework", ["openai-agents"])
def test_an_agent_used_as_a_tool_may_use_one_id_each_time_across_pauses(rig, travel):
    from agents import Agent, RunState, function_tool
    from agents.testing import ScriptedModel, assistant_message, function_call

    from frameworks.with_openai_agents import PROMPT, Runner, protect, scripted

    turns = [[function_call("payment", {}, call_id="call_0")], [assistant_message("Done.")]] * 3
    clerk = Agent(name="clerk", model=ScriptedModel(turns), tools=protect([function_tool(travel.tools[3])]))
    model = scripted(*([call("clerk", f"outer_{n}", input="Pay.")] for n in range(3)))
    agent = Agent(name="desk", model=model, tools=[clerk.as_tool("clerk", "Pays.")])

    async def send(request):
        with Orchestrator(travel.ledger, tools=travel.tools) as orchestrator:
            async with orchestrator.scope("trip", replay=False) as scope:
                return await Runner.run(agent, request), scope

    async def converse():
        result, scope = await send(PROMPT)
        for paid in range(3):
            assert travel.world.calls == ["payment"] * paid
            state = await RunState.from_string(agent, result.to_state().to_string())
            state.approve(*state.get_interruptions())
            result, scope = await send(state)
        return scope.report.status

    assert (asyncio.run(converse()), travel.world.effects) == ("completed", "+payment +payment +payment")


@pytest.mark.parametrize("framework", ["pydantic-ai"])
def test_a_history_that_has_lost_its_times_can_still_be_answered(rig, orchestrator, travel):
    paused = rig.talk(orchestrator.scope("trip"), travel.tools, call("mail"))
    lost = ("timestamp", "run_id")
    paused.saved = json.dumps([{k: v for k, v in each.items() if k not in lost} for each in json.loads(paused.saved)])

    first, _ = (rig.talk(orchestrator.scope("trip"), travel.tools, after=paused, answers={"mail": YES}) for _ in "12")

    assert (travel.world.effects, first.told) == ("+mail", {"mail": "mail-1"})


@pytest.mark.parametrize("replay", [None, False])
def test_a_scope_that_the_first_release_left_waiting_resumes_with_nothing_repeated(rig, travel, replay):
    shutil.copy(FORMAT_1 / "ledger.sqlite", travel.ledger)
    paused = pickle.loads((FORMAT_1 / "chats.pickle").read_bytes())[rig.framework]

    with Orchestrator(travel.ledger, tools=travel.tools, clock=FakeClock()) as orchestrator:
        for _ in range(2):
            scope = orchestrator.scope(rig.framework, replay=replay)
            chat = rig.talk(scope, travel.tools, after=paused, answers={"call_1": YES})

    assert (travel.world.calls, scope.report.status) == (["payment"], "completed")
    assert chat.told["call_0"].startswith("flight-") and chat.told["call_1"] == "payment-1"


@pytest.mark.parametrize("with_turns", [False, True])
def test_a_loop_with_no_framework_may_use_one_id_in_every_turn(orchestrator, tools, door, with_turns):
    with orchestrator.scope():
        for turn, on in enumerate((True, False, True)):
            for _ in range(2):  # the second is a replay
                with tool_call("call_0", turn=turn if with_turns else None):
                    tools[0](on)

    assert door == [True, False, True]
