"""Walking the whole ledger a page at a time: to verify it, export it, or prune it."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from amends.core.scheduler import Scheduler
from amends.core.status import FINAL, UNFINISHED, due, has_pending_approval, status, unnoticed
from amends.define.options import is_plain_text
from amends.errors import InvalidInput, LedgerCorrupt, RunNotFound
from amends.ledger.protocol import PRUNED, Ledger, Record, Stored, Summary, can_prune
from amends.runtime.manager import RunManager

Progress = Callable[[int], object] | None  # It is told how many runs are done so far.
_PAGE = 500
_MOST_NAMED = 10


def pages(
    ledger: Ledger, statuses: Collection[str] | None = None, started_before: float | None = None, asking: bool = False
) -> Iterator[list[Summary]]:
    before = None if started_before is None else (started_before, "")
    while page := ledger.runs(statuses=statuses, asking=asking, before=before, limit=_PAGE):
        yield page
        before = (page[-1].started_at, page[-1].run_id)


def position_of(manager: RunManager, run_id: str) -> tuple[float, str]:
    """Returns where a run stands in the listing, or where it stood until it was pruned."""
    try:
        return manager.read(run_id).summary.started_at, run_id
    except RunNotFound:
        if is_plain_text(str(run_id)) and (pruned := manager.ledger.read(str(run_id))) and pruned.summary.started_at:
            return pruned.summary.started_at, run_id
        raise


def _stored_runs(manager: RunManager, run_id: str | None, progress: Progress) -> Iterator[Stored]:
    """Yields the given run, or else every run that has events, even one that an edit has marked as pruned."""
    if run_id is not None:
        yield manager.read(run_id)
        return
    manager.check_open()
    summaries = (
        summary for statuses in (None, [PRUNED]) for page in pages(manager.ledger, statuses) for summary in page
    )
    for count, summary in enumerate(summaries, 1):
        if (stored := manager.ledger.read(summary.run_id)) and not _is_pruned(stored):
            yield stored
        if progress:
            progress(count)


def _is_pruned(stored: Stored) -> bool:
    return stored.summary.status == PRUNED and not stored.records


def _check(manager: RunManager, stored: Stored) -> None:
    """Checks a run's chain, and each column of its row in the index that derives from its events."""
    state, row = manager.state_of(stored), stored.summary
    scheduler = Scheduler(state)
    derived = row._replace(
        saga=state.start.saga,
        status=status(scheduler),
        started_at=state.start.at,
        updated_at=state.at,
        due=due(scheduler),
        notice=bool(unnoticed(scheduler)),
        asks=has_pending_approval(scheduler),
    )
    if row.owner is not None and (row.due, row.notice) == (0.0, False):  # It stays due in case its owner dies.
        derived = derived._replace(due=0.0, notice=False)
    if row.due is not None and row.status in UNFINISHED and not stored.records[-1].body.startswith('{"format":'):
        # Format 1 scheduled by other rules. The worker that takes this run when it is due writes its row afresh.
        derived = derived._replace(status=row.status, due=row.due, notice=row.notice, asks=row.asks)
    if row.status != derived.status:
        raise LedgerCorrupt(f"run {state.id!r} is listed as {row.status}, but its events say {derived.status}")
    for column, listed, found in zip(Summary._fields, row, derived, strict=True):
        if listed != found:
            raise LedgerCorrupt(f"run {state.id!r} is listed with {column} {listed!r}, but its events say {found!r}")


def verify(manager: RunManager, run_id: str | None, against: Iterable[str] | None, progress: Progress) -> int:
    count = 0
    problems: dict[str, str] = {}  # The key is a run's id.

    def check(run: str, test: Callable[..., None], *arguments: object) -> None:
        try:
            test(manager, *arguments)
        except LedgerCorrupt as error:
            problems.setdefault(run, str(error) if len(problems) < _MOST_NAMED else "")

    for stored in _stored_runs(manager, run_id, progress):
        check(stored.summary.run_id, _check, stored)
        count += 1
    for exported in _exported_runs(against) if against is not None else ():
        if run_id in (None, exported.run_id):
            check(exported.run_id, _check_against, exported)
    if problems:
        more = f"; and {len(problems) - _MOST_NAMED:,} more" if len(problems) > _MOST_NAMED else ""
        raise LedgerCorrupt("; ".join(filter(None, problems.values())) + more)
    return count


