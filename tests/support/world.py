"""A fake outside world that keeps its own books, so that a duplicate or an orphan shows.

A service is known by a name. "flight" makes an effect, written "+flight", and "undo flight"
removes it, written "-flight". It honours keys only if its step is declared idempotent, and it
will gladly refund twice.
"""

import asyncio
import functools
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from amends import Compensation, Failed, Paused, Saga, Transient, compensable, current
from support.processes import PATIENCE, die


class Gate:
    """Holds a request on its way to the service until the test lets it through."""

    def __init__(self) -> None:
        self._reached = threading.Event()
        self._open = threading.Event()

    def hold(self) -> None:
        self._reached.set()
        assert self._open.wait(PATIENCE), "the gate was never opened"

    async def ahold(self) -> None:
        self._reached.set()
        async with asyncio.timeout(PATIENCE):
            while not self._open.is_set():
                await asyncio.sleep(0.002)

    def wait_for_caller(self) -> None:
        assert self._reached.wait(PATIENCE), "nobody came to the gate"

    def open(self) -> None:
        self._open.set()


@dataclass(frozen=True)
class Fault:
    """How one call goes: it waits at `gate`, `lands` or not, `then` runs, and it `raises`."""

    gate: Gate | None = None
    lands: bool = True
    then: Callable[[], object] | None = None
    raises: Callable[[], BaseException] | None = None


def raising(error: Callable[[], BaseException]) -> Fault:
    return Fault(lands=False, raises=error)


OK = Fault()
REFUSED = raising(lambda: Failed("sold out"))
BUSY = raising(lambda: Transient("try later"))
PAUSED = raising(Paused)
LOST_REQUEST = raising(lambda: ConnectionError("request lost"))
LOST_REPLY = Fault(raises=lambda: ConnectionError("reply lost"))
SHUT_DOWN = Fault(raises=SystemExit)
KILLED_BEFORE = Fault(lands=False, then=die)
KILLED_AFTER = Fault(then=die)


class World:
    """The services. With `asynchronous`, the functions that it hands out are `async def`."""

    def __init__(self, *, asynchronous: bool = False) -> None:
        self.asynchronous = asynchronous
        self._rows: list[dict[str, str]] = []
        self._file: Path | None = None
        self._scripts: dict[str, Callable[[int], Fault]] = {}
        self._gates: list[Gate] = []
        self._lock = threading.RLock()

    def keep_on_disk(self, file: Path) -> None:
        """Share the books with other processes from now on."""
        file.write_text("".join(json.dumps(row) + "\n" for row in self._rows))
        self._file = file

    # What has happened

    @property
    def effects(self) -> str:
        """Everything that landed, in order, such as "+flight +hotel -hotel"."""
        return " ".join(row["effect"] for row in self._read("effect"))

    @property
    def calls(self) -> list[str]:
        return [row["call"] for row in self._read("call")]

    def keys(self, service: str | None = None) -> list[str]:
        """The key of each call received, whether or not it landed."""
        return [row["key"] for row in self._read("call") if service in (None, row["call"])]

    def lookup(self) -> Any:
        """A `lookup` hook for any action or compensation."""
        for row in self._read("effect"):
            if row["key"] == current().key:
                return row["id"] if row["effect"].startswith("+") else True
        return None

    # What is going to happen

    def script(self, service: str, *faults: Fault, then: Fault = OK) -> None:
        """Give the next calls these faults, one each, and all later ones `then`."""
        by_number = dict(enumerate(faults, start=len(self.keys(service))))
        self._scripts[service] = lambda number: by_number.get(number, then)

    def always(self, service: str, fault: Fault) -> None:
        self.script(service, then=fault)

    def heal(self) -> None:
        self._scripts.clear()

    def hold(self, service: str, **fault: Any) -> Gate:
        """Stop the next call at a gate."""
        self._gates.append(gate := Gate())
        self.script(service, Fault(gate=gate, **fault))
        return gate

    def open_gates(self) -> None:
        for gate in self._gates:
            gate.open()

    # Functions to build steps from

    def action(self, name: str, *, honours_keys: bool = False) -> Callable[..., Any]:
        def act(item: str = "") -> str:
            return self.create(name, current().key, honours_keys=honours_keys)

        act.__name__ = name
        return self._served(name, act)

    def undo(self, name: str, **options: Any) -> Compensation:
        def undo(result: str) -> None:
            self.remove(result, current().key, honours_keys=bool(options.get("idempotent")))

        return Compensation(self._served(f"undo {name}", undo), **options)

    def sweep(self, name: str) -> Callable[..., Any]:
        """A compensation that needs no result, and is harmless if nothing happened."""

        def sweep() -> None:
            effects = self.effects.split()
            if effects.count(f"+{name}") > effects.count(f"-{name}"):
                self.remove(f"{name}-1", current().key)

        return self._served(f"undo {name}", sweep)

    def tool(self, name: str, *, undo: dict[str, Any] | None = None, **options: Any) -> Any:
        """A decorated tool. `undo` holds the options of its compensation."""
        if not options.keys() & {"compensate", "correct", "compensability"}:
            options["compensate"] = self.undo(name, **(undo or {}))
        action = self.action(name, honours_keys=bool(options.get("idempotent")))
        return compensable(**options)(action)

    def saga(self, names: str, base: Saga | None = None, **options: dict[str, Any]) -> Saga:
        """A step for each of `names`; a keyword holds the options of the step of that name."""
        saga = Saga("trip") if base is None else base
        for name in names.split():
            saga = saga.step(name, self.tool(name, **options.pop(name, {})))
        assert not options, f"options for steps that are not there: {options}"
        return saga

    # The services themselves

    def create(self, name: str, key: str, *, honours_keys: bool = False) -> str:
        with self._lock:
            made = [row for row in self._read("effect") if row["effect"] == f"+{name}"]
            for row in made:
                if honours_keys and row["key"] == key:
                    return row["id"]
            self._write(effect=f"+{name}", key=key, id=(new_id := f"{name}-{len(made) + 1}"))
            return new_id

    def remove(self, thing: str, key: str, *, honours_keys: bool = False) -> None:
        effect = "-" + thing.rpartition("-")[0]
        with self._lock:
            seen = [(row["effect"], row["key"]) for row in self._read("effect")]
            if not (honours_keys and (effect, key) in seen):
                self._write(effect=effect, key=key, id=thing)

    def _served(self, service: str, effect: Callable[..., Any]) -> Callable[..., Any]:
        def receive() -> Fault:
            with self._lock:
                number = len(self.keys(service))
                self._write(call=service, key=current().key)
            return self._scripts.get(service, lambda _: OK)(number)

        def answer(fault: Fault, args: Any, kwargs: Any) -> Any:
            result = effect(*args, **kwargs) if fault.lands else None
            if fault.then:
                fault.then()
            if fault.raises:
                raise fault.raises()
            return result

        def call(*args: Any, **kwargs: Any) -> Any:
            if (fault := receive()).gate:
                fault.gate.hold()
            return answer(fault, args, kwargs)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            if (fault := receive()).gate:
                await fault.gate.ahold()
            return answer(fault, args, kwargs)

        return functools.wraps(effect)(acall if self.asynchronous else call)

    def _write(self, **row: str) -> None:
        if self._file is None:
            self._rows.append(row)
        else:
            with self._file.open("a") as file:
                file.write(json.dumps(row) + "\n")

    def _read(self, field: str) -> list[dict[str, str]]:
        rows = map(json.loads, self._file.read_text().splitlines()) if self._file else self._rows
        return [row for row in rows if field in row]
