"""Lost replies, a server that restarts or is away, and other sessions' locks."""

import signal
import threading
from contextlib import closing

import pytest

from amends import LedgerError, Orchestrator
from amends.ledger.postgres import PostgresLedger
from ledgers.proxy import FAULTS, Proxy
from support.app import RUN
from support.postgres import PASSWORD, pgbouncer, postgres
from support.processes import PATIENCE, eventually, in_thread
from support.world import REFUSED, Fault


@pytest.fixture
def proxy(server):
    with closing(Proxy(server)) as proxy:
        yield proxy


@pytest.fixture
def proxied(proxy, schema, request):
    is_silent = "reply never comes" in request.node.name
    with closing(PostgresLedger(proxy.url(schema=schema), timeout=2 if is_silent else 30)) as ledger:
        yield ledger


@pytest.fixture(scope="module")
def own_server():
    """Left to itself, it would acknowledge commits that a crash loses."""
    with postgres(fsync="off", synchronous_commit="off", wal_writer_delay="10s") as server:
        yield server


def test_a_commit_is_one_round_trip(boot, world, proxy, proxied):
    (app := boot(proxied)).run(saga := world.saga("a b c d"))  # which prepares the statements
    proxy.requests.clear()
    app.run(saga)
    assert len(proxy.requests) == 5


@pytest.mark.parametrize(
    ("fault", "commit"), [(fault, n) for fault in FAULTS for n in (1, 2, 3, 4) if n == 2 or "never" not in fault]
)
@pytest.mark.parametrize("flight", [{}, {"idempotency_key": lambda: "order-1"}], ids=["plain", "with a key"])
def test_an_unanswered_commit_is_stored_once_and_the_run_goes_on(boot, world, proxy, proxied, fault, commit, flight):
    world.always("hotel", REFUSED)
    proxy.strike("write", fault, number=commit)
    (app := boot(proxied)).play(world.saga("flight hotel", flight=flight))
    proxy.deliver_overtaken_request()

    assert proxy.struck.is_set()
    app.expect("compensated", "+flight -flight", failed="hotel")
    assert world.calls == ["flight", "hotel", "undo flight"]
    assert app.outcomes() == ["flight action succeeded", "hotel action failed", "flight compensation succeeded"]
    assert proxied.read(RUN).summary.owner is None


def test_a_lost_reply_is_recognised_after_someone_else_has_appended(boot, world, server, schema, proxy, proxied):
    other = boot(server.url(schema=schema))
    proxy.strike("write", "reply lost", meanwhile=lambda: other.undo(RUN, by="ops"))
    (app := boot(proxied)).play(world.saga("flight hotel"))

    app.expect("compensated", "+flight -flight")


def test_an_intent_whose_reply_was_lost_is_not_acted_on_after_a_takeover(
    boot, world, clock, server, schema, proxy, proxied
):
    saga = world.saga("flight hotel", flight={"lookup": world.lookup})
    other = boot(server.url(schema=schema), sagas=[saga])

    def take_over():
        server.execute(f"UPDATE {schema}.runs SET lease_until = 0")
        for _ in range(2):
            other.recover()
            clock.advance(3600)

    proxy.strike("write", "reply lost", meanwhile=take_over)
    with pytest.raises(LedgerError, match="taken over"):
        boot(proxied).play(saga)
    other.expect("completed", "+flight +hotel")


@pytest.mark.parametrize("fault", ["request lost", "reply lost", "request overtaken"])
@pytest.mark.parametrize("function", ["claim", "prune"])
def test_an_unanswered_claim_or_prune_gets_the_true_answer(boot, world, clock, proxy, proxied, function, fault):
    (app := boot(proxied)).start(world.saga("flight"), run_id=RUN)
    proxy.strike(function, fault)
    assert [report.status for report in app.recover()] == ["completed"]
    assert app.prune(clock.now() + 1) == 1
    proxy.deliver_overtaken_request()

    assert proxy.struck.is_set()
    assert (world.effects, app.runs()) == ("+flight", [])


