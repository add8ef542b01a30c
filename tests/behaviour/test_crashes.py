"""A real SIGKILL, then recovery in another process."""

import itertools
import signal

import pytest

from amends import Saga
from support.app import RUN
from support.ledgers import Tapped, on_durable_ledgers
from support.processes import die, exit_code
from support.world import BUSY, KILLED_AFTER, KILLED_BEFORE, REFUSED, World

pytestmark = on_durable_ledgers

FORWARD = "+flight +hotel +car"
AND_BACK = "+flight +hotel -hotel -flight"


def trip(world, safety):
    options = {"lookup": {"lookup": world.lookup}, "idempotent": {"idempotent": True}, None: {}}
    step = {**options[safety], "undo": options[safety]}
    return world.saga("flight hotel car", flight=step, hotel=step, car=step)


def fresh_worlds(runner, folder):
    for number in itertools.count(1):
        world = World(asynchronous=runner == "async")
        world.keep_on_disk(folder / f"world-{number}.jsonl")
        yield number, world


def dying_after(ledger, number):
    return Tapped(ledger, after=lambda commit: commit == number and die())


@pytest.mark.parametrize("direction", ["forward", "back"])
@pytest.mark.parametrize("safety", ["lookup", None])
def test_a_kill_after_any_commit_duplicates_and_orphans_nothing(
    boot, ledger, spawn, runner, tmp_path, safety, direction
):
    whole = FORWARD if direction == "forward" else AND_BACK
    for number, world in fresh_worlds(runner, tmp_path):
        if direction == "back":
            world.always("car", REFUSED)
        saga, run_id = trip(world, safety), f"trip-{number}"

        def doomed(saga=saga, run_id=run_id, number=number):
            boot(dying_after(ledger, number)).play(saga, run_id=run_id)

        if (code := exit_code(spawn(doomed))) == 0:
            break
        assert code == -signal.SIGKILL
        app = boot(sagas=[saga])
        app.recover()
        app.verify(run_id)

        report, effects = app.report(run_id), world.effects.split()
        if report.status == "needs_attention" and safety is None:
            assert len(effects) == len(set(effects))
            standing = {e[1:] for e in effects if e[0] == "+" and f"-{e[1:]}" not in effects}
            assert standing <= set(report.unresolved)
        else:
            assert world.effects == whole
            assert report.status == ("completed" if direction == "forward" else "compensated")
    assert number > 4, "too few kills for every commit to have had one"


@pytest.mark.parametrize("kill", [KILLED_BEFORE, KILLED_AFTER], ids=["before", "after"])
@pytest.mark.parametrize("call", ["flight", "hotel", "undo hotel", "undo flight"])
@pytest.mark.parametrize("safety", ["lookup", "idempotent"])
def test_a_kill_around_any_effect_is_recovered_exactly(boot, world, crash, safety, call, kill):
    saga = trip(world, safety)
    world.always("car", REFUSED)
    world.script(call, kill)
    crash(lambda: boot().play(saga))

    app = boot(sagas=[saga])
    assert [report.run_id for report in app.recover()] == [RUN]
    app.expect("compensated", AND_BACK, compensated="flight hotel", failed="car")
    assert len(set(world.keys(call))) == 1


@pytest.mark.parametrize(("call", "effects"), [("hotel", "+flight +hotel -flight"), ("undo hotel", AND_BACK)])
def test_a_call_cut_by_a_kill_is_never_blindly_repeated(boot, world, crash, call, effects):
    saga = trip(world, None)
    world.always("car", REFUSED)
    world.script(call, KILLED_AFTER)
    crash(lambda: boot().play(saga))

    (app := boot()).play(saga)
    app.expect("needs_attention", effects, unresolved="hotel")
    assert world.calls.count(call) == 1


def test_a_refusal_after_a_kill_leaves_the_step_unknown(boot, world, crash):
    saga = trip(world, "idempotent")
    world.script("hotel", KILLED_AFTER, then=REFUSED)
    crash(lambda: boot().play(saga))

    (app := boot()).play(saga)
    report = app.expect("needs_attention", "+flight +hotel -flight", unresolved="hotel")
    assert report.steps["hotel"].status == "unknown"
    assert world.calls.count("hotel") >= 2


def test_a_call_that_kills_every_worker_runs_out_of_attempts(boot, world, crash):
    saga = world.saga("hotel", hotel={"idempotent": True, "retry": 3})
    world.script("hotel", BUSY, then=KILLED_BEFORE)
    for _ in range(2):
        crash(lambda: boot().play(saga))

    (app := boot()).play(saga)
    app.expect("needs_attention", "", unresolved="hotel")
    assert world.calls == ["hotel"] * 3


def test_a_read_only_step_runs_again_after_a_kill(boot, world, crash):
    saga = world.saga("search flight", search={"compensability": "read_only"})
    world.script("search", KILLED_BEFORE)
    crash(lambda: boot().play(saga))

    (app := boot()).play(saga)
    app.expect("completed", "+search +flight")


def test_settle_counts_from_the_takeover(boot, world, crash, clock):
    saga = world.saga("hotel", hotel={"lookup": world.lookup, "settle": 8})
    world.script("hotel", KILLED_BEFORE)
    crash(lambda: boot().play(saga))
    clock.advance(3600)
    taken_over = clock.now()

    (app := boot()).play(saga)
    app.expect("completed", "+hotel")
    assert clock.now() - taken_over >= 8


