"""Options and small functions that many tests build their steps from."""

from amends import Failed, Saga

ASK = {"approval": True}
HASTY = {"timeout": 0.03, "settle": 0.03}
READ = {"compensability": "read_only"}
IRREVERSIBLE = {"compensability": "irreversible"}
TICKET = {**IRREVERSIBLE, "approval": False}


def refuse():
    raise Failed("sold out")


def broken():
    raise RuntimeError("the hook is broken")


def then_fail(saga: Saga) -> Saga:
    """Adds a last step that turns the run back."""
    return saga.step("fail", lambda: 1 / 0, **READ)
