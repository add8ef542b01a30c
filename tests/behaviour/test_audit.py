"""The audit log, its hash chain, and pruning."""

import contextlib
import hashlib
import io
import json
import sqlite3
from datetime import UTC, datetime, timedelta

import pytest

from amends import AmendsError, KeyReused, LedgerCorrupt, LedgerError, RunNotFound, SagaFailed
from support.app import RUN
from support.ledgers import on_durable_ledgers, on_sqlite
from support.world import LOST_REPLY, REFUSED, Fault

FIRST, LAST = "(SELECT min(id) FROM events)", "(SELECT max(id) FROM events)"
EDIT = "UPDATE events SET body = replace(body, 'flight-1', 'flight-2')"
TAMPERING = {
    "edited": EDIT,
    "garbled": f"UPDATE events SET body = x'ff00fe' WHERE id = {LAST}",
    "dropped": f"DELETE FROM events WHERE id = {FIRST} + 1",
    "reordered": f"UPDATE events SET id = {LAST} + 1 WHERE id = {FIRST} + 1",
    "cut": f"DELETE FROM events WHERE id = {LAST}",
    "cut and recounted": f"DELETE FROM events WHERE id = {LAST}; UPDATE runs SET seq = seq - 1",
    "head garbled": "UPDATE runs SET head = x'ff00fe'",
    "emptied": "DELETE FROM events",
}


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def test_history_ties_a_compensation_to_its_action_its_approver_and_its_target(app, world):
    flight = {"external_id": lambda result: f"ext-{result}", "undo": {"approval": True}}
    world.script("hotel", REFUSED)
    app.play(world.saga("flight hotel", flight=flight))
    app.approve(app.approvals()[0].id, by="finance", note="within budget")
    app.recover()

    history = app.history(RUN)
    done, undone = (entry for entry in history if (entry.type, entry.step) == ("outcome", "flight"))
    (decided,) = (entry for entry in history if entry.type == "approval_decided")
    assert undone.compensates == done.seq < decided.seq < undone.seq
    assert done.external_id == undone.external_id == app.step("flight").external_id == "ext-flight-1"
    assert [done.key, undone.key] == world.keys("flight") + world.keys("undo flight")
    assert (decided.by, decided.kind) == ("finance", "compensation")
    assert "within budget" in decided.text
    assert [entry.seq for entry in history] == list(range(1, len(history) + 1))
    assert (history[0].type, history[-1].type) == ("started", "finished")


@on_sqlite
@pytest.mark.parametrize("tampering", TAMPERING.values(), ids=TAMPERING)
def test_a_run_that_was_tampered_with_is_found_and_not_acted_on(boot, world, ledger, tampering):
    saga = world.saga("flight hotel", hotel={"approval": True})
    (app := boot()).play(saga)
    app.grant()
    app.verify()
    execute(ledger, tampering)

    for use in (app.verify, lambda: app.verify(RUN), lambda: app.play(saga), lambda: app.undo(RUN, by="ops")):
        with pytest.raises(LedgerCorrupt, match=RUN):
            use()
    assert [report.run_id for report in app.recover()] == [RUN]
    assert world.calls == ["flight"]


@on_sqlite
def test_one_corrupt_run_among_a_hundred_is_reported_and_stops_no_other(boot, world, ledger):
    saga, app = world.saga("flight"), boot()
    for number in range(100):
        app.orchestrator.start(saga, {"item": f"seat {number}."}, run_id=f"trip-{number}")
    execute(ledger, "UPDATE events SET body = replace(body, 'seat 50.', 'seat 1A.')")

    reports = app.recover()
    (corrupt,) = (report for report in reports if report.status != "completed")
    assert (len(reports), len(world.calls), corrupt.run_id) == (100, 99, "trip-50")
    assert "chain" in str(corrupt)
    assert len(app.runs(status="completed", limit=200)) == 99
    assert len(app.runs(limit=200)) == 100
    assert app.approvals() == []


@on_sqlite
@pytest.mark.parametrize("audit_key", [None, "a long and secret key"])
def test_only_an_audit_key_finds_a_chain_that_was_rewritten_whole(boot, world, ledger, audit_key):
    (app := boot(audit_key=audit_key)).play(world.saga("flight"))
    app.verify()
    execute(ledger, EDIT)
    with contextlib.closing(sqlite3.connect(ledger)) as db, db:
        link = RUN
        for position, bodies in db.execute("SELECT id, body FROM events ORDER BY id").fetchall():
            forged, links = [], []
            for event, newline, values in (body.partition("\n") for body in bodies.split("\x1e")):
                if values:
                    event = event.replace(json.loads(event)["values"], hashlib.sha256(values.encode()).hexdigest())
                forged.append(event + newline + values)
                links.append(link := hashlib.sha256(f"{link}\n{event}".encode()).hexdigest())
            row = ("\x1e".join(forged), "\x1e".join(links), position)
            db.execute("UPDATE events SET body = ?, hash = ? WHERE id = ?", row)
        db.execute("UPDATE runs SET head = 'sha256:' || ?", [hashlib.sha256(f"{link}\nhead".encode()).hexdigest()])

    with pytest.raises(LedgerCorrupt) if audit_key else contextlib.nullcontext():
        app.verify()


