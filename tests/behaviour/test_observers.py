"""Observers and logs are told what happens, and cannot change it."""

import logging

from support.app import RUN
from support.ledgers import in_memory, on_sqlite
from support.processes import eventually
from support.steps import HASTY
from support.world import LOST_REPLY, REFUSED, raising


@in_memory
def test_a_record_has_its_fields_as_text_and_as_data(app, world, caplog):
    caplog.set_level(logging.INFO, logger="amends")
    app.play(world.saga("flight"))

    record = next(record for record in caplog.records if record.amends["event"] == "intent")
    assert (record.amends["run_id"], record.amends["step"]) == (RUN, "flight")
    assert record.getMessage().startswith(f"event='intent' run_id='{RUN}' step='flight'")


def test_on_event_sees_the_history_as_it_is_written(boot, world):
    world.script("hotel", REFUSED)
    (app := boot(on_event=(seen := []).append)).play(world.saga("flight hotel"))

    assert seen == app.history(RUN)


def test_observers_that_raise_change_nothing(boot, world):
    told = []

    def observer(news):
        told.append(type(news).__name__)
        raise RuntimeError("the pager is down")

    world.script("hotel", LOST_REPLY)
    (app := boot(on_event=observer, on_attention=observer)).play(world.saga("flight hotel"))

    app.expect("needs_attention", "+flight +hotel -flight")
    assert set(told) == {"Entry", "Report"}


def test_a_person_is_told_again_when_something_new_is_needed(boot, world):
    app = boot(on_attention=(told := []).append)
    world.script("hotel", LOST_REPLY)
    world.script("undo hotel", REFUSED)
    app.play(world.saga("hotel"))
    app.decide("hotel", "happened", result="hotel-1")
    app.recover()

    assert ["retry" in report.todo[0].commands for report in told] == [False, True]


@on_sqlite
def test_logs_carry_ids_and_states_but_no_values(boot, world, caplog, capsys):
    caplog.set_level(logging.DEBUG, logger="amends")
    handlers = list(logging.getLogger().handlers)
    world.script("hotel", raising(lambda: ConnectionError("no room for Mallory")))
    boot().play(world.saga("flight hotel"), {"item": "Mallory"})

    logged = repr([vars(record) for record in caplog.records if record.name.startswith("amends")])
    assert all(word in logged for word in (RUN, "hotel", "unknown"))
    assert not any(value in logged for value in ("Mallory", "flight-1"))
    assert capsys.readouterr().out == ""
    assert logging.getLogger().handlers == handlers


def test_a_person_is_told_of_a_hung_compensation_after_its_action_hung_and_succeeded(boot, world):
    told, world.asynchronous = [], False  # No runner can stop a sync function.
    app = boot(on_attention=lambda report: told.append((world.effects, [todo.reason for todo in report.todo])))
    action, compensation = world.hold("hotel"), world.hold("undo hotel")
    app.play(world.saga("hotel", hotel={**HASTY, "undo": HASTY}))
    assert told == [("", ["running"])]

    action.open()
    eventually(lambda: len(told) > 1)
    assert told == [("", ["running"]), ("+hotel", ["running"])]
    compensation.open()
    eventually(lambda: app.report(RUN).status == "compensated")
    app.expect("compensated", "+hotel -hotel")
