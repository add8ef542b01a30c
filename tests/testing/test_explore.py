"""The explorer finds what is wrong with a saga, and nothing in one that is right."""

import asyncio
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import wraps

import pytest
import tenacity

from amends import Compensation, DefinitionError, Failed, InvalidInput, Saga, Transient, compensable, current
from amends.testing import Case, explore


class Shop:
    """It notes keys, but a repeat under one orders again."""

    def __init__(self, asynchronous=False):
        self.asynchronous = asynchronous
        self.orders = {0: "someone else's"}
        self.made = {}
        self.calls = []

    def order(self, item):
        self.calls.append(f"order {item}")
        number = self.made[current().key] = len(self.calls)
        self.orders[number] = item
        return number

    def cancel(self, result):
        self.calls.append(f"cancel {self.orders.pop(result, None)}")

    def find(self):
        return self.made.get(current().key)

    def observe(self):
        return sorted(self.orders.values())

    def flavoured(self, fn):
        @wraps(fn)
        async def later(*args, **kwargs):
            await asyncio.sleep(0)
            return fn(*args, **kwargs)

        return later if self.asynchronous and fn else fn

    def tool(self, item, *, undo=None, **options):
        def order() -> int:
            return self.order(item)

        if "compensability" not in options:
            options.setdefault("compensate", Compensation(self.flavoured(undo or self.cancel), idempotent=True))
        options["lookup"] = self.flavoured(options.get("lookup", self.find))
        return compensable(name=item, **options)(self.flavoured(order))

    def saga(self, *tools, parallel=False, deadline=None, **options):
        saga = Saga("shopping", parallel=parallel, deadline=deadline)
        for number, tool in enumerate(tools):
            saga = saga.step("abc"[number], tool)
        return Case(saga=saga, observe=self.observe, **options)

    def agent(self, *tools, **options):
        def agent():
            for tool in tools:
                tool()

        async def async_agent():
            for tool in tools:
                await tool()

        return Case(agent=async_agent if self.asynchronous else agent, tools=tools, observe=self.observe, **options)


in_every_form = pytest.mark.parametrize("explore_with", ["saga", "async saga", "agent", "async agent"], indirect=True)


@pytest.fixture(params=["saga", "async agent"])
def explore_with(request):
    """Explores the tools that a function makes for a fresh shop."""

    def explore_with(tools_for, **options):
        def make_case():
            shop = Shop(asynchronous="async" in request.param)
            return (shop.saga if "saga" in request.param else shop.agent)(*tools_for(shop))

        return explore(make_case, **options)

    return explore_with


def shopping(tools_for, **options):
    def make_case():
        shop = Shop()
        return shop.saga(*tools_for(shop), **options)

    return make_case


def kinds(findings):
    return {" ".join(finding.faults[-1].split()[:2]) for finding in findings}


@in_every_form
def test_a_correct_run_is_clean_and_needs_a_person_only_for_a_refused_compensation(explore_with):
    found = explore_with(lambda shop: [shop.tool("a"), shop.tool("b")])
    found.assert_clean()
    assert {each.faults[-1] for each in found.needs_person} == {"refusal of undoing a", "refusal of undoing b"}
    assert found.schedules >= 1 + 6 * 4  # no fault, and six at each of two actions and two compensations


def test_a_compensation_that_does_nothing_is_caught_even_at_the_last_step(explore_with):
    found = explore_with(lambda shop: [shop.tool("a", undo=lambda: None)])
    assert ("undo after completion",) in [problem.faults for problem in found.problems]
    assert {problem.report.status for problem in found.problems} == {"compensated"}


def test_a_compensation_that_hits_the_wrong_target_is_caught(explore_with):
    found = explore_with(lambda shop: [shop.tool("a", undo=lambda: shop.cancel(0)), shop.tool("b")])
    assert "someone else's" in found.problems[0].detail
    assert ("refusal of b",) in [problem.faults for problem in found.problems]