def test_parallel_calls_keep_their_own_results_and_keys_across_a_kill(boot, world, crash):
    safe = {"idempotent": True}
    saga = world.saga("a b c", Saga("trip", parallel=True), a=safe, b=safe, c=safe)

    def doomed():
        world.hold("a")
        world.hold("b")
        boot(on_event=lambda entry: entry.type == "outcome" and die()).play(saga)

    crash(doomed)
    gate = world.hold("a")
    app = boot(on_event=lambda e: e.step == "b" and "+b" in world.effects and gate.open())
    app.play(saga)

    report = app.expect("completed", "+c +b +a")
    for name, step in report.steps.items():
        assert (step.result, {step.key}) == (f"{name}-1", set(world.keys(name)))


@pytest.mark.parametrize("need", ["approval", "failed compensation"])
def test_on_attention_fires_again_if_a_kill_cut_it_short(boot, world, crash, need):
    saga = world.saga("flight hotel", hotel={"approval": need == "approval"})
    world.script("hotel", REFUSED)
    world.script("undo flight", REFUSED)
    crash(lambda: boot(on_attention=lambda report: die()).play(saga))

    told = []
    app = boot(sagas=[saga], on_attention=told.append)
    app.recover()
    app.recover()
    assert [report.todo[0].step for report in told] == ["hotel" if need == "approval" else "flight"]


def test_an_approval_is_not_used_twice_after_a_kill(boot, world, crash):
    saga = world.saga("flight ticket", ticket={"compensability": "irreversible"})
    world.script("ticket", KILLED_AFTER)
    crash(lambda: boot(approver=lambda approval: True).play(saga))

    (app := boot()).play(saga)
    app.expect("needs_attention", "+flight +ticket")
    assert app.step("ticket").status == "unknown"


def die_in_scope(app, *tools, **options):
    with app.scope(**options):
        for tool in tools:
            app.call(tool)
        die()


@pytest.mark.parametrize(
    ("atomic", "status", "effects"),
    [(True, "compensated", AND_BACK), (False, "completed", "+flight +hotel")],
)
def test_recovery_ends_a_scope_whose_process_died(boot, world, crash, atomic, status, effects):
    tools = [world.tool("flight"), world.tool("hotel")]
    crash(lambda: die_in_scope(boot(), *tools, atomic=atomic))

    (app := boot(tools=tools)).recover()
    app.expect(status, effects)


def test_a_scope_whose_process_died_can_be_entered_again(boot, world, crash):
    flight, hotel = world.tool("flight"), world.tool("hotel", lookup=world.lookup)
    world.script("hotel", KILLED_AFTER)
    crash(lambda: die_in_scope(boot(), flight, hotel))

    with (app := boot(tools=[flight, hotel])).scope(replay=True):
        assert [app.call(hotel), app.call(flight)] == ["hotel-1", "flight-1"]
        app.call(world.tool("car"))
    app.expect("completed", FORWARD)


def test_recovery_finishes_a_recorded_commit(boot, world, crash):
    tools = [world.tool("flight"), world.tool("mail", defer=True, lookup=world.lookup)]

    def doomed():
        with (app := boot(on_event=lambda entry: entry.type == "committed" and die())).scope():
            for tool in tools:
                app.call(tool)

    crash(doomed)
    assert world.effects == "+flight"
    (app := boot(tools=tools)).recover()
    app.expect("completed", "+flight +mail")


def test_a_scope_whose_tool_is_not_registered_is_left_and_the_tool_is_named(boot, world, crash):
    crash(lambda: die_in_scope(boot(), world.tool("flight")))

    (report,) = boot().recover()
    assert "flight" in " ".join(todo.text for todo in report.todo)
    assert world.effects == "+flight"

    (app := boot(tools=[world.tool("flight")])).recover()
    app.expect("compensated", "+flight -flight")


def test_a_kill_after_any_commit_of_a_scope_leaves_all_or_nothing(boot, ledger, spawn, runner, tmp_path):
    ends = set()
    for number, world in fresh_worlds(runner, tmp_path):
        safe = {"lookup": world.lookup, "undo": {"lookup": world.lookup}}
        tools = [world.tool("mail", defer=True, **safe), world.tool("flight", **safe), world.tool("hotel", **safe)]

        def doomed(tools=tools, number=number):
            with (app := boot(dying_after(ledger, number))).scope(f"chat-{number}"):
                for tool in tools:
                    app.call(tool)

        if (code := exit_code(spawn(doomed))) == 0:
            break
        assert code == -signal.SIGKILL
        (app := boot(tools=tools)).recover()
        ends.add((app.report(f"chat-{number}").status, world.effects))

    assert ends == {
        ("compensated", ""),
        ("compensated", "+flight -flight"),
        ("compensated", AND_BACK),
        ("completed", "+flight +hotel +mail"),
    }


def test_the_report_after_a_kill_advises_a_lookup_and_not_fails_on(boot, world, crash):
    saga = world.saga("hotel")
    world.script("hotel", KILLED_AFTER)
    crash(lambda: boot().play(saga))

    (app := boot()).play(saga)
    (todo,) = app.expect("needs_attention", "+hotel", unresolved="hotel").todo
    assert "lookup=" in todo.text
    assert "fails_on" not in todo.text
    assert "Failed" not in todo.text
