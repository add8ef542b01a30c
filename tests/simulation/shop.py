"""What the killed processes run: one tool for each way of settling a lost call, over services that are files."""

import json
import random
import time
from pathlib import Path

import tenacity

from amends import Compensation, Failed, Saga, compensable, current

_QUICK = {"settle": 0.01, "retry": tenacity.Retrying(stop=tenacity.stop_after_attempt(4))}
TOOLS = ("flight", "hotel", "car", "seat", "mail")
_LOST = 0.02  # of requests, and of replies


class Journal:
    """What the services did for one order. A line is appended whole or not at all, and outlives its writer."""

    def __init__(self, path):
        self._path = Path(path)

    def add(self, what, tool=None, key=None):
        with self._path.open("ab", buffering=0) as file:
            file.write(json.dumps([what, tool, key]).encode() + b"\n")

    def lines(self):
        whole = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        return [tuple(json.loads(line)) for line in whole]

    def count(self, what, tool):
        return sum(line[:2] == (what, tool) for line in self.lines())


def _serve(what, tool, order):
    journal, key = Journal(order), current().key
    time.sleep(random.uniform(0, 0.002))
    if random.random() < _LOST:
        raise ConnectionResetError
    is_repeat = tool == "hotel" and (what, tool, key) in journal.lines()  # the only service that honours keys
    is_moot = (what, tool) == ("undone", "seat") and journal.count("made", tool) == journal.count("undone", tool)
    if not (is_repeat or is_moot):
        journal.add(what, tool, key)
    time.sleep(random.uniform(0, 0.002))
    if random.random() < _LOST:
        raise ConnectionResetError


def _tool(name, *, idempotent=False, looks_up=False, **options):
    def act(order: str, sold_out: str) -> None:
        if sold_out == name:
            raise Failed("sold out")
        _serve("made", name, order)

    def undo(order):
        _serve("undone", name, order)

    def call_options(what):
        def lookup(order):
            return (what, name, current().key) in Journal(order).lines() or None

        return {**_QUICK, "idempotent": idempotent, "lookup": lookup if looks_up else None}

    if "compensability" not in options:
        options["compensate"] = Compensation(undo, **call_options("undone"))
    return compensable(name=name, **call_options("made"), **options)(act)


tools = [
    _tool("flight", looks_up=True),
    _tool("hotel", idempotent=True, depends_on=["flight"]),
    _tool("car"),
    _tool("seat", on_unknown="compensate"),
    _tool("mail", looks_up=True, compensability="irreversible", approval=lambda: random.random() < 0.1, defer=True),
]


def _saga(name, parallel):
    saga = Saga(name, parallel=parallel)
    for step, tool in zip(TOOLS, tools, strict=True):
        saga = saga.step(step, tool)
    return saga


sagas = [_saga("in turn", parallel=False), _saga("together", parallel=True)]