@in_every_form
def test_a_false_idempotent_is_caught(explore_with):
    found = explore_with(lambda shop: [shop.tool("a", lookup=None, idempotent=True)])
    assert {("lost reply of a",), ("late landing of a",)} <= {problem.faults for problem in found.problems}


@pytest.mark.parametrize(
    ("lookup", "faults"),
    [
        (lambda shop: None, ("lost reply of a",)),
        (lambda shop: 7, ("lost request of a",)),
        (lambda shop: shop.find() and 7, ("lost reply of a", "undo after completion")),
    ],
    ids=["finds nothing", "always finds", "finds another"],
)
def test_a_wrong_lookup_is_caught(explore_with, lookup, faults):
    found = explore_with(lambda shop: [shop.tool("a", lookup=lambda: lookup(shop))])
    assert faults in [problem.faults for problem in found.problems]


@pytest.mark.parametrize(
    ("options", "summary", "detail"),
    [
        ({"undo": lambda result: result.id}, "undoing a failed", "AttributeError"),
        ({"lookup": lambda: {}["order"]}, "the lookup for a failed", "KeyError"),
        ({"lookup": lambda: False}, "the lookup for a failed", "only None means no trace"),
    ],
)
def test_code_that_fails_by_itself_is_a_problem_rather_than_a_case_for_a_person(options, summary, detail):
    [first, *_] = explore(shopping(lambda shop: [shop.tool("a", **options)])).problems
    assert summary in first.summary
    assert detail in first.detail


def test_a_refund_that_is_not_idempotent_is_caught():
    def make_case():
        moved = []
        refund = Compensation(lambda: moved.append(-5), idempotent=True)
        return Case(saga=Saga("pay").step("a", lambda: moved.append(5), compensate=refund), observe=lambda: sum(moved))

    found = explore(make_case)
    assert kinds(found.problems) == {"lost reply", "late landing", "crash after"}
    assert all("undoing a" in problem.faults[-1] for problem in found.problems)


def test_a_classifier_that_takes_a_broken_connection_for_a_refusal_is_overruled():
    found = explore(shopping(lambda shop: [shop.tool("a", classify=lambda error: Failed())]))
    found.assert_clean()


def test_a_call_with_no_key_or_lookup_needs_a_person_and_is_no_problem():
    found = explore(shopping(lambda shop: [shop.tool("a", lookup=None)]))
    found.assert_clean()
    assert kinds(found.needs_person[:5]) == {
        "lost request",
        "lost reply",
        "late landing",
        "crash before",
        "crash after",
    }
    assert "crash after a: Check with the service whether a happened" in str(found)


CORRECT = {
    "approval": lambda shop: [shop.tool("a"), shop.tool("b", approval=True)],
    "pivot": lambda shop: [shop.tool("a"), shop.tool("b", compensability="irreversible")],
    "alternative": lambda shop: [shop.tool("a", alternatives=[shop.tool("other")], retry=1, approval=True)],
    "skip": lambda shop: [shop.tool("a", on_failure="skip", retry=1), shop.tool("b")],
    "long waits": lambda shop: [shop.tool("a", settle=3600, timeout=600)],
}


@pytest.mark.parametrize("name", CORRECT)
def test_no_false_alarms(explore_with, name):
    explore_with(CORRECT[name]).assert_clean()


def test_each_approval_is_rejected_and_expires(explore_with):
    def tools(shop):
        return [shop.tool("a", undo=lambda: None), shop.tool("b", approval=True)]

    fees = explore_with(lambda shop: [shop.tool("a", compensate=Compensation(shop.cancel, idempotent=True, cost=5))])
    fees.assert_clean()
    for how in ("rejection", "expiry"):
        assert f"{how} of the approval for undoing a" in [finding.faults[-1] for finding in fees.needs_person]
        [problem] = explore_with(tools, replay=[f"{how} of the approval for b"]).problems
        assert (problem.report.status, problem.report.steps["b"].attempts) == ("compensated", 0)


