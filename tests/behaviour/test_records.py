"""A record keeps the user's values apart from its chained event, and a reader refuses what it does not know."""

import contextlib
import hashlib
import json
import sqlite3

import pytest

from amends import Compensation, Failed, LedgerCorrupt, LedgerError, Saga
from support.app import RUN, sync_only
from support.ledgers import on_sqlite

pytestmark = [sync_only, on_sqlite]

BETWEEN_RECORDS = "\x1e"
VALUES = ("my-input", "my-context", "my-key", "my-target", "my-snapshot", "my-result", "my-id", "my-error", "my-note")


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def records(ledger):
    """Returns each record as its chained line and its line of values, which may be empty."""
    with contextlib.closing(sqlite3.connect(ledger)) as db:
        rows = db.execute("SELECT body FROM events ORDER BY id").fetchall()
    return [record.partition("\n")[::2] for (row,) in rows for record in row.split(BETWEEN_RECORDS)]


def rewrite(ledger, edit):
    """Replaces each record's two lines with what `edit` makes of them, and chains the run afresh."""
    with contextlib.closing(sqlite3.connect(ledger)) as db, db:
        link = RUN
        for position, row in db.execute("SELECT id, body FROM events ORDER BY id").fetchall():
            bodies, links = [], []
            for record in row.split(BETWEEN_RECORDS):
                chained, values = edit(*record.partition("\n")[::2])
                bodies.append(f"{chained}\n{values}" if values else chained)
                links.append(link := sha256(f"{link}\n{chained}"))
            edited = (BETWEEN_RECORDS.join(bodies), BETWEEN_RECORDS.join(links), position)
            db.execute("UPDATE events SET body = ?, hash = ? WHERE id = ?", edited)
        db.execute("UPDATE runs SET head = 'sha256:' || ?", [sha256(f"{link}\nhead")])


@pytest.fixture
def run_with_values(app):
    def pay():
        raise Failed("my-error")

    saga = Saga("trip").step(
        "book",
        lambda item: "my-result",
        idempotency_key=lambda: "my-key",
        target=lambda: "my-target",
        snapshot=lambda: "my-snapshot",
        external_id=lambda result: "my-id",
        compensate=Compensation(lambda snapshot: None, approval=True),
    )
    app.play(saga.step("pay", pay, compensate=lambda: None), {"item": "my-input"}, context="my-context")
    app.approve(app.approvals()[0].id, by="ops", note="my-note")
    app.recover()
    assert app.report(RUN).status == "compensated"


def test_values_are_not_in_the_chained_line(run_with_values, ledger):
    chained, values = map("".join, zip(*records(ledger), strict=True))

    assert [value for value in VALUES if value in chained] == []
    assert [value for value in VALUES if value not in values] == []


def test_a_line_of_values_is_checked_by_a_digest_with_a_salt_of_its_own(run_with_values, ledger):
    with_values = [(json.loads(chained), values) for chained, values in records(ledger) if values]
    salts = [json.loads(values)[0] for _, values in with_values]

    assert [event["values"] for event, _ in with_values] == [sha256(values) for _, values in with_values]
    assert len(set(salts)) == len(salts) > 1
    assert {len(bytes.fromhex(salt)) for salt in salts} == {16}


@pytest.mark.parametrize(
    "edit",
    [
        lambda values: values.replace("my-result", "my-forgery"),
        lambda values: "" if "my-result" in values else values,
        lambda values: values or '["00000000000000000000000000000000",{"note":"my-forgery"}]',
    ],
    ids=["changed", "dropped", "added"],
)
def test_an_edit_to_a_line_of_values_fails_verify(run_with_values, app, ledger, edit):
    rewrite(ledger, lambda chained, values: (chained, values))
    assert app.verify() == 1

    rewrite(ledger, lambda chained, values: (chained, edit(values)))
    with pytest.raises(LedgerCorrupt, match="fails its hash chain"):
        app.verify()


@pytest.mark.parametrize(
    ("known", "unknown", "cause"),
    [
        ('"type":"turned_back"', '"type":"rewound"', "rewound"),
        ('"type":"turned_back"', '"type":"turned_back","only":["hotel"]', "only"),
        ('"tool":"hotel"', '"tool":"hotel","lock":60', "lock"),
        ('"format":2,', '"format":3,', "newer format"),
    ],
    ids=["event", "field", "rule", "format"],
)
def test_a_reader_refuses_what_it_does_not_know_and_makes_no_call(app, world, ledger, known, unknown, cause):
    saga = world.saga("flight hotel")
    app.play(saga)
    app.undo(RUN, by="ops")
    rewrite(ledger, lambda chained, values: (chained.replace(known, unknown), values))

    for use in (lambda: app.report(RUN), lambda: app.play(saga)):
        with pytest.raises(LedgerError, match=f"cannot read .*{cause}.*upgrade amends"):
            use()
    app.recover()
    assert world.effects == "+flight +hotel"
