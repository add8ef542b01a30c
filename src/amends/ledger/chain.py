"""Turns events into hash-chained records, and verifies the chain when it reads them back."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from amends.core import events as ev
from amends.errors import LedgerCorrupt, LedgerError
from amends.ledger import records as text
from amends.ledger.protocol import Record, Stored


class Chain:
    """A run's hash chain. Each hash covers the one before, starting from the run's id.

    The head seals the last hash, so that a run whose last events were cut off fails the check.
    """

    def __init__(self, audit_key: str | bytes | None = None) -> None:
        self._key = audit_key.encode() if isinstance(audit_key, str) else audit_key
        self._scheme = "sha256" if self._key is None else "hmac-sha256"
        self._seed = os.urandom(32)  # Salts derive from this seed, which is stored nowhere.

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
            chained, values = text.encode(event, self._seed + previous.encode())
            previous = self.link(previous, chained)
            records.append(Record((b"%b\n%b" % (chained, values) if values else chained).decode(), previous))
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
            chained, _, values = body.encode().partition(b"\n")
            if self.link(previous, chained) != digest or not text.values_fit(chained, values):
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
            events = text.decode(record.body.encode() for record in stored.records)
        except text.UnknownEvent as error:
            raise LedgerError(f"{run} has an event that this release cannot read ({error}); upgrade amends") from error
        if not isinstance(events[0], ev.Started):
            raise LedgerCorrupt(f"{run} does not begin with its start")
        return events