@pytest.mark.parametrize("last", [{}, {"compensability": "irreversible"}], ids=["undone", "pivot refused"])
def test_an_alternative_s_compensation_is_tried(last):
    def tools(shop):
        return [shop.tool("a", alternatives=[shop.tool("other", undo=lambda: None)]), shop.tool("b", **last)]

    first = explore(shopping(tools)).problems[0]
    assert first.faults == ("refusal of a", "refusal of b" if last else "undo after completion")


def test_an_alternative_s_duplicate_is_caught():
    found = explore(shopping(lambda shop: [shop.tool("a", alternatives=[shop.tool("other", lookup=lambda: None)])]))
    assert ("refusal of a", "lost reply of a via other") in [problem.faults for problem in found.problems]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_parallel_saga_s_calls_overlap_in_the_same_way_every_time(asynchronous):
    def explored():
        shops = []

        def make_case():
            shops.append(shop := Shop(asynchronous))
            return shop.saga(shop.tool("a"), shop.tool("b"), shop.tool("c"), parallel=True, deadline=3600)

        explore(make_case).assert_clean()
        return [shop.calls for shop in shops]

    calls = explored()
    assert ["order b", "order c", "cancel c", "cancel b"] in calls  # a was refused with the others under way
    assert calls == explored()


@pytest.mark.parametrize("way", ["gather", "task group", "threads"])
def test_an_agent_may_call_tools_at_once(way):
    def make_case(**options):
        shop = Shop(asynchronous=way != "threads")
        tools = [shop.tool("a", **options), shop.tool("b")]

        async def in_a_group():
            async with asyncio.TaskGroup() as group:
                for tool in tools:
                    group.create_task(tool())

        async def gathered():
            await asyncio.gather(*(tool() for tool in tools))

        def on_threads(scope):
            with ThreadPoolExecutor() as pool:
                for call in [pool.submit(scope.bind(tool)) for tool in tools]:
                    call.result()

        agent = {"gather": lambda: gathered(), "task group": in_a_group, "threads": on_threads}[way]
        return Case(agent=agent, tools=tools, observe=shop.observe)

    explore(make_case).assert_clean()
    assert "lost reply" in kinds(explore(lambda: make_case(lookup=lambda: None)).problems)


def test_deferred_calls_meet_every_fault():
    def make_case(**options):
        shop = Shop()
        return shop.agent(shop.tool("mail", defer=True, **options), shop.tool("a"))

    explore(make_case).assert_clean()
    found = explore(lambda: make_case(lookup=lambda: None))
    assert kinds(each for each in found.problems if len(each.faults) == 1) == {
        "lost reply",
        "late landing",
        "crash after",
    }


def test_an_agent_that_hides_an_unknown_outcome_and_stops_halfway_is_caught():
    def make_case():
        shop = Shop()
        tools = [shop.tool("a", settle=60), shop.tool("b")]

        def agent():
            with suppress(Exception):
                tools[0](), tools[1]()

        return Case(agent=agent, tools=tools, observe=shop.observe)

    assert ("late landing of a",) in [problem.faults for problem in explore(make_case).problems]


def test_a_tool_that_recovery_would_lack_is_a_problem():
    def make_case():
        shop = Shop()
        a, b = shop.tool("a"), shop.tool("b")
        return Case(agent=lambda: (a(), b()), tools=[a], observe=shop.observe)

    assert "tool 'b' is not registered" in explore(make_case).problems[0].summary


def test_pairs_find_what_takes_two_faults():
    def tools(shop):
        asked = []

        def right_only_once():
            asked.append(current().attempt)
            return shop.find() if len(set(asked)) == 1 else None

        return [shop.tool("a", lookup=right_only_once)]

    explore(shopping(tools)).assert_clean()
    found = explore(shopping(tools), pairs=True)
    assert ("lost request of a", "lost reply of a (try 2)") in [problem.faults for problem in found.problems]


def test_pairs_raise_no_false_alarm():
    explore(shopping(lambda shop: [shop.tool("a", approval=True)]), pairs=True).assert_clean()


