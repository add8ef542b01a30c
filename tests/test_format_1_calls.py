"""Calls that format 1 stored, with their defaults and without their secrets, are known again."""

import shutil

import pytest
from fixtures.write_format_1_calls import LEDGER, START
from pydantic import SecretStr

from amends import Orchestrator, compensable, tool_call
from amends.testing import FakeClock


@pytest.mark.parametrize("known_by", ["replay", "call id"])
def test_a_scope_of_format_1_repeats_no_call_after_a_deploy_adds_a_default(tmp_path, known_by):
    made = []

    @compensable(compensate=lambda: None)
    def charge(amount: int, card: SecretStr, tags: tuple = (), currency: str = "EUR", note: str = "") -> str:
        made.append((amount, currency))
        return "charged again"

    @compensable(compensability="irreversible")
    def ship(city: str, carrier: str = "post", insured: bool = False) -> None:
        made.append((city, carrier))

    def call(call_id, tool, *args, **kwargs):
        with tool_call(call_id if known_by == "call id" else None):
            return tool(*args, **kwargs)

    ledger = shutil.copy(LEDGER, tmp_path / "ledger.db")
    with (
        Orchestrator(ledger, tools=[charge, ship], clock=FakeClock(START + 60)) as orchestrator,
        orchestrator.scope("order", replay=True if known_by == "replay" else None) as scope,
    ):
        assert call("c1", charge, 120, SecretStr("4242")) == "charged 120 EUR"
        assert call("c2", charge, 120, SecretStr("4242"), currency="GBP") == "charged 120 GBP"
        call("c4", charge, 120, SecretStr("4242"), currency="USD")
        call("c3", ship, "Osaka")

    assert (scope.report.status, made) == ("completed", [(120, "USD"), ("Osaka", "post")])
