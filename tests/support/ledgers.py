"""The ledgers that every behaviour is tested on. To add one, add an entry to LEDGERS."""

from collections.abc import Callable

import pytest

from amends import Ledger, MemoryLedger

# Each entry gives an empty store, in a form that `Orchestrator` takes.
# It may use other fixtures through `request.getfixturevalue`.
LEDGERS: dict[str, Callable[[pytest.FixtureRequest], Ledger | str]] = {
    "memory": lambda request: MemoryLedger(),
    "sqlite": lambda request: str(request.getfixturevalue("tmp_path") / "ledger.db"),
}


def on_ledgers(*names: str) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("ledger", names, indirect=True)


on_durable_ledgers = on_ledgers(*(name for name in LEDGERS if name != "memory"))
in_memory = on_ledgers("memory")
on_sqlite = on_ledgers("sqlite")
