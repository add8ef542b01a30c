"""The tests that every `Ledger` must pass.

Subclass `LedgerConformance` as `TestSomething` in a pytest module, and give it an `open_ledger` fixture: a function
that opens one store, which is empty when the test begins, as often as it is called.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from amends import Failed, Ledger, Orchestrator, Saga
from amends.adapters import needs_extra
from amends.ledger.protocol import Record, Rejected, Stored, Summary, Write, tombstone

with needs_extra("test"):
    import pytest

T = TypeVar("T")
_HOUR, _MOMENT = 3600.0, 0.001  # One lease outlasts any test, and `_wait_a_moment` outlasts the other.
_KEY, _OTHER_KEY = ("charge", "order-1"), ("refund", "order-1")
_RACERS = 8


def _write(run_id: str, first: int, last: int, *, by: str = "", **fields: Any) -> Write:
    """Returns a write of a run's events `first` to `last`. With an owner, it keeps the lease unless told otherwise."""
    records = [Record(f'{{"seq": {seq}, "by": "{by}"}}', f"hash-{seq}{by}") for seq in range(first, last + 1)]
    lease = fields.pop("lease", _HOUR if fields.get("owner") else None)
    claims, frees = fields.pop("claims", ()), fields.pop("frees", ())
    summary = Summary(run_id, "trip", "running", last, f"head-{last}{by}", 100.0, 100.0 + last)
    return Write(summary._replace(**fields), records, lease, claims, frees)


def _expect(found: object, wanted: object) -> None:
    __tracebackhide__ = True
    if found != wanted:
        raise AssertionError(f"expected {wanted!r:.1000}, found {found!r:.1000}")


def _stores(ledger: Ledger, *writes: Write) -> None:
    __tracebackhide__ = True
    _expect(ledger.write(writes, time.time()), [None] * len(writes))


def _rejects(ledger: Ledger, write: Write, why: Rejected = Rejected()) -> None:  # noqa: B008
    __tracebackhide__ = True
    before = _without_lease_time(ledger.read(write.summary.run_id))
    _expect(ledger.write([write], time.time()), [why])
    _expect(_without_lease_time(ledger.read(write.summary.run_id)), before)


def _without_lease_time(stored: Stored | None) -> tuple[Summary, list[Record]] | None:
    return stored and (stored.summary._replace(lease_until=None), list(stored.records))


def _read(ledger: Ledger, run_id: str) -> Stored:
    if (stored := ledger.read(run_id)) is None:
        raise AssertionError(f"run {run_id!r} is missing")
    return Stored(stored.summary, list(stored.records))


def _claim(ledger: Ledger, run_id: str, owner: str, lease: float = _HOUR, dead_owner: str | None = None) -> bool:
    return ledger.claim(run_id, owner, lease, time.time(), dead_owner=dead_owner)


def _ids(summaries: Sequence[Summary]) -> list[str]:
    return [summary.run_id for summary in summaries]


def _wait_a_moment() -> None:
    time.sleep(30 * _MOMENT)


def _race(ledgers: Sequence[Ledger], racer: Callable[[Ledger, str], T]) -> list[T]:
    line = threading.Barrier(_RACERS)

    def race(number: int) -> T:
        line.wait(60)
        return racer(ledgers[number % len(ledgers)], str(number))

    with ThreadPoolExecutor(_RACERS) as threads:
        return list(threads.map(race, range(_RACERS)))


