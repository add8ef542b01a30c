"""The ledgers that every behaviour is tested on. To add one, add an entry to LEDGERS."""

import io
import os
from collections.abc import Callable
from typing import Any

import pytest

from amends import Ledger, MemoryLedger
from amends.ledger.location import open_ledger
from support.app import App

WITH_SERVERS = os.environ.get("AMENDS_TEST_SERVERS") == "1"

# Each entry gives an empty store, in a form that `Orchestrator` takes.
# It may use other fixtures through `request.getfixturevalue`.
LEDGERS: dict[str, Callable[[pytest.FixtureRequest], Ledger | str]] = {
    "memory": lambda request: MemoryLedger(),
    "sqlite": lambda request: str(request.getfixturevalue("tmp_path") / "ledger.db"),
}
if WITH_SERVERS:
    LEDGERS["postgres"] = lambda request: request.getfixturevalue("postgres_on_the_fake_clock")


def on_ledgers(*names: str) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("ledger", names, indirect=True)


on_durable_ledgers = on_ledgers(*(name for name in LEDGERS if name != "memory"))
in_memory = on_ledgers("memory")
on_sqlite = on_ledgers("sqlite")


def ledger_text(app: App) -> str:
    """Returns everything that the ledger holds, to search for what must not be there."""
    app.orchestrator.export(text := io.StringIO())
    return text.getvalue()


class Tapped:
    """A real ledger, with hooks that get the number of each commit just before and after it is made."""

    def __init__(
        self,
        ledger: Ledger | str,
        *,
        before: Callable[[int], object] = lambda number: None,
        after: Callable[[int], object] = lambda number: None,
    ) -> None:
        self._ledger = open_ledger(ledger) if isinstance(ledger, str) else ledger
        self._before, self._after = before, after
        self.commits = 0
        for member in dir(Ledger):
            if not member.startswith("_") and member != "write":
                setattr(self, member, getattr(self._ledger, member))

    def write(self, *args: Any, **kwargs: Any) -> Any:
        self.commits += 1
        number = self.commits
        self._before(number)
        answer = self._ledger.write(*args, **kwargs)
        self._after(number)
        return answer