def test_an_unanswered_decision_is_recorded_once(boot, world, proxy, proxied):
    (app := boot(proxied)).play(world.saga("flight", flight={"approval": True}))
    proxy.strike("write", "reply lost")
    app.grant()
    app.recover()

    assert proxy.struck.is_set()
    app.expect("completed", "+flight")


@pytest.mark.parametrize("how", [signal.SIGQUIT, signal.SIGINT], ids=["crash", "shutdown"])
def test_a_run_outlives_a_restart_of_the_server_and_loses_no_intent(boot, world, own_server, schema, how):
    restarts = []

    def restart():
        own_server.stop(how)
        restarts.append(in_thread(own_server.start))

    world.script("hotel", Fault(then=restart))
    (app := boot(own_server.url(schema=schema))).play(world.saga("flight hotel car"))
    restarts[0].result(PATIENCE)
    app.expect("completed", "+flight +hotel +car")


def test_a_run_outlives_a_restart_of_the_pooler_or_of_the_server_behind_it(boot, world, own_server, schema):
    with pgbouncer(own_server) as bouncer:
        world.script("flight", Fault(then=lambda: (bouncer.stop(signal.SIGKILL), bouncer.start())))
        world.script("hotel", Fault(then=lambda: (own_server.stop(), own_server.start())))
        (app := boot(bouncer.url(schema=schema))).play(world.saga("flight hotel car"))
        app.expect("completed", "+flight +hotel +car")


def test_a_server_that_stays_away_stops_the_run_until_it_is_back(boot, world, clock, own_server, schema, caplog):
    saga = world.saga("flight hotel", flight={"lookup": world.lookup})
    world.script("flight", Fault(then=own_server.stop))
    PostgresLedger(own_server.url(schema=schema)).close()
    caplog.set_level("DEBUG")
    caplog.set_level("DEBUG", "psycopg")
    with closing(PostgresLedger(own_server.url(schema=schema), timeout=1)) as ledger:
        app = boot(ledger)
        with pytest.raises(LedgerError, match="Connection refused") as raised:
            app.play(saga)
        own_server.start()
        assert world.calls == ["flight"]

        with closing(PostgresLedger(own_server.url(schema=schema))) as patient:
            own_server.execute(f"UPDATE {schema}.runs SET lease_until = 0")
            clock.advance(3600)
            (app := boot(patient)).play(saga)
            app.expect("completed", "+flight +hotel")
    assert "error connecting" in caplog.text
    assert PASSWORD not in f"{raised.value} {caplog.text}"


@pytest.mark.parametrize("commit", [1, 2])
def test_a_write_that_lands_after_it_was_given_up_on_leaves_a_true_record(boot, world, clock, server, schema, commit):
    saga = world.saga("flight hotel", flight={"lookup": world.lookup}, hotel={"lookup": world.lookup})
    PostgresLedger(server.url(schema=schema)).close()
    with closing(PostgresLedger(server.url(schema=schema), timeout=1)) as ledger, server.connect() as other:

        def lock():
            other.execute(f"BEGIN; LOCK {schema}.events IN EXCLUSIVE MODE")

        lock() if commit == 1 else world.script("flight", Fault(then=lock))
        with pytest.raises(LedgerError, match="no reply"):
            boot(ledger).play(saga)
        other.execute("ROLLBACK")
        assert len(world.calls) == commit - 1
    busy = f"SELECT FROM pg_stat_activity WHERE state = 'active' AND query LIKE 'SELECT \"{schema}%'"
    eventually(lambda: not server.execute(busy))

    server.execute(f"UPDATE {schema}.runs SET lease_until = 0")
    clock.advance(3600)
    (app := boot(server.url(schema=schema))).play(saga)
    app.expect("completed", "+flight +hotel")


def test_a_worker_hears_of_work_again_after_a_restart(world, own_server, schema):
    woken, saga = threading.Event(), world.saga("flight")
    with Orchestrator(own_server.url(schema=schema)) as front:
        stop = front.ledger.watch(woken.set)
        assert woken.wait(PATIENCE)
        own_server.stop()
        woken.clear()
        own_server.start()
        assert woken.wait(PATIENCE)
        woken.clear()
        front.start(saga)
        assert woken.wait(PATIENCE)
        stop()
