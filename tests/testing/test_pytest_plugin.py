"""The fixtures come from the installed package's entry point; nothing here imports them."""

from datetime import timedelta

import pytest

from amends import Saga


@pytest.fixture
def sent():
    return []


@pytest.fixture
def saga(sent):
    return Saga("mail").step("send", lambda: sent.append("hello"), compensability="irreversible")


def test_the_orchestrator_goes_by_the_clock(amends_orchestrator, amends_clock, saga, sent):
    assert amends_orchestrator.runs() == []
    assert amends_orchestrator.run(saga).status == "waiting"
    amends_clock.advance(timedelta(days=4))
    assert [report.status for report in amends_orchestrator.recover()] == ["compensated"]
    assert sent == []


def test_the_orchestrators_of_one_test_share_a_ledger(amends_factory, saga, sent):
    amends_factory().start(saga)
    restarted = amends_factory(sagas=[saga], approver=lambda approval: True)
    assert [report.status for report in restarted.recover()] == ["completed"]
    assert sent == ["hello"]
