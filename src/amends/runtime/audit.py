"""Walking the whole ledger a page at a time: to verify it, export it, or prune it."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TextIO

from amends.core.agenda import Agenda
from amends.core.verdicts import FINAL, UNFINISHED, status
from amends.errors import InvalidInput, LedgerCorrupt
from amends.ledger.protocol import PRUNED, Ledger, Stored, Summary, can_prune
from amends.runtime.host import Host

Progress = Callable[[int], object] | None  # told how many runs are done so far
_PAGE = 500
_MOST_NAMED = 10


def pages(
    ledger: Ledger, statuses: Collection[str] | None = None, started_before: float | None = None, asking: bool = False
) -> Iterator[list[Summary]]:
    before = None if started_before is None else (started_before, "")
    while page := ledger.runs(statuses=statuses, asking=asking, before=before, limit=_PAGE):
        yield page
        before = (page[-1].started_at, page[-1].run_id)


def _stored_runs(host: Host, run_id: str | None, progress: Progress) -> Iterator[Stored]:
    if run_id is not None:
        yield host.read(run_id)
        return
    host.check_open()
    for count, summary in enumerate((summary for page in pages(host.ledger) for summary in page), 1):
        if (stored := host.ledger.read(summary.run_id)) and stored.summary.status != PRUNED:
            yield stored
        if progress:
            progress(count)


def _check(host: Host, stored: Stored) -> None:
    state = host.state_of(stored)
    listed, found = stored.summary.status, status(Agenda(state))
    if listed != found and (listed not in UNFINISHED or found in FINAL):
        raise LedgerCorrupt(f"run {state.id!r} is listed as {listed}, but its events say {found}")


def verify(host: Host, run_id: str | None, against: Iterable[str] | None, progress: Progress) -> int:
    count = 0
    faults: dict[str, str] = {}  # by run

    def check(run: str, test: Callable[..., None], *arguments: object) -> None:
        try:
            test(host, *arguments)
        except LedgerCorrupt as error:
            faults.setdefault(run, str(error) if len(faults) < _MOST_NAMED else "")

    for stored in _stored_runs(host, run_id, progress):
        check(stored.summary.run_id, _check, stored)
        count += 1
    for exported in _exported_heads(against) if against is not None else ():
        if run_id in (None, exported[0]):
            check(exported[0], _check_against, *exported)
    if faults:
        more = f"; and {len(faults) - _MOST_NAMED:,} more" if len(faults) > _MOST_NAMED else ""
        raise LedgerCorrupt("; ".join(filter(None, faults.values())) + more)
    return count


def export(host: Host, out: TextIO, run_id: str | None, progress: Progress) -> int:
    """A line for each event, exactly as it was hashed, and after each run a line with its head."""
    count = 0
    for stored in _stored_runs(host, run_id, progress):
        host.chain.check(stored)
        summary, records = stored
        run = json.dumps(summary.run_id)
        for seq, (body, digest) in enumerate(records, 1):
            out.write(f'{{"run_id":{run},"seq":{seq},"hash":"{digest}","event":{body}}}\n')
        out.write(f'{{"run_id":{run},"seq":{summary.seq},"hash":"{records[-1].hash}","head":"{summary.head}"}}\n')
        count += 1
    return count


def _exported_heads(lines: Iterable[str]) -> Iterator[tuple[str, int, str, str]]:
    ends_with_head = False
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            run_id, seq, digest = str(fields["run_id"]), int(fields["seq"]), str(fields["hash"])
        except (ValueError, KeyError, TypeError):
            raise InvalidInput(f"line {number} of the export is not one that amends wrote") from None
        if ends_with_head := "head" in fields:
            yield run_id, seq, digest, fields["head"]
    if not ends_with_head:
        raise InvalidInput("the export is empty or cut off: it does not end with a run's head")


def _check_against(host: Host, run_id: str, seq: int, digest: str, head: str) -> None:
    stored = host.ledger.read(run_id)
    if stored is None:
        raise LedgerCorrupt(f"run {run_id!r} is in the export, but has gone from the ledger")
    if stored.summary.status == PRUNED:
        agrees = stored.summary.seq > seq or stored.summary.head == head
    else:
        _check(host, stored)  # the listing may have hidden it, and a stored hash alone vouches for nothing
        agrees = 0 < seq <= len(stored.records) and stored.records[seq - 1].hash == digest
    if not agrees:
        raise LedgerCorrupt(f"run {run_id!r} differs from the export: its first {seq} events were rewritten or cut")


def prune(host: Host, before: float, progress: Progress) -> int:
    """A run that fails its check is evidence, and stays."""
    host.check_open()
    count = 0
    for page in pages(host.ledger, FINAL, before):
        sound = []
        for stored in (host.ledger.read(summary.run_id) for summary in page if can_prune(summary, before)):
            if stored and can_prune(stored.summary, before):
                try:
                    _check(host, stored)
                except LedgerCorrupt:
                    continue
                sound.append(stored.summary)
        count += host.ledger.prune(sound) if sound else 0
        if progress:
            progress(count)
    return count
