"""A report is an ordinary pydantic value and a snapshot, whether or not anything of it has been read."""

import copy
import pickle
from collections.abc import Callable
from contextlib import suppress

import pytest
from pydantic import BaseModel, TypeAdapter, ValidationError

from amends import ApprovalRequired, MemoryLedger, Orchestrator, Report, Saga, compensable
from amends.testing import FakeClock


@compensable(compensate=lambda: None)
def book(rooms: list[str]) -> dict[str, list[str]]:
    return {"rooms": rooms}


@compensable(compensate=lambda: None, approval=True)
def pay(items: list[str]) -> None: ...


class Envelope(BaseModel):
    report: Report


@pytest.fixture(params=["finished", "waiting"])
def unread(request):
    """Returns a report that nobody has read, and its equal as validation builds it."""
    with Orchestrator(MemoryLedger(), clock=FakeClock()) as orchestrator:
        if request.param == "finished":
            report = orchestrator.run(Saga("trip").step("book", book), {"rooms": ["12"]})
        else:
            with orchestrator.scope(context={"guest": "Ada"}) as scope, suppress(ApprovalRequired):
                book(["12"])
                pay(["room"])
            report = scope.report
        yield report, Report.model_validate_json(orchestrator.report(report.run_id).model_dump_json())


USES: dict[str, Callable[[Report], object]] = {
    "itself": lambda report: report,
    "pickled": lambda report: pickle.loads(pickle.dumps(report)),
    "copied": copy.copy,
    "deeply copied": copy.deepcopy,
    "updated": lambda report: report.model_copy(update={"reason": "another"}),
    "dumped": lambda report: list(report.model_dump().items()),
    "json": lambda report: report.model_dump_json(),
    "json of a part": lambda report: report.model_dump_json(include={"steps": {"book": {"result"}}}),
    "json in a model": lambda report: Envelope(report=report).model_dump_json(),
    "json without a type": lambda report: TypeAdapter(object).dump_json([report.steps, report.todo]),
    "repr": repr,
    "str": str,
    "dict": dict,
    "vars": vars,
    "containers": lambda report: (type(report), type(report.steps), type(report.todo)),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_unread_report_behaves_as_one_that_was_validated(unread, use):
    report, validated = unread
    assert use(report) == use(validated)


def test_an_unread_report_is_frozen_and_has_only_its_fields(unread):
    report, _ = unread
    with pytest.raises(ValidationError, match="frozen"):
        report.steps = {}
    with pytest.raises(AttributeError, match="stepz"):
        _ = report.stepz


def test_an_unread_report_is_a_fastapi_response(unread):
    fastapi = pytest.importorskip("fastapi")
    from fastapi.testclient import TestClient

    report, validated = unread
    api = fastapi.FastAPI()
    api.get("/typed", response_model=Report)(lambda: report)
    api.get("/parts")(lambda: {"steps": report.steps, "todo": report.todo})
    expected, client = validated.model_dump(mode="json"), TestClient(api)
    assert client.get("/typed").json() == expected
    assert client.get("/parts").json() == {"steps": expected["steps"], "todo": expected["todo"]}


def test_a_report_that_is_read_late_shows_the_run_as_it_was():
    with Orchestrator(MemoryLedger(), clock=FakeClock()) as orchestrator, orchestrator.scope() as scope:
        book(["12"])
        with pytest.raises(ApprovalRequired) as asked:
            pay(["room"])
        early, read_at_once = scope.report, scope.report.model_dump()
        orchestrator.approve(asked.value.approval.id, by="Grace")
        pay(["room"])
        book(["14"])
        scope.abort()
    assert scope.report.compensated == ["book", "pay", "book#2"]
    assert (early.steps["pay"].status, [todo.reason for todo in early.todo]) == ("waiting", ["approval"])
    assert early.model_dump() == read_at_once


def test_changing_a_report_changes_neither_the_run_nor_a_later_report():
    orchestrator = Orchestrator(MemoryLedger(), clock=FakeClock())
    with orchestrator, orchestrator.scope(context={"guests": ["Ada"]}) as scope:
        book(["12"])
        with suppress(ApprovalRequired):
            pay(["room"])
        before, report = scope.report.model_dump(), scope.report
        report.context["guests"].clear()
        report.succeeded.clear()
        report.steps["book"].result["rooms"].clear()
        report.steps.pop("book").arguments["rooms"].clear()
        report.todo[0].approval.arguments["items"].clear()
        report.todo.pop().commands.clear()
        assert scope.report.model_dump() == before
