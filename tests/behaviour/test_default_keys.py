"""Which calls get the same default key, and which get a new one."""

import shutil

import pytest

from amends import Compensation, Failed, Orchestrator, Saga, compensable, current
from support.app import RUN


def test_a_request_redelivered_after_a_restore_sends_the_same_keys(tmp_path):
    keys = {}

    @compensable(compensate=lambda: None)
    def charge(card: str) -> None:
        keys.setdefault((current().run_id, card), []).append(current().key)

    def serve(ledger, cards):
        with Orchestrator(tmp_path / ledger) as orchestrator:
            orchestrator.run(Saga("pay").step("charge", charge), {"card": "visa"}, run_id="order")
            with orchestrator.scope("chat"):
                for card in cards:
                    charge(card)

    Orchestrator(tmp_path / "live.db").close()
    shutil.copy(tmp_path / "live.db", tmp_path / "restored.db")
    serve("live.db", ["visa", "amex"])
    serve("restored.db", ["amex", "visa"])
    serve("another.db", ["visa", "amex"])
    assert len(keys) == 3
    for first, redelivered, elsewhere in keys.values():
        assert first == redelivered != elsewhere
    assert len({sent[0] for sent in keys.values()}) == 3


@pytest.mark.parametrize(("error", "distinct_keys"), [(Failed, 2), (ConnectionResetError, 1)])
def test_a_persons_retry_gets_a_new_key_only_if_the_call_provably_had_no_effect(app, error, distinct_keys):
    keys = []

    def refund():
        keys.append(current().key)
        if len(keys) == 1:
            raise error

    saga = Saga("pay").step("charge", lambda: None, compensate=Compensation(refund))
    app.play(saga)
    app.undo(RUN, by="ops")
    app.recover()
    app.decide("charge", "retry")
    app.recover()
    assert (app.report(RUN).status, len(keys), len(set(keys))) == ("compensated", 2, distinct_keys)


def test_a_persons_retry_keeps_a_custom_key(app):
    keys = []

    def charge():
        keys.append(current().key)
        if len(keys) == 1:
            raise Failed("no funds")

    app.play(Saga("pay").step("charge", charge, compensate=lambda: None, idempotency_key=lambda: "k", on_failure="ask"))
    app.decide("charge", "retry")
    app.recover()
    assert keys == ["k", "k"]
