"""The `Ledger` protocol, as calls of the functions in functions.sql."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import psycopg
from pydantic_core import to_json

from amends.errors import LedgerError
from amends.ledger.postgres.address import parse
from amends.ledger.postgres.database import Database
from amends.ledger.postgres.listener import Listener
from amends.ledger.postgres.schema import prepare
from amends.ledger.protocol import PRUNED, Rejected, Stored, Summary, Write
from amends.ledger.rows import FORMAT, pack, unpack

Key = tuple[str, str]
_BATCH_CHARACTERS = 16 * 2**20  # This is far below the 256 MiB that one jsonb value can hold.
_WRITE_FIELDS = (*Summary._fields[:-1], "base", "body", "hash", "lease")


class PostgresLedger:
    """A ledger in one schema of a PostgreSQL database.

    `url` is libpq's, plus an optional `schema=` (default: amends). With `create=False` the ledger must exist. `timeout`
    is how long to wait for a reply, and then how long to keep trying to reach the server.
    """

    def __init__(self, url: str, *, create: bool = True, timeout: float = 30) -> None:
        if not 0 < timeout < float("inf"):
            raise LedgerError(f"a ledger's timeout must be a number of seconds above 0, not {timeout!r}")
        address = parse(url)
        self.location = address.location
        self._channel, self._schema = address.schema, f'"{address.schema}"'
        # Only the server can tell when a lease has run out, so it reports an expired lease as no lease.
        lease_until = f"CASE WHEN lease_until > {self._schema}.clock_{FORMAT}() THEN lease_until END"
        self._summary = ", ".join([*(f"runs.{name}" for name in Summary._fields[:-1]), lease_until])
        self._one = f"SELECT {self._schema}.write_{FORMAT}({', '.join(f'${number}' for number in range(1, 17))})"
        self._all = f"SELECT * FROM {self._schema}.write_all_{FORMAT}($1, $2, $3)"
        self._database = Database(address, timeout)
        try:
            with self._database.connect() as connection:
                self.identity = prepare(connection, address, create)
        except psycopg.Error as error:
            raise self._database.trouble(error) from error

    def write(self, writes: Sequence[Write], now: float) -> list[Rejected | None]:
        if len(writes) == 1 and not (writes[0].claims or writes[0].frees):
            return [self._write_one(writes[0])]
        answers: list[Rejected | None] = [None] * len(writes)
        for items, keys in _batches(writes, _to_append):
            values = (items, _json(list(keys)))
            refusals = self._database.ask(self._all, (*values, False), again=(*values, True), prepare=True)
            for number, verdict in refusals:
                answers[number] = self._rejection(writes[number], verdict, keys)
        return answers

    def _write_one(self, write: Write) -> Rejected | None:
        """Stores a single write. Plain parameters cost the server less than a batch in JSON."""
        values = _values(write)
        [(verdict,)] = self._database.ask(self._one, (*values, False), again=(*values, True), prepare=True)
        return None if verdict is None else self._rejection(write, verdict, {})

    def _rejection(self, write: Write, verdict: str, keys: Mapping[str, Key]) -> Rejected:
        if verdict == "stored, then taken over":  # Neither answer would be true, and the write's call must not be made.
            raise LedgerError(f"run {write.summary.run_id!r} was taken over while {self.location} could not be reached")
        if verdict == "moved on":
            return Rejected()
        digest, _, holder = verdict.partition(" ")
        return Rejected(keys[digest], holder)

    def read(self, run_id: str) -> Stored | None:
        query = (
            f"SELECT {self._summary}, body, hash FROM {self._schema}.runs"
            f" LEFT JOIN {self._schema}.events USING (run_id) WHERE run_id = $1 ORDER BY events.seq"
        )
        if not (rows := _can_be_stored(run_id) and self._database.ask(query, [run_id], prepare=True)):
            return None
        return Stored(Summary._make(rows[0][:-2]), unpack(row[-2:] for row in rows if row[-1] is not None))

    def runs(
        self,
        *,
        statuses: Collection[str] | None = None,
        saga: str | None = None,
        asking: bool = False,
        since: float | None = None,
        before: tuple[float, str] | None = None,
        limit: int | None = None,
    ) -> list[Summary]:
        if not _can_be_stored(saga or ""):
            return []
        # The query reads one index range for each status, so that no filter scans past what it returns.
        has_events = ""
        if PRUNED in (statuses or ()):  # A run that has that status but still has events is not pruned.
            has_events = f"AND EXISTS (SELECT FROM {self._schema}.events WHERE run_id = runs.run_id)"
        order = "ORDER BY started_at DESC, run_id DESC LIMIT $6"
        query = f"""
            WITH RECURSIVE present (name) AS (
                SELECT min(status) FROM {self._schema}.runs UNION ALL
                SELECT (SELECT min(status) FROM {self._schema}.runs WHERE status > name) FROM present WHERE name NOTNULL
            )
            SELECT {self._summary} FROM unnest(
                coalesce($1::text[], ARRAY(SELECT name FROM present WHERE name <> '{PRUNED}'))
            ) AS wanted, LATERAL (
                SELECT * FROM {self._schema}.runs WHERE status = wanted {"AND asks" if asking else ""} {has_events}
                AND ($2::text IS NULL OR saga = $2)
                AND ($3::float8 IS NULL OR started_at >= $3)
                AND ($4::float8 IS NULL OR (started_at, run_id) < ($4, $5::text))
                {order}
            ) AS runs {order}"""
        wanted = None if statuses is None else list(set(statuses))
        return self._select(query, wanted, saga, since, *(before or (None, None)), limit)

    def due(self, by: float, *, notices: bool = False) -> list[Summary]:
        query = f"SELECT {self._summary} FROM {self._schema}.runs WHERE due <= $1::float8 OR notice AND $2"
        return self._select(f"{query} ORDER BY due, started_at, run_id", by, notices)

    def claim(self, run_id: str, owner: str, lease: float, now: float, *, dead_owner: str | None = None) -> bool:
        query, values = f"SELECT {self._schema}.claim_{FORMAT}($1, $2, $3, $4, $5)", (run_id, owner, lease, dead_owner)
        return bool(self._database.ask(query, (*values, False), again=(*values, True))[0][0])

    def renew(self, held: Sequence[tuple[str, str]], lease: float, now: float) -> None:
        self._database.ask(f"SELECT {self._schema}.renew_{FORMAT}($1, $2)", (_json(sorted(held)), lease))

    def prune(self, runs: Sequence[Summary]) -> int:
        query, chosen = (
            f"SELECT {self._schema}.prune_{FORMAT}($1, $2)",
            _json(sorted({(run.run_id, run.seq) for run in runs})),
        )
        return int(self._database.ask(query, (chosen, False), again=(chosen, True))[0][0])

    def watch(self, wake: Callable[[], None]) -> Callable[[], None]:
        return Listener(self._database, self._channel, wake).stop

    def close(self) -> None:
        self._database.close()

    def adopt_identity(self, identity: str) -> None:
        """Takes on an identity, for `amends copy`. A ledger with runs keeps its own, as their keys derive from it."""
        query = (
            f"UPDATE {self._schema}.amends_format SET identity = $1 WHERE NOT EXISTS (SELECT FROM {self._schema}.runs)"
            f" RETURNING {self._schema}.make_durable_{FORMAT}()"
        )
        if self._database.ask(query, [identity]):
            self.identity = identity

    def adopt(self, runs: Sequence[Stored], keys: Mapping[str, Sequence[Key]]) -> dict[str, str]:
        """Stores runs for `amends copy`, and returns "copied", "present", "differs" or "key taken" for each run id."""
        writes = [Write(summary, records, claims=keys.get(summary.run_id, ())) for summary, records in runs]
        query = f"SELECT * FROM {self._schema}.adopt_{FORMAT}($1, $2)"
        return {
            run_id: verdict
            for items, digests in _batches(writes, _to_adopt)
            for run_id, verdict in self._database.ask(query, (items, _json(list(digests))))
        }

    def _select(self, query: str, *values: object) -> list[Summary]:
        return [Summary._make(row) for row in self._database.ask(query, values)]


def _batches(
    writes: Sequence[Write], fields: Callable[[Write], dict[str, Any]]
) -> Iterator[tuple[str, dict[str, Key]]]:
    """Yields batches of writes as JSON, in the order in which runs are locked, with their keys by digest."""
    items: list[dict[str, Any]] = []
    keys: dict[str, Key] = {}
    size = 0
    for number, write in sorted(enumerate(writes), key=lambda numbered: numbered[1].summary.run_id):
        if size > _BATCH_CHARACTERS:
            yield _json(items), keys
            items, keys, size = [], {}, 0
        item = fields(write)
        item["number"] = number
        if write.claims or write.frees:
            claims, frees = _by_digest(write.claims), _by_digest(write.frees)
            item["claims"], item["frees"] = list(claims), list(frees)
            keys |= claims | frees
        items.append(item)
        size += sum(len(record.body) for record in write.records)
    if items:
        yield _json(items), keys


def _values(write: Write) -> tuple[Any, ...]:
    """Returns a write as the arguments of the SQL function `write`."""
    summary, records = write.summary, write.records
    return (*summary[:-1], summary.seq - len(records), *pack(records), None if summary.owner is None else write.lease)


def _to_append(write: Write) -> dict[str, Any]:
    return dict(zip(_WRITE_FIELDS, _values(write), strict=True))


def _to_adopt(write: Write) -> dict[str, Any]:
    return {"summary": write.summary._asdict(), "records": write.records}


def _by_digest(keys: Sequence[Key]) -> dict[str, Key]:
    return {hashlib.sha256(json.dumps(key).encode()).hexdigest(): key for key in keys}


def _json(value: object) -> str:
    return to_json(value, inf_nan_mode="strings").decode()


def _can_be_stored(text: str) -> bool:
    """Whether text has no NUL or lone surrogate, which PostgreSQL refuses.

    In an event they are escaped, and no id or name has them.
    """
    return not any(character == "\0" or "\ud800" <= character <= "\udfff" for character in text)
