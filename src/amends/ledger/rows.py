"""What the SQL ledgers share: the format number, and the packing of one write's records into one row."""

from collections.abc import Iterable, Sequence

from amends.errors import LedgerError
from amends.ledger.protocol import Record

FORMAT = 2
_SEPARATOR = "\x1e"  # This is ASCII's record separator, which JSON text never holds.


def pack(records: Sequence[Record]) -> tuple[str | None, str | None]:
    """Joins the bodies, and the hashes. A write with no records has no row."""
    if len(records) < 2:
        return records[0] if records else (None, None)
    bodies, hashes = zip(*records, strict=True)
    body = _SEPARATOR.join(bodies)
    if body.count(_SEPARATOR) >= len(bodies):
        raise LedgerError("a record cannot hold the control character U+001E; its body must be JSON text")
    return body, _SEPARATOR.join(hashes)


def unpack(rows: Iterable[Sequence[str]]) -> list[Record]:
    """Splits (body, hash) rows into records. A garbled row gives records that fail their chain, not an error."""
    records: list[Record] = []
    for body, joined in rows:
        hashes = joined.split(_SEPARATOR)
        records += map(Record, body.split(_SEPARATOR, len(hashes) - 1), hashes)
    return records
