"""A call, its compensation and the ledger get the values that were meant, and no secret."""

import io
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any

import pytest
from pydantic import AfterValidator, BaseModel, Field, Secret, SecretStr, field_serializer

from amends import (
    Compensation,
    InvalidInput,
    OutcomeUnknown,
    Saga,
    SagaFailed,
    Transient,
    compensable,
)
from support.app import RUN
from support.ledgers import in_memory

pytestmark = in_memory
Cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


class Charge(BaseModel):
    amount: Cents


class Renamed(BaseModel):
    id: str | None = Field(None, serialization_alias="ID")


class Revealed(BaseModel):
    password: SecretStr

    @field_serializer("password", when_used="json")
    def reveal(self, value):
        return value.get_secret_value()


class Card(Secret[str]):
    def _display(self):
        return "ending in 2"


class Masked(BaseModel):
    card: Card


class Mailing(BaseModel):
    to: Iterable[str]


def then_fail(saga):
    return saga.step("fail", lambda: 1 / 0, compensability="read_only")


def ledger_text(app):
    app.orchestrator.export(text := io.StringIO())
    return text.getvalue()


@pytest.mark.parametrize(
    "result", [Charge(amount=5), Renamed(id="b1"), Revealed(password="hunter2"), Masked(card="hunter2")], ids=repr
)
def test_a_result_that_storing_would_change_or_reveal_is_compensated_from_memory(app, result):
    def pay():
        return result

    pay.__annotations__, seen = {"return": type(result)}, []
    app.play(then_fail(Saga("s").step("pay", pay, compensate=lambda result: seen.append(result))))

    assert seen == [result]
    assert "hunter2" not in ledger_text(app)


@pytest.mark.parametrize(("kind", "make"), [(Cents, lambda: 5), (Mailing, lambda: Mailing(to=["a"]))])
def test_an_argument_that_storing_would_change_is_refused(app, kind, make):
    def pay(value):
        pytest.fail("it was called")

    pay.__annotations__ = {"value": kind}
    with app.scope(), pytest.raises(InvalidInput, match="'value'"):
        app.call(compensable(compensate=lambda: None)(pay), make())


def test_an_iterable_reaches_its_call_whole(app):
    @compensable(compensate=lambda: None)
    def send(to: Iterable[str], cc: str = "") -> None:
        sent.extend(to)

    sent = []
    with app.scope("chat"):
        app.call(send, ["a", "b"])
    app.play(Saga("s").step("send", send), {"to": ["c"]})
    assert sent == ["a", "b", "c"]


def test_text_for_optional_bytes_is_not_read_as_base64(app):
    def upload(data: bytes | None) -> None:
        seen.append(data)

    seen = []
    app.play(Saga("s").step("upload", upload, compensate=lambda: None), {"data": "text"})
    assert seen == [b"text"]


def test_a_retry_gets_the_arguments_of_the_first_attempt(app):
    @compensable(compensate=lambda: None)
    def pay(order: dict[str, int]) -> None:
        amounts.append(order.pop("amount", 0))
        if len(amounts) == 1:
            raise Transient

    amounts = []
    with app.scope():
        app.call(pay, {"amount": 5})
    assert amounts == [5, 5]


NOON = datetime(2027, 3, 1, 12, tzinfo=UTC)
EQUALS = [
    (Decimal, 10, "10.00"),
    (Any, {"amount": 10}, {"amount": 10.0}),
    (set[int], [0, 8], [8, 0]),
    (Any, {0, 8}, {8, 0}),
    (datetime, NOON, NOON.astimezone(timezone(timedelta(hours=9)))),
]


@pytest.mark.parametrize(("kind", "first", "second"), EQUALS)
def test_an_equal_call_is_equal_however_it_is_written(app, kind, first, second):
    def pay(value):
        calls.append(value)
        raise ConnectionError

    def agent():
        with app.scope():
            for value in (first, second):
                assert isinstance(app.attempt(tool, value), OutcomeUnknown)

    pay.__annotations__, calls = {"value": kind}, []
    tool = compensable(compensate=lambda: None)(pay)
    with pytest.raises(SagaFailed):
        agent()
    assert len(calls) == 1


def test_an_input_with_a_set_is_the_same_input_in_any_order(app, world):
    for seats in ([0, 8], [8, 0]):
        app.play(world.saga("flight"), {"seats": set(seats)})
    assert world.effects == "+flight"


@pytest.mark.parametrize("kind", [int, str, Any])
def test_true_from_a_lookup_is_not_compensated_as_if_it_were_an_id(app, kind):
    def book():
        raise ConnectionError

    book.__annotations__, cancelled = {"return": kind}, []
    saga = Saga("s").step("book", book, lookup=lambda: True, compensate=lambda result: cancelled.append(result))
    report = app.play(then_fail(saga))

    assert (report.status, report.steps["book"].status, cancelled) == ("needs_attention", "succeeded", [])


@pytest.mark.parametrize("whole", [True, False], ids=["the whole target", "the recorded shape"])
@pytest.mark.parametrize("edited", [True, False])
def test_what_record_leaves_out_is_not_stored_by_a_reread_or_a_compensation(app, whole, edited):
    def reread():
        etag = "b" if edited else "a"
        return {**user, "etag": etag} if whole else etag

    user = {"etag": "a", "password": "hunter2"}
    undo = Compensation(lambda: user, reread=reread)
    saga = Saga("s").step("user", lambda: user, record=lambda result: result["etag"], compensate=undo)

    assert app.play(then_fail(saga)).steps["user"].compensation == ("conflict" if edited else "succeeded")
    assert "hunter2" not in ledger_text(app)


def test_an_unrecorded_parameter_cannot_come_in_the_input(app):
    saga = Saga("s").step("login", lambda password="": None, unrecorded="password", compensate=lambda: None)
    with pytest.raises(InvalidInput, match="provide="):
        app.play(saga, {"password": "hunter2"})
    assert app.runs() == []


def test_a_hook_cannot_change_the_run_through_its_report(app):
    def check(report):
        report.steps["book"].result.clear()
        return False

    seen = []
    saga = Saga("s").step("book", lambda: {"id": 1}, compensate=lambda result: seen.append(result))
    app.play(saga.step("pay", lambda: None, check=check, compensability="read_only"))
    assert seen == [app.report(RUN).steps["book"].result] == [{"id": 1}]
