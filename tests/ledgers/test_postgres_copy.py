"""`amends copy`."""

import io
from contextlib import closing

import pytest

from amends import KeyReused, LedgerCorrupt, LedgerError, RunMismatch, Saga, SagaFailed, SQLiteLedger
from amends.cli import main
from amends.ledger.postgres import PostgresLedger, copying
from amends.ledger.protocol import Record, Write
from support.app import RUN
from support.postgres import PASSWORD
from support.processes import PATIENCE, in_thread
from support.world import LOST_REPLY, REFUSED


@pytest.fixture
def ledger(tmp_path):
    return str(tmp_path / "ledger.db")


@pytest.fixture
def target(server, schema):
    return server.url(schema=schema)


@pytest.fixture
def copy(ledger, target, capsys):
    def copy(status=0):
        found = main(["copy", ledger, target])
        said = "".join(capsys.readouterr())
        assert (found, PASSWORD in said) == (status, False), said
        return said

    return copy


def exported(app):
    app.export(out := io.StringIO())
    return out.getvalue()


def keyed(world, **options):
    return world.saga("charge", charge={"idempotency_key": lambda item: item, **options})


def test_runs_in_every_state_arrive_to_the_byte_and_go_on(boot, world, target, copy):
    saga, gated = world.saga("flight hotel"), world.saga("car", base=Saga("gated"), car={"approval": True})
    old = boot(audit_key="secret")
    world.script("hotel", REFUSED, LOST_REPLY)
    for run_id in ("compensated", "needs_attention", "completed"):
        assert old.play(saga, {"item": "大阪\0"}, run_id=run_id).status == run_id
    old.play(gated)
    for number in range(120):
        old.start(saga, run_id=f"started-{number}")
    before = exported(old)

    said = copy()
    new = boot(target, audit_key="secret", sagas=[saga, gated])
    assert "Copied 124 runs" in said
    assert "still has 122 unfinished runs" in said
    assert exported(new) == exported(old) == before
    assert new.orchestrator.ledger.runs() == old.orchestrator.ledger.runs()
    new.grant()
    assert [report.status for report in new.recover()] == ["completed"] * 121
    assert new.verify(against=before.splitlines()) == 124


def test_a_copy_has_the_identity_of_its_source(app, world, target, copy):
    app.run(world.saga("flight"))
    copy()
    with closing(PostgresLedger(target)) as store:
        assert store.identity == app.orchestrator.ledger.identity


def test_pruned_ids_and_keys_stay_taken(app, boot, world, clock, target, copy):
    app.run(keyed(world), {"item": "order-1"}, run_id="pruned")
    app.prune(clock.now() + 1)
    app.run(keyed(world), {"item": "order-2"}, run_id="kept")
    assert "Copied 1 run and 1 pruned id" in copy()

    new = boot(target)
    with pytest.raises(RunMismatch, match="pruned"):
        new.run(keyed(world), {"item": "order-3"}, run_id="pruned")
    for item in ("order-1", "order-2"):
        with pytest.raises((KeyReused, SagaFailed), match=item):
            new.run(keyed(world), {"item": item})
    assert world.calls == ["charge"] * 2
    assert "Copied 0 runs" in copy()


def test_copying_again_never_takes_a_run_back(app, boot, world, clock, target, copy):
    saga = world.saga("flight")
    app.start(saga, run_id=RUN)
    copy()
    (new := boot(target, sagas=[saga])).recover()

    assert "1 already there" in copy()
    assert new.recover() == []
    new.expect("completed", "+flight")
    new.prune(clock.now() + 1)
    assert "1 already there" in copy()
    assert new.runs() == []


def test_copying_again_catches_up_with_the_file_and_its_keys(app, boot, world, target, copy):
    world.script("charge", LOST_REPLY)
    app.play(keyed(world), {"item": "order-1"})
    copy()
    app.decide("charge", "did_not_happen")
    app.recover()
    app.run(keyed(world), {"item": "order-1"}, run_id="another")

    assert "Copied 2 runs" in copy()
    assert exported(new := boot(target)) == exported(app)
    assert "another" in str(new.play(keyed(world), {"item": "order-1"}, run_id="third"))


def test_a_run_that_clashes_is_named_and_the_rest_are_copied(app, boot, world, clock, target, copy):
    new, saga = boot(target), keyed(world)
    app.start(saga, {"item": "a"}, run_id="forked")
    copy()
    app.recover()
    new.undo("forked", by="ops")
    app.run(saga, {"item": "b"}, run_id="same id")
    new.run(saga, {"item": "c"}, run_id="same id")
    app.run(saga, {"item": "d"}, run_id="same key")
    new.run(saga, {"item": "d"}, run_id="holder")
    theirs = exported(new)
    app.run(saga, {"item": "e"}, run_id="fine")

    said = copy(status=1)
    assert "Copied 1 run " in said
    assert all(f"run {run_id!r} was not copied" in said for run_id in ("forked", "same id", "same key"))
    assert new.verify(against=theirs.splitlines()) == 4


def test_a_corrupt_run_is_copied_as_it_is(app, boot, world, target, copy):
    for run_id in ("good", "bad"):
        app.run(world.saga("flight"), run_id=run_id)
    summary = app.orchestrator.ledger.read("bad").summary
    app.orchestrator.ledger.write([Write(summary._replace(seq=summary.seq + 1), [Record("\0garbled", "00")])], 0.0)

    assert "Copied 2 runs" in copy()
    new = boot(target)
    assert new.verify("good") == 1
    with pytest.raises(LedgerCorrupt):
        new.verify("bad")


def test_a_file_that_is_being_worked_on_is_refused(boot, world, target, copy):
    gate = world.hold("flight")
    running = in_thread(boot(clock=None).play, world.saga("flight"))
    gate.wait_for_caller()

    assert "is being worked on" in copy(status=1)
    gate.open()
    running.result(PATIENCE)
    assert boot(target).runs() == []


def test_a_file_that_changes_during_the_copy_is_reported(app, world, ledger, target, copy):
    app.run(world.saga("flight"))
    with (
        closing(SQLiteLedger(ledger)) as source,
        closing(PostgresLedger(target)) as store,
        pytest.raises(LedgerError, match="changed during the copy"),
    ):
        copying.copy_ledger(source, store, progress=lambda done: app.run(world.saga("flight")))
    assert "1 already there" in copy()


def test_a_missing_file_creates_nothing_on_either_side(server, schema, tmp_path, copy):
    assert "no such file" in copy(status=1)
    assert list(tmp_path.iterdir()) == server.execute("SELECT FROM pg_namespace WHERE nspname = %s", [schema]) == []