def test_the_message_has_the_shortest_schedule_a_diff_and_a_line_that_replays_it():
    make_case = shopping(lambda shop: [shop.tool("a", undo=lambda: None), shop.tool("b")])
    with pytest.raises(AssertionError) as caught:
        explore(make_case).assert_clean()
    message = str(caught.value)
    assert "The shortest:\n  refusal of b: the run is compensated" in message
    assert "\n-[\"someone else's\"]\n+['a', \"someone else's\"]\n" in message
    [line] = re.findall(r"explore\(make_case, replay=.*", message)
    with pytest.raises(AssertionError, match=r"1 of 1 schedules failed\. The shortest:\n  refusal of b"):
        eval(line, {"explore": explore, "make_case": make_case})


def test_both_checks_can_be_replaced():
    def never(found, expected):
        assert found != expected, "so wrong"

    tools = lambda shop: [shop.tool("a", undo=lambda: None, lookup=lambda: None)]  # noqa: E731
    lenient = {"completed": lambda found, expected: set(found) == set(expected), "compensated": lambda *_: True}
    explore(shopping(tools, **lenient)).assert_clean()
    assert "so wrong" in explore(shopping(tools, completed=never)).problems[0].summary
    assert explore(shopping(tools, **{**lenient, "compensated": lambda *_: False})).problems


def test_keys_may_be_part_of_the_state_and_the_state_may_be_live():
    def make_case():
        held = {}

        def hold(client):
            held[current().key] = client

        saga = Saga("hold").step(
            "a", hold, compensate=lambda: held.clear(), idempotent=True, unrecorded=["client"], settle=0
        )
        return Case(saga=saga, observe=lambda: held, context="acme", provide={"client": str.upper})

    explore(make_case).assert_clean()


def test_it_runs_inside_an_async_test_with_an_async_world():
    async def make_case():
        shop = Shop(asynchronous=True)
        return Case(saga=Saga("s").step("a", shop.tool("a")), observe=shop.flavoured(shop.observe))

    async def test():
        explore(make_case).assert_clean()

    asyncio.run(test())


def test_a_run_that_fails_without_any_fault_is_a_problem():
    def make_case():
        shop = Shop()
        return Case(agent=lambda: 1 / 0, tools=[shop.tool("a")], observe=shop.observe)

    with pytest.raises(AssertionError, match=r"(?s)no fault: the run must complete.*ZeroDivisionError"):
        explore(make_case).assert_clean()


def test_retries_without_end_are_a_problem():
    def busy():
        raise Transient("busy")

    forever = Compensation(busy, retry=tenacity.Retrying())
    found = explore(shopping(lambda shop: [shop.tool("a", compensate=forever)]), replay=["undo after completion"])
    assert "no end in sight" in found.problems[0].summary


def test_an_exploration_that_could_show_nothing_is_refused():
    shared = Shop()
    with pytest.raises(DefinitionError, match="new world each time"):
        explore(lambda: shared.saga(shared.tool("a")))
    saga = lambda: Saga("s").step("a", Shop().tool("a"))  # noqa: E731
    with pytest.raises(DefinitionError, match="random ids or times"):
        explore(lambda: Case(saga=saga(), observe=time.perf_counter_ns))
    with pytest.raises(DefinitionError, match="whatever was done"):
        explore(lambda: Case(saga=saga(), observe=list))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Case(observe=list), DefinitionError, "either saga= or agent="),
        (lambda: Case(saga=Saga("s"), observe=[]), DefinitionError, "observe must be a function"),
        (lambda: Case(agent=list, observe=list), DefinitionError, "needs tools="),
        (lambda: explore(Case(saga=Saga("s"), observe=list)), DefinitionError, "a function that returns"),
        (lambda: explore(lambda: None), DefinitionError, "must return a Case"),
        (lambda: explore(shopping(CORRECT["skip"]), replay=["refusal of z"]), InvalidInput, "It passed: a; b"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_an_injected_crash_logs_no_error(explore_with, caplog):
    explore_with(lambda shop: [shop.tool("book"), shop.tool("pen")])
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []
