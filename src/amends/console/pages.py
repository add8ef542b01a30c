"""The three pages, and the one address that takes decisions."""

import json
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, get_args

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from amends import DecisionError, Entry, InvalidInput, Orchestrator, Report, RunNotFound
from amends.console.guard import checked_form
from amends.console.questions import TRAYS, questions, read_tray
from amends.console.rendering import link, render

_PAGE = 25
_STATUSES = get_args(Report.model_fields["status"].annotation)
_AGES = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(weeks=1), "month": timedelta(days=30)}


class Pages:
    """The pages are sync, so that Starlette reads and renders them off the event loop."""

    def __init__(self, orchestrator: Orchestrator) -> None:
        self._orchestrator = orchestrator

    def inbox(self, request: Request) -> Response:
        query = request.query_params
        only = _one_of(query, "tray", TRAYS)
        before = query.get("before") if only else None
        trays = {
            name: (tray, *read_tray(self._orchestrator, tray, before))
            for name, tray in TRAYS.items()
            if only in (None, name)
        }
        here = link("./", tray=only, before=before)
        return render(
            request, "inbox", trays=trays, only=only, before=before, here=here, recorded=self._recorded(query)
        )

    def runs(self, request: Request) -> Response:
        query = request.query_params
        status, since = _one_of(query, "status", _STATUSES), _one_of(query, "since", _AGES)
        saga, before = query.get("saga", "").strip() or None, query.get("before") or None
        reports = self._orchestrator.runs(
            status=status, saga=saga, since=_AGES[since] if since else None, limit=_PAGE + 1, before=before
        )
        filters = {"status": status, "saga": saga, "since": since}
        sagas = {each.name for each in self._orchestrator.sagas} | {each.saga for each in reports if each.saga}
        return render(
            request,
            "runs",
            reports=reports[:_PAGE],
            filters=filters,
            statuses=_STATUSES,
            ages=_AGES,
            sagas=sorted(sagas),
            here=link("runs", **filters, before=before),
            newest=before and link("runs", **filters),
            older=reports[_PAGE:] and link("runs", **filters, before=reports[_PAGE - 1].run_id),
        )

    def run(self, request: Request) -> Response:
        run_id = request.query_params.get("id", "")
        try:
            return self._run_page(request, run_id)
        except RunNotFound:
            if run_id == run_id.strip():
                raise
            return RedirectResponse(link("run", id=run_id.strip()), 303)  # The id was pasted with a space.

    async def decide(self, request: Request) -> Response:
        return await run_in_threadpool(self._decide, request, await checked_form(request))

    def _decide(self, request: Request, form: dict[str, str]) -> Response:
        query = request.query_params
        try:
            report = self._record(query, form, request.scope["amends.by"])
        except DecisionError as error:
            return self._run_page(request, query.get("run", ""), 409, refusal=str(error), typed=form)
        done = {"recorded": report.run_id, "revision": report.revision}
        if query.get("from") == "inbox":
            return RedirectResponse(link("./", tray=query.get("tray"), before=query.get("before"), **done), 303)
        return RedirectResponse(link("run", id=report.run_id, **done), 303)

    def _record(self, query: Mapping[str, str], form: Mapping[str, str], by: str) -> Report:
        """Records a decision. An approval's id names one exact call; any other holds only for the revision shown."""
        orchestrator, decision = self._orchestrator, form.get("decision", "")
        note = form.get("note", "").replace("\r\n", "\n").strip()
        if decision in ("approve", "reject"):
            answer = orchestrator.approve if decision == "approve" else orchestrator.reject
            return answer(query.get("approval", ""), by=by, note=note)
        run_id, revision = query.get("run", ""), _revision(query)
        if decision == "undo":
            return orchestrator.undo(run_id, by=by, note=note, revision=revision)
        step, result = query.get("step", ""), _result(form.get("result", ""))
        return orchestrator.resolve(run_id, step, decision, by=by, note=note, result=result, revision=revision)

    def _run_page(self, request: Request, run_id: str, code: int = 200, **refused: Any) -> Response:
        report = self._orchestrator.report(run_id)
        history = self._orchestrator.history(run_id)[: report.revision]  # The run may change between the two reads.
        calls = dict.fromkeys((entry.step, entry.kind) for entry in history if entry.type == "intent")
        return render(
            request,
            "run",
            code,
            report=report,
            history=history,
            questions=questions(report),
            held_up={*report.unresolved} - {todo.step for todo in report.todo},
            order={call: number for number, call in enumerate(calls, 1)},
            here=link("run", id=run_id),
            recorded=self._recorded(request.query_params),
            **refused,
        )

    def _recorded(self, query: Mapping[str, str]) -> Entry | None:
        """Returns the decision to confirm. Its words come from the ledger, so that no link can make one up."""
        if "recorded" not in query:
            return None
        history = self._orchestrator.history(query["recorded"])[: _revision(query)]
        return next((entry for entry in reversed(history) if entry.by), None)


def problem(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = render(request, "problem", error.status_code, message=error.detail)
        response.headers.update(error.headers or {})
        return response
    code = 404 if isinstance(error, RunNotFound) else 400 if isinstance(error, InvalidInput) else 500
    return render(request, "problem", code, message=str(error))


def _one_of(query: Mapping[str, str], name: str, choices: Mapping[str, object] | tuple[str, ...]) -> str | None:
    value = query.get(name, "").strip().lower()
    if value and value not in choices:
        raise InvalidInput(f"there is no {name} {value!r}; choose from: {', '.join(choices)}")
    return value or None


def _revision(query: Mapping[str, str]) -> int:
    try:
        return int(query.get("revision", ""))
    except ValueError:
        raise InvalidInput("the revision of the run that was shown is missing; reload the page") from None


def _result(text: str) -> Any:
    try:
        value = json.loads(text) if text.strip() else None
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise DecisionError(f'the result is not JSON ({error}); text needs its quotes, as in "abc"') from None
    return value
