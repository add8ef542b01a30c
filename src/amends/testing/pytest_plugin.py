"""Fixtures, which pytest finds by itself once amends is installed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from amends import MemoryLedger, Orchestrator
from amends.testing.clock import FakeClock


@pytest.fixture
def amends_clock() -> FakeClock:
    """The clock of this test's orchestrators. Waits pass at once, and `advance` moves it."""
    return FakeClock()


@pytest.fixture
def amends_factory(amends_clock: FakeClock) -> Iterator[Callable[..., Orchestrator]]:
    """Makes an orchestrator with the given options. All of one test share a ledger in memory, as after a restart."""
    shared: dict[str, Any] = {"ledger": MemoryLedger(), "clock": amends_clock}
    with ExitStack() as opened:

        def make(**options: Any) -> Orchestrator:
            return opened.enter_context(Orchestrator(**(shared | options)))

        yield make


@pytest.fixture
def amends_orchestrator(amends_factory: Callable[..., Orchestrator]) -> Orchestrator:
    """An orchestrator with an empty ledger in memory, on `amends_clock`."""
    return amends_factory()