@pytest.mark.parametrize("wrong", [None, "another key"])
def test_a_keyed_run_is_not_acted_on_without_its_key(boot, world, wrong):
    saga = world.saga("flight")
    boot(audit_key="the key").start(saga, run_id=RUN)
    with pytest.raises(LedgerError, match="audit_key"):
        boot(audit_key=wrong).play(saga)
    assert world.calls == []

    (app := boot(audit_key="the key")).play(saga)
    app.expect("completed", "+flight")


def test_prune_drops_only_old_finished_runs_and_leaves_their_ids_and_keys_taken(app, world, clock):
    paid = world.saga("pay", pay={"idempotency_key": lambda: "order-7"})
    app.play(paid, run_id="old")
    app.play(world.saga("hotel", hotel={"approval": True}), run_id="waiting")
    world.script("car", LOST_REPLY)
    app.play(world.saga("car"), run_id="stuck")
    clock.advance(100)
    cutoff = datetime.fromtimestamp(clock.now(), UTC)
    clock.advance(100)
    app.play(world.saga("flight"), run_id="new")

    assert app.prune(cutoff) == 1
    assert {report.run_id for report in app.runs()} == {"waiting", "stuck", "new"}
    app.verify()
    with pytest.raises(RunNotFound, match="pruned"):
        app.report("old")
    with pytest.raises(AmendsError, match="pruned"):
        app.play(paid, run_id="old")
    with pytest.raises(AmendsError, match="pruned"), app.scope("old"):
        pass
    with pytest.raises(SagaFailed) as caught:
        app.run(paid)
    assert isinstance(caught.value.__cause__, KeyReused)
    assert world.effects == "+pay +car +flight"


@on_sqlite
@pytest.mark.parametrize("edit", [EDIT, ""], ids=["edited", "intact"])
def test_an_export_shows_a_run_that_was_hidden_from_the_listing(boot, world, ledger, edit):
    (app := boot(audit_key="the key")).play(world.saga("flight"))
    app.export(kept := io.StringIO())
    execute(ledger, f"UPDATE runs SET status = 'archived'; {edit}")
    with pytest.raises(LedgerCorrupt, match="hash chain" if edit else "listed as archived"):
        app.verify(against=kept.getvalue().splitlines())


@on_sqlite
def test_an_export_shows_later_that_a_whole_run_was_removed(app, world, ledger):
    app.play(world.saga("flight"))
    app.export(kept := io.StringIO())
    app.undo(RUN, by="ops")
    assert app.verify(against=kept.getvalue().splitlines()) == 1

    execute(ledger, "DELETE FROM events; DELETE FROM runs")
    assert app.verify() == 0
    with pytest.raises(LedgerCorrupt, match=RUN):
        app.verify(against=kept.getvalue().splitlines())


def edit_the_index(ledger, change):
    if not ledger.startswith("postgresql://"):
        return execute(ledger, f"UPDATE runs SET {change}")
    url, _, schema = ledger.partition("?schema=")
    with pytest.importorskip("psycopg").connect(url) as connection:
        return connection.execute(f"UPDATE {schema}.runs SET {change}")


@on_durable_ledgers
@pytest.mark.parametrize(
    "change",
    [
        *(f"status = '{status}'" for status in ("running", "needs_attention", "completed", "archived", "pruned", "")),
        *("saga = 'other'", "saga = NULL", "started_at = 1", "updated_at = 1", "due = NULL", "due = 0"),
        *("notice = NOT notice", "asks = NOT asks"),
    ],
)
def test_verify_finds_an_edit_to_any_column_that_derives_from_events(app, world, ledger, change):
    app.play(world.saga("flight hotel", hotel={"approval": True}))
    assert app.verify() == 1
    edit_the_index(ledger, change)
    with pytest.raises(LedgerCorrupt, match=f"{RUN}.* is listed"):
        app.verify()


def test_a_run_verifies_while_its_call_is_being_made(app, world):
    counts = []
    for name in ("flight", "undo flight"):
        world.script(name, Fault(then=lambda: counts.append(app.orchestrator.verify())))
    world.script("hotel", REFUSED)
    app.play(world.saga("flight hotel"))
    assert counts == [1, 1]


def test_a_listing_goes_on_from_a_run_that_was_pruned_since_the_last_page(app, world, clock):
    for run_id in ("oldest", "pruned", "newest"):
        app.play(world.saga("flight", flight={"approval": run_id != "pruned"}), run_id=run_id)
        clock.advance(10)
    page = app.runs(limit=2)
    assert app.prune(timedelta(0)) == 1

    assert [report.run_id for report in [*page, *app.runs(before=page[-1].run_id)]] == ["newest", "pruned", "oldest"]
    with pytest.raises(RunNotFound, match="no run"):
        app.runs(before="never was")


def test_an_export_holds_the_values_and_an_edit_to_one_is_found(app, world):
    app.play(world.saga("flight"), {"item": "seat 12A\n\x1e大阪"})
    app.export(kept := io.StringIO())
    lines = kept.getvalue().splitlines()
    rewritten = [json.dumps(json.loads(line), sort_keys=True) for line in lines]  # as a log store might keep them
    assert app.verify(against=lines) == app.verify(against=rewritten) == 1
    with pytest.raises(LedgerCorrupt, match="event 1 was edited in the export"):
        app.verify(against=[line.replace("seat 12A", "seat 1A") for line in lines])