class LedgerConformance:
    @pytest.fixture
    def ledgers(self, open_ledger: Callable[[], Ledger]) -> Iterator[list[Ledger]]:
        ledgers = [open_ledger(), open_ledger()]
        yield ledgers
        for ledger in ledgers:
            ledger.close()

    @pytest.fixture
    def ledger(self, ledgers: list[Ledger]) -> Ledger:
        return ledgers[0]

    def test_a_new_store_is_empty(self, ledger: Ledger) -> None:
        _expect(isinstance(ledger, Ledger), True)
        _expect((ledger.read("a"), ledger.runs(), ledger.due(time.time(), notices=True)), (None, [], []))
        _expect((ledger.write([], time.time()), ledger.prune([]), _claim(ledger, "a", "one")), ([], 0, False))

    def test_every_handle_has_the_stores_one_identity(self, open_ledger: Callable[[], Ledger]) -> None:
        identity = (ledger := open_ledger()).identity
        _expect(isinstance(identity, str) and identity != "", True)
        _stores(ledger, _write("a", 1, 1))
        _expect(ledger.identity, identity)
        ledger.close()
        _expect((ledger := open_ledger()).identity, identity)
        ledger.close()

    def test_events_are_kept_in_order_and_outlive_the_handle(self, open_ledger: Callable[[], Ledger]) -> None:
        first, second = _write("a", 1, 2), _write("a", 3, 12, status="waiting", due=0.1 + 0.2, notice=True)
        _stores(ledger := open_ledger(), first)
        _stores(ledger, second)
        ledger.close()
        _expect(_read(ledger := open_ledger(), "a"), (second.summary, [*first.records, *second.records]))
        ledger.close()

    def test_text_and_times_come_back_exactly(self, ledger: Ledger) -> None:
        awkward = "'\"\\%s $1 ;--\n\té e\u0301 大阪 🧳 "
        bodies = ['{ "b":1.10,  "a":"\\u0000 \\ud800 \\\\ é 🧳" }', f'"{"x" * 2**21}"']
        summary = Summary(awkward, awkward, "running", 2, "head", 1799999999.1234567, 1e-7, 1799999999.0000002)
        write = Write(summary, [Record(body, f"hash-{seq}") for seq, body in enumerate(bodies)])
        _stores(ledger, write, _write("🧳" * 255, 1, 1, saga="🧳" * 255), _write("a", 1, 1), _write("A", 1, 1))
        _expect(_read(ledger, awkward), (summary, write.records))
        _expect((ledger.runs(saga=awkward), ledger.read(awkward.strip())), ([summary], None))

    def test_a_write_must_follow_the_last_event(self, ledger: Ledger) -> None:
        _rejects(ledger, _write("a", 2, 2))
        _stores(ledger, _write("a", 1, 2))
        for first, last in (1, 1), (1, 3), (2, 3), (4, 4):
            _rejects(ledger, _write("a", first, last, by="other"))

    def test_each_write_of_a_batch_has_its_own_answer(self, ledger: Ledger) -> None:
        writes = [_write("c", 1, 1), _write("a", 2, 2), _write("b", 1, 1)]
        _expect(ledger.write(writes, time.time()), [None, Rejected(), None])
        _expect(_ids(ledger.runs()), ["c", "b"])

    def test_of_two_writes_that_create_one_id_in_one_batch_the_first_wins(self, ledger: Ledger) -> None:
        first, second = _write("a", 1, 1, owner="one"), _write("a", 1, 1, by="two", owner="two")
        _expect(ledger.write([first, second], time.time()), [None, Rejected()])
        _expect(_read(ledger, "a").records, first.records)

    def test_a_run_has_one_owner_until_it_lets_go(self, ledger: Ledger) -> None:
        _stores(ledger, _write("a", 1, 1, owner="one"))
        _expect((_read(ledger, "a").summary.lease_until or 0) > time.time(), True)
        _expect(_claim(ledger, "a", "two"), False)
        _rejects(ledger, _write("a", 2, 2, owner="two"))
        _stores(ledger, _write("a", 2, 2, owner="one", lease=None))
        _expect(_read(ledger, "a").summary[-2:], (None, None))
        _rejects(ledger, _write("a", 3, 3, owner="one"))
        _expect((_claim(ledger, "a", "two"), _claim(ledger, "a", "three")), (True, False))

    def test_a_lease_runs_out_and_the_former_owner_is_fenced(self, ledger: Ledger) -> None:
        _stores(ledger, _write("a", 1, 1, owner="one", lease=_MOMENT))
        _wait_a_moment()
        lapsed = _read(ledger, "a").summary
        _expect((lapsed.owner, (lapsed.lease_until or 0) <= time.time()), ("one", True))
        _expect(_claim(ledger, "a", "two", _MOMENT), True)
        _rejects(ledger, _write("a", 2, 2, owner="one"))
        _rejects(ledger, _write("a", 2, 1, owner="one"))
        ledger.renew([("a", "one")], _HOUR, time.time())
        _wait_a_moment()
        _expect(_claim(ledger, "a", "three"), True)

    def test_a_dead_owners_run_is_taken_at_once(self, ledger: Ledger) -> None:
        _stores(ledger, _write("a", 1, 1, owner="one"))
        _expect([_claim(ledger, "a", "two", dead_owner=dead) for dead in ("other", "one")], [False, True])
        _expect(_read(ledger, "a").summary.owner, "two")

    def test_renewing_or_writing_extends_a_lease(self, ledger: Ledger) -> None:
        _stores(ledger, *(_write(run_id, 1, 1, owner="one", lease=_MOMENT) for run_id in "abcd"))
        ledger.renew([("missing", "one"), ("a", "one")], _HOUR, time.time())
        _stores(ledger, _write("b", 2, 2, owner="one"), _write("c", 2, 1, owner="one"))
        _wait_a_moment()
        _expect([_claim(ledger, run_id, "two") for run_id in "abcd"], [False, False, False, True])

    def test_anyone_may_append_without_touching_the_lease(self, ledger: Ledger) -> None:
        _stores(ledger, _write("a", 1, 1, owner="one"))
        lease = _read(ledger, "a").summary[-2:]
        _stores(ledger, _write("a", 2, 2))
        _expect(_read(ledger, "a").summary[-2:], lease)
        _rejects(ledger, _write("a", 2, 2, by="one", owner="one"))
        _stores(ledger, _write("a", 3, 3, owner="one"))

    def test_a_key_belongs_to_one_run_until_that_run_frees_it(self, ledger: Ledger) -> None:
        _stores(ledger, _write("a", 1, 1, owner="one", claims=[_KEY]))
        _stores(ledger, _write("a", 2, 2, owner="one", claims=[_KEY]))
        _stores(ledger, _write("b", 1, 1, owner="two", frees=[_KEY]))
        _rejects(ledger, _write("b", 2, 2, owner="two", claims=[_OTHER_KEY, _KEY]), Rejected(_KEY, "a"))
        _rejects(ledger, _write("c", 1, 1, owner="three", claims=[_KEY]), Rejected(_KEY, "a"))
        _stores(ledger, _write("c", 1, 1, owner="three", claims=[_OTHER_KEY]))
        _stores(ledger, _write("a", 3, 3, owner="one", frees=[_KEY]))
        _stores(ledger, _write("b", 2, 2, owner="two", claims=[_KEY]))

    def test_a_late_outcome_is_stored_whoever_holds_its_key(self, ledger: Ledger) -> None:
        _stores(ledger, _write("a", 1, 1, owner="one", claims=[_KEY]), _write("b", 1, 1))
        _stores(ledger, _write("b", 2, 2, claims=[_KEY, _OTHER_KEY]))
        for key, holder in (_KEY, "a"), (_OTHER_KEY, "b"):
            _rejects(ledger, _write("c", 1, 1, owner="two", claims=[key]), Rejected(key, holder))

    def test_two_writes_of_one_batch_cannot_share_a_key(self, ledger: Ledger) -> None:
        answers = ledger.write([_write(run_id, 1, 1, owner="one", claims=[_KEY]) for run_id in "ab"], time.time())
        _expect(answers, [None, Rejected(_KEY, "a")] if ledger.read("a") else [Rejected(_KEY, "b"), None])

    def test_runs_are_listed_newest_first_by_filter_and_page(self, ledger: Ledger) -> None:
        _stores(
            ledger,
            _write("old", 1, 1, started_at=1.0, status="completed"),
            *(_write(run_id, 1, 1, started_at=2.0) for run_id in ("a", "é", "B")),
            _write("new", 1, 1, started_at=3.0, status="waiting", saga=None),
        )
        _expect(_ids(ledger.runs()), ["new", "é", "a", "B", "old"])
        _expect(_ids(ledger.runs(limit=2)), ["new", "é"])
        _expect(_ids(ledger.runs(before=(2.0, "é"), limit=2)), ["a", "B"])
        _expect(_ids(ledger.runs(before=(2.0, ""))), ["old"])
        _expect(_ids(ledger.runs(since=2.0, saga="trip")), ["é", "a", "B"])
        _expect(_ids(ledger.runs(statuses=["completed", "waiting", "waiting"])), ["new", "old"])
        _expect((ledger.runs(statuses=[]), ledger.runs(limit=0), ledger.runs(saga="other")), ([], [], []))

    def test_runs_that_ask_are_listed_until_they_no_longer_do(self, ledger: Ledger) -> None:
        _stores(ledger, _write("a", 1, 1, asks=True), _write("b", 1, 1), _write("c", 1, 1, asks=True, status="waiting"))
        _expect(_ids(ledger.runs(asking=True)), ["c", "a"])
        _expect(_ids(ledger.runs(asking=True, statuses=["running"], saga="trip")), ["a"])
        _stores(ledger, _write("a", 2, 2), _write("b", 2, 2, asks=True))
        _expect([(run.run_id, run.asks) for run in ledger.runs(asking=True)], [("c", True), ("b", True)])

    def test_due_lists_what_a_worker_can_move_earliest_first(self, ledger: Ledger) -> None:
        _stores(ledger, _write("a", 1, 1, due=5.0), _write("b", 1, 1, due=0.0, notice=True), _write("c", 1, 1))
        _stores(ledger, _write("d", 1, 1, due=6.0, notice=True), _write("e", 1, 1, notice=True))
        _expect(_ids(ledger.due(5.0)), ["b", "a"])
        _expect(sorted(_ids(ledger.due(5.0, notices=True))), ["a", "b", "d", "e"])
        _stores(ledger, _write("b", 2, 2), _write("c", 2, 2, due=1.0), _write("d", 2, 2), _write("e", 2, 2))
        _expect(_ids(ledger.due(9.0, notices=True)), ["c", "a"])

    def test_pruning_leaves_the_id_and_the_keys_taken(self, ledger: Ledger) -> None:
        _stores(ledger, _write("a", 1, 2, status="completed", claims=[_KEY]))
        runs = ledger.runs()
        _expect((ledger.prune(runs), ledger.prune(runs)), (1, 0))
        started_at = _read(ledger, "a").summary.started_at and runs[0].started_at  # A ledger need not keep it.
        _expect(_read(ledger, "a"), (tombstone("a", 2, "head-2", started_at).summary, []))
        _expect((ledger.runs(), _claim(ledger, "a", "one")), ([], False))
        _rejects(ledger, _write("a", 1, 1))
        _rejects(ledger, _write("a", 3, 3))
        _rejects(ledger, _write("b", 1, 1, owner="one", claims=[_KEY]), Rejected(_KEY, "a"))

    def test_a_run_that_changed_since_it_was_chosen_is_not_pruned(self, ledger: Ledger) -> None:
        _stores(ledger, _write("a", 1, 1, status="completed"), _write("b", 1, 1, status="completed"))
        chosen = ledger.runs()
        _stores(ledger, _write("a", 2, 2))
        _expect((_claim(ledger, "b", "one"), ledger.prune(chosen)), (True, 0))
        _expect([len(_read(ledger, run_id).records) for run_id in "ab"], [2, 1])

    def test_of_racing_writers_one_wins(self, ledgers: list[Ledger]) -> None:
        for seq in range(1, 6):
            answers = _race(ledgers, lambda one, by, seq=seq: one.write([_write("a", seq, seq, by=by)], time.time()))  # type: ignore[misc]
            _expect(answers.count([None]), 1)
            _expect(_read(ledgers[0], "a").records[seq - 1 :], _write("a", seq, seq, by=f"{answers.index([None])}")[1])

    def test_of_racing_claimants_one_wins(self, ledgers: list[Ledger]) -> None:
        _stores(ledgers[0], _write("a", 1, 1))
        answers = _race(ledgers, lambda ledger, owner: _claim(ledger, "a", owner))
        _expect(answers.count(True), 1)
        _expect(_read(ledgers[0], "a").summary.owner, str(answers.index(True)))

    def test_of_runs_racing_for_keys_one_wins(self, ledgers: list[Ledger]) -> None:
        def take(ledger: Ledger, name: str) -> list[Rejected | None]:
            keys = sorted([_KEY, _OTHER_KEY], reverse=int(name) < _RACERS / 2)
            return ledger.write([_write(name, 1, 1, owner=name, claims=keys)], time.time())

        _expect((_race(ledgers, take).count([None]), len(ledgers[0].runs())), (1, 1))

    def test_a_reader_sees_each_write_whole_or_not_at_all(self, ledgers: list[Ledger]) -> None:
        def append_and_read(ledger: Ledger, by: str) -> None:
            for _ in range(10):
                summary, records = _read(ledger, "a")
                _expect(len(records), summary.seq)
                ledger.write([_write("a", summary.seq + 1, summary.seq + 3, by=by)], time.time())

        _stores(ledgers[0], _write("a", 1, 1))
        _race(ledgers, append_and_read)

    def test_a_watcher_that_has_stopped_is_not_woken(self, ledgers: list[Ledger]) -> None:
        woken = threading.Event()
        ledgers[0].watch(woken.set)()
        _wait_a_moment()
        woken.clear()
        _stores(ledgers[1], _write("a", 1, 1, due=0.0))
        _wait_a_moment()
        _expect(woken.is_set(), False)

    def test_a_saga_begun_on_one_handle_turns_back_on_another(self, ledgers: list[Ledger]) -> None:
        cancelled: list[str] = []

        def book(city: str) -> str:
            return city

        def cancel(result: str) -> None:
            cancelled.append(result)

        def pay() -> None:
            raise Failed("declined\0")

        saga = Saga("trip").step("book", book, compensate=cancel).step("pay", pay, compensability="read_only")
        with Orchestrator(ledgers[0]) as front, Orchestrator(ledgers[1], sagas=[saga]) as worker:
            run_id = front.start(saga, {"city": "大阪\0"})
            worker.recover()
            _expect((front.report(run_id).status, cancelled, front.verify()), ("compensated", ["大阪\0"], 1))
