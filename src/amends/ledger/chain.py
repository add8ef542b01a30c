"""Events to records and back, under a hash chain."""

import hashlib
import hmac
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from amends.core import events as ev
from amends.core.rules import Rules
from amends.errors import LedgerCorrupt, LedgerError
from amends.ledger.protocol import Record, Stored

_WITH_RULES = (ev.Started, ev.StepAdded, ev.GatesAdded)
_MOST_PLANS = 64


@cache
def _events() -> TypeAdapter[ev.Event]:
    return TypeAdapter(ev.AnyEvent)


_to_json: Callable[[Any], Callable[..., bytes]] = cache(lambda kind: TypeAdapter(kind).serializer.to_json)
_plans: dict[int, tuple[object, bytes]] = {}  # by identity; each entry keeps its key's object alive


def _with_rules(event: ev.Event) -> bytes:
    """Rules leave their defaults out. A saga's are the same in all its runs, so they are written out once."""
    if not isinstance(event, ev.Started) or event.steps is None:
        return _to_json(type(event))(event, exclude_defaults=True, warnings="error")
    steps = event.steps
    if (plan := _plans.get(id(steps))) is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[id(steps)] = steps, _to_json(dict[str, Rules])(steps, exclude_defaults=True, warnings="error")
    rest = _to_json(ev.Started)(event, exclude={"steps"}, exclude_none=True, warnings="error")
    return b'%b,"steps":%b}' % (rest[:-1], plan[1])


class Chain:
    """Each hash covers the one before, starting from the run's id. The head seals the last, so a cut tail shows."""

    def __init__(self, audit_key: str | bytes | None = None) -> None:
        self._key = audit_key.encode() if isinstance(audit_key, str) else audit_key
        self._scheme = "sha256" if self._key is None else "hmac-sha256"

    def link(self, previous: str, body: bytes) -> str:
        message = b"%b\n%b" % (previous.encode(), body)
        if self._key is None:
            return hashlib.sha256(message).hexdigest()
        return hmac.digest(self._key, message, "sha256").hex()

    def head(self, last: str) -> str:
        return f"{self._scheme}:{self.link(last, b'head')}"

    def seal(self, previous: str, events: Sequence[ev.Event]) -> list[Record]:
        records = []
        for event in events:
            if isinstance(event, _WITH_RULES):
                body = _with_rules(event)
            else:
                body = _to_json(type(event))(event, exclude_none=True, warnings="error")
            previous = self.link(previous, body)
            records.append(Record(body.decode(), previous))
        return records

    def check(self, stored: Stored) -> None:
        summary, records = stored
        run = f"run {summary.run_id!r}"
        if not summary.head.startswith(self._scheme):
            if self._key is None and summary.head.startswith("hmac"):
                raise LedgerError(f"{run} was written with an audit_key; give the same key to read it")
            raise LedgerCorrupt(f"{run} is not sealed with this audit_key: it was written without one, or rewritten")
        previous = summary.run_id
        for seq, (body, digest) in enumerate(records, 1):
            if self.link(previous, body.encode()) != digest:
                or_key = ", or the audit_key is wrong" if self._key and seq == 1 else ""
                raise LedgerCorrupt(
                    f"{run} fails its hash chain at event {seq}: it was edited, dropped or moved{or_key}"
                )
            previous = digest
        if not records or len(records) != summary.seq or self.head(previous) != summary.head:
            raise LedgerCorrupt(f"{run} does not end at its recorded head: events after {len(records)} are cut off")

    def open(self, stored: Stored) -> list[ev.Event]:
        self.check(stored)
        run = f"run {stored.summary.run_id!r}"
        try:
            events = [_events().validate_json(record.body) for record in stored.records]
        except ValidationError as error:
            raise LedgerError(f"{run} has an event that this release cannot read; upgrade amends") from error
        if not isinstance(events[0], ev.Started):
            raise LedgerCorrupt(f"{run} does not begin with its start")
        if events[0].format > ev.FORMAT_VERSION:
            raise LedgerError(f"{run} is in format {events[0].format}, newer than this release reads; upgrade amends")
        return events