def export(manager: RunManager, out: TextIO, run_id: str | None, progress: Progress) -> int:
    """Writes a line for each event, and after each run a line with its head. Returns the number of runs."""
    count = 0
    for stored in _stored_runs(manager, run_id, progress):
        manager.chain.check(stored)
        summary, records = stored
        run = json.dumps(summary.run_id)
        for seq, record in enumerate(records, 1):
            out.write(_line(run, seq, record))
        out.write(f'{{"run_id":{run},"seq":{summary.seq},"hash":"{records[-1].hash}","head":"{summary.head}"}}\n')
        count += 1
    return count


def _line(run: str, seq: int, record: Record) -> str:
    """Formats an event and its values exactly as they were hashed, so that anyone can check them."""
    event, _, values = record.body.partition("\n")
    values = values and f',"values":{values}'
    return f'{{"run_id":{run},"seq":{seq},"hash":"{record.hash}","event":{event}{values}}}\n'


class _Exported(NamedTuple):
    """A run in an export: what its head's line says, and the lines of its events by position."""

    run_id: str
    seq: int
    hash: str
    head: str
    events: dict[int, dict[str, Any]]


def _exported_runs(lines: Iterable[str]) -> Iterator[_Exported]:
    ends_with_head = False
    events: dict[str, dict[int, dict[str, Any]]] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            run_id, seq, digest = str(fields["run_id"]), int(fields["seq"]), str(fields["hash"])
        except (ValueError, KeyError, TypeError):
            raise InvalidInput(f"line {number} of the export is not one that amends wrote") from None
        if ends_with_head := "head" in fields:
            yield _Exported(run_id, seq, digest, fields["head"], events.pop(run_id, {}))
        else:
            events.setdefault(run_id, {})[seq] = fields
    if not ends_with_head:
        raise InvalidInput("the export is empty or cut off: it does not end with a run's head")


def _check_against(manager: RunManager, exported: _Exported) -> None:
    run_id, seq = exported.run_id, exported.seq
    stored = manager.ledger.read(run_id)
    if stored is None:
        raise LedgerCorrupt(f"run {run_id!r} is in the export, but has gone from the ledger")
    if _is_pruned(stored):
        agrees = stored.summary.seq > seq or stored.summary.head == exported.head
    else:
        _check(manager, stored)  # The listing may have hidden this run, and a stored hash alone proves nothing.
        agrees = 0 < seq <= len(stored.records) and stored.records[seq - 1].hash == exported.hash
    if not agrees:
        raise LedgerCorrupt(f"run {run_id!r} differs from the export: its first {seq} events were rewritten or cut")
    for position, record in enumerate(stored.records, 1):
        if line := exported.events.get(position):
            ours = json.loads(_line("null", position, record))
            if any(line[part] != ours[part] for part in ("hash", "event", "values") if part in line and part in ours):
                raise LedgerCorrupt(f"run {run_id!r} is sound, but its event {position} was edited in the export")


def prune(manager: RunManager, before: float, progress: Progress) -> int:
    """Drops the runs that finished before that time. A run that fails its check is evidence, so it stays."""
    manager.check_open()
    count = 0
    for page in pages(manager.ledger, FINAL, before):
        sound = []
        for stored in (manager.ledger.read(summary.run_id) for summary in page if can_prune(summary, before)):
            if stored and can_prune(stored.summary, before):
                try:
                    _check(manager, stored)
                except LedgerCorrupt:
                    continue
                sound.append(stored.summary)
        count += manager.ledger.prune(sound) if sound else 0
        if progress:
            progress(count)
    return count
