"""`Orchestrator`, the public entry point. Each method and its async twin run the same code under different drivers."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, Literal, Self, TextIO

from amends.core.events import Decision
from amends.define.options import Amount, Duration, one_of
from amends.define.saga import Saga
from amends.errors import DefinitionError
from amends.ledger.chain import Chain
from amends.ledger.location import open_ledger
from amends.ledger.protocol import Ledger
from amends.report.model import Approval, Entry, Proposal, Report
from amends.runtime import audit, decisions, queries, recovery
from amends.runtime.audit import Progress
from amends.runtime.clock import Clock, SystemClock
from amends.runtime.driver import Driver
from amends.runtime.manager import RunManager
from amends.runtime.queries import Moment
from amends.runtime.registry import Registry
from amends.runtime.sagas import SagaCall
from amends.runtime.scope import Scope, check_not_nested
from amends.runtime.settings import configure
from amends.runtime.threads import run_sync
from amends.runtime.tracing import GuardedTracer, Tracer


class Orchestrator:
    """Runs sagas and scopes on one ledger. Share one among threads and tasks.

    `sagas` and `tools` are the definitions that it recovers runs with. A run that it drove itself keeps its own.
    """

    def __init__(
        self,
        ledger: str | os.PathLike[str] | Ledger,
        *,
        sagas: Iterable[Saga] = (),
        tools: Iterable[object] = (),
        provide: Mapping[str, Callable[[Any], Any]] | None = None,
        policy: Callable[[Proposal], Any] | None = None,
        approver: Callable[[Approval], Any] | None = None,
        approval_ttl: Duration = 72 * 3600,
        auto_approve_cost: Amount = 0,
        lease: Duration = 30,
        on_event: Callable[[Entry], Any] | None = None,
        on_attention: Callable[[Report], Any] | None = None,
        audit_key: str | bytes | None = None,
        clock: Clock | None = None,
        tracer: Tracer | None = None,
    ) -> None:
        given: dict[str, Callable[[Any], Any] | None] = {
            "policy": policy, "approver": approver, "on_event": on_event, "on_attention": on_attention
        }  # fmt: skip
        settings, observers = configure("Orchestrator", given, provide, approval_ttl, auto_approve_cost, lease)
        if audit_key is not None and not (audit_key and isinstance(audit_key, str | bytes)):
            raise DefinitionError("Orchestrator: audit_key must be text or bytes, and not empty")
        if clock is not None and (isinstance(clock, type) or not (hasattr(clock, "now") and hasattr(clock, "pause"))):
            raise DefinitionError(f"Orchestrator: clock must be an object with now() and pause(), not {clock!r}")
        tracer = None if tracer is None else GuardedTracer(tracer)
        registry = Registry(sagas, tools, dict(provide or {}), settings.has_policy)
        if isinstance(ledger, str | os.PathLike):
            store = open_ledger(ledger)
        elif isinstance(ledger, type) or not hasattr(ledger, "claim"):
            raise DefinitionError(f"Orchestrator: ledger must be a path, a URL or a Ledger, not {ledger!r}")
        else:
            store = ledger
        self._manager = RunManager(
            store, store is not ledger, registry, settings, observers, Chain(audit_key), clock or SystemClock(), tracer
        )

    @property
    def ledger(self) -> Ledger:
        return self._manager.ledger

    @property
    def sagas(self) -> list[Saga]:
        return list(self._manager.registry.sagas.values())

    @property
    def has_policy(self) -> bool:
        return self._manager.settings.has_policy

    def close(self) -> None:
        """Releases every run, and undoes nothing. A ledger that was passed in as an object stays open."""
        self._manager.close()

    async def aclose(self) -> None:
        await self._manager.aio.runner.blocking(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def run(
        self,
        saga: Saga,
        input: object = None,
        *,
        run_id: str | None = None,
        context: Any = None,
        check: bool = True,
        independent: bool = False,
    ) -> Report:
        """Starts the run, or continues the one with that id, until nothing more can be done now.

        Raises `SagaFailed` unless it is then completed or waiting; `check=False` returns the report instead.
        Inside a step or an open scope it raises `NestedCall`, unless the run is `independent` of that one.
        """
        check_not_nested("run", independent)
        return run_sync(SagaCall(self._manager, saga, input, run_id, context).run(self._manager.sync, check))

    async def arun(
        self,
        saga: Saga,
        input: object = None,
        *,
        run_id: str | None = None,
        context: Any = None,
        check: bool = True,
        independent: bool = False,
        on_cancel: Literal["compensate", "detach"] = "compensate",
    ) -> Report:
        """Like `run`. If it is cancelled, the run turns back; with `on_cancel="detach"`, recovery finishes it."""
        check_not_nested("arun", independent)
        one_of("arun", "on_cancel", on_cancel, ("compensate", "detach"))
        return await SagaCall(self._manager, saga, input, run_id, context).run(
            self._manager.aio, check, on_cancel == "detach"
        )

    def start(self, saga: Saga, input: object = None, *, run_id: str | None = None, context: Any = None) -> str:
        """Records the run for a worker to carry out, and returns its id. It calls no step."""
        return run_sync(SagaCall(self._manager, saga, input, run_id, context).start(self._manager.sync))

    async def astart(self, saga: Saga, input: object = None, *, run_id: str | None = None, context: Any = None) -> str:
        return await SagaCall(self._manager, saga, input, run_id, context).start(self._manager.aio)

    def scope(
        self,
        run_id: str | None = None,
        *,
        atomic: bool = True,
        replay: bool | None = None,
        context: Any = None,
        deadline: Duration | None = None,
        independent: bool = False,
    ) -> Scope:
        """Returns a run in which each call of a decorated tool is a step. Use it with `with` or `async with`."""
        return Scope(self, self._manager, run_id, atomic, replay, context, deadline, independent)

    ascope = scope

    def recover(self) -> list[Report]:
        """Advances every due run that has no live owner. Returns their reports, even of runs that it could not help."""
        return run_sync(recovery.recover(self._manager, self._manager.sync))

    async def arecover(self) -> list[Report]:
        return await recovery.recover(self._manager, self._manager.aio)

    def work(self, stop: recovery.Stop | None = None, *, concurrency: int = 16) -> None:
        """Recovers runs until the event `stop` is set. Then it lets the calls in flight end, and releases the runs."""
        run_sync(self._work(self._manager.sync, stop, concurrency))

    async def awork(self, stop: recovery.Stop | None = None, *, concurrency: int = 16) -> None:
        await self._work(self._manager.aio, stop, concurrency)

    async def _work(self, driver: Driver, stop: recovery.Stop | None, concurrency: int) -> None:
        if not isinstance(concurrency, int) or concurrency < 1:
            raise DefinitionError(f"work: concurrency must be 1 or more, not {concurrency!r}")
        if stop is not None and not hasattr(stop, "is_set"):
            raise DefinitionError(f"work: stop must be an event, such as threading.Event(), not {stop!r}")
        await recovery.Worker(self._manager, driver, stop, concurrency).work()

    def report(self, run_id: str) -> Report:
        return queries.report(self._manager, self._manager.read(run_id))

    async def areport(self, run_id: str) -> Report:
        return await self._manager.aio.runner.blocking(partial(self.report, run_id))

    def runs(
        self,
        *,
        status: str | Collection[str] | None = None,
        saga: str | None = None,
        since: Moment | None = None,
        limit: int | None = None,
        before: str | None = None,
        asking: bool = False,
    ) -> list[Report]:
        """Lists runs, newest first. For the next page, give the id of this page's last run as `before`.

        With `asking`, it lists only runs that have a pending approval.
        """
        return queries.runs(self._manager, status, saga, since, limit, before, asking)

    async def aruns(
        self,
        *,
        status: str | Collection[str] | None = None,
        saga: str | None = None,
        since: Moment | None = None,
        limit: int | None = None,
        before: str | None = None,
        asking: bool = False,
    ) -> list[Report]:
        return await self._manager.aio.runner.blocking(
            partial(queries.runs, self._manager, status, saga, since, limit, before, asking)
        )

    def history(self, run_id: str) -> list[Entry]:
        return queries.history(self._manager, run_id)

    async def ahistory(self, run_id: str) -> list[Entry]:
        return await self._manager.aio.runner.blocking(partial(self.history, run_id))

    def approvals(self, run_id: str | None = None) -> list[Approval]:
        """Lists the pending approvals, oldest first."""
        return queries.approvals(self._manager, run_id)

    async def aapprovals(self, run_id: str | None = None) -> list[Approval]:
        return await self._manager.aio.runner.blocking(partial(self.approvals, run_id))

    def approve(self, id: str, *, by: str, note: str = "") -> Report:
        """Grants an approval. Like every decision, it only writes to the ledger. The first answer stands."""
        return run_sync(decisions.answer(self._manager, self._manager.sync, id, True, by, note))

    async def aapprove(self, id: str, *, by: str, note: str = "") -> Report:
        return await decisions.answer(self._manager, self._manager.aio, id, True, by, note)

    def reject(self, id: str, *, by: str, note: str = "") -> Report:
        return run_sync(decisions.answer(self._manager, self._manager.sync, id, False, by, note))

    async def areject(self, id: str, *, by: str, note: str = "") -> Report:
        return await decisions.answer(self._manager, self._manager.aio, id, False, by, note)

    def resolve(
        self,
        run_id: str,
        step: str,
        decision: Decision | str,
        *,
        by: str,
        result: Any = None,
        note: str = "",
        revision: int | None = None,
    ) -> Report:
        """Decides a step that needs a person. Given a report's `revision`, it is refused if the run has changed."""
        return run_sync(
            decisions.resolve(self._manager, self._manager.sync, run_id, step, decision, by, result, note, revision)
        )

    async def aresolve(
        self,
        run_id: str,
        step: str,
        decision: Decision | str,
        *,
        by: str,
        result: Any = None,
        note: str = "",
        revision: int | None = None,
    ) -> Report:
        return await decisions.resolve(
            self._manager, self._manager.aio, run_id, step, decision, by, result, note, revision
        )

    def undo(self, run_id: str, *, by: str, note: str = "", revision: int | None = None) -> Report:
        """Turns a run back, even a completed one. It is refused if the run is past a pivot."""
        return run_sync(decisions.undo(self._manager, self._manager.sync, run_id, by, note, revision))

    async def aundo(self, run_id: str, *, by: str, note: str = "", revision: int | None = None) -> Report:
        return await decisions.undo(self._manager, self._manager.aio, run_id, by, note, revision)

    def verify(
        self, run_id: str | None = None, *, against: Iterable[str] | None = None, progress: Progress = None
    ) -> int:
        """Checks the hash chain of one run or all, also `against` an export's lines. Returns the number of runs."""
        return audit.verify(self._manager, run_id, against, progress)

    async def averify(
        self, run_id: str | None = None, *, against: Iterable[str] | None = None, progress: Progress = None
    ) -> int:
        return await self._manager.aio.runner.blocking(partial(audit.verify, self._manager, run_id, against, progress))

    def export(self, out: TextIO, run_id: str | None = None, *, progress: Progress = None) -> int:
        """Writes one run or all as JSON Lines, with their chain heads. Returns the number of runs."""
        return audit.export(self._manager, out, run_id, progress)

    async def aexport(self, out: TextIO, run_id: str | None = None, *, progress: Progress = None) -> int:
        return await self._manager.aio.runner.blocking(partial(audit.export, self._manager, out, run_id, progress))

    def prune(self, before: Moment, *, progress: Progress = None) -> int:
        """Drops the runs that finished before then, and returns their number. Their ids and custom keys stay taken."""
        return audit.prune(self._manager, queries.moment(self._manager.clock.now(), "before", before), progress)

    async def aprune(self, before: Moment, *, progress: Progress = None) -> int:
        return await self._manager.aio.runner.blocking(partial(self.prune, before, progress=progress))
