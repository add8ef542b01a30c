"""Values are stored as JSON, and look the same with and without a restart."""

import dataclasses
import enum
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any

import pytest
from pydantic import AfterValidator, BaseModel, Field, Secret, SecretStr, field_serializer

from amends import Compensation, InvalidInput, Saga, Transient, compensable
from support.app import RUN
from support.ledgers import in_memory, ledger_text
from support.steps import then_fail
from support.world import REFUSED

MIB = 1024 * 1024


class Cabin(enum.Enum):
    ECONOMY = "economy"


@dataclasses.dataclass
class Seat:
    row: int
    price: Decimal


class Account(BaseModel):
    name: str
    password: SecretStr


VALUES = [
    (Decimal, Decimal("0.10")),
    (uuid.UUID, uuid.UUID(int=7)),
    (datetime, datetime(2027, 3, 1, 9, 30, 0, 123456, tzinfo=UTC)),
    (Cabin, Cabin.ECONOMY),
    (tuple[int, str], (1, "a")),
    (bytes, b"\x00\xff\xfe"),
    (Seat, Seat(12, Decimal("9.90"))),
    (str, "大阪 ✈ \x00 \u2028"),
    (dict[int, float], {1: 0.1}),
    (int, 2**70),
]


@pytest.mark.parametrize("annotated", [True, False], ids=["annotated", "bare"])
def test_a_compensation_sees_equal_values_with_and_without_a_restart(boot, annotated):
    def tool_for(number, kind):
        def keep(value):
            return value

        if annotated:
            keep.__annotations__ = {"value": kind, "return": kind}
        return compensable(name=f"keep{number}", compensate=lambda value, result: seen.append((value, result)))(keep)

    seen = []
    tools = [tool_for(number, kind) for number, (kind, _) in enumerate(VALUES)]
    for run_id in ("live", "restarted"):
        with (app := boot()).scope(run_id) as scope:
            for tool, (_, value) in zip(tools, VALUES, strict=True):
                app.call(tool, value)
            if run_id == "live":
                scope.abort("no")
    (worker := boot(tools=tools)).undo("restarted", by="ops")
    worker.recover()

    live, restarted = seen[: len(VALUES)], seen[len(VALUES) :]
    assert len(live) == len(VALUES)
    assert live == restarted
    assert [type(value) for pair in live for value in pair] == [type(value) for pair in restarted for value in pair]
    if annotated:
        assert live == [(value, value) for _, value in reversed(VALUES)]


@in_memory
def test_changing_a_value_afterwards_does_not_change_the_record(app):
    seen = []

    @compensable(compensate=lambda rooms, result: seen.append((rooms, result)))
    def book(rooms: list[int]) -> list[int]:
        rooms.append(2)
        return [3]

    with app.scope() as scope:
        app.call(book, [1]).append(4)
        scope.abort("no")
    assert seen == [([1], [3])]


UNSTORABLE = {
    "wrong type": (int, lambda: "not a number"),
    "no JSON form": (Any, object),
    "huge": (str, lambda: "x" * (MIB + 1)),
    "secret inside": (Any, lambda: {"account": Account(name="ops", password="hunter2")}),
    "not text": (str, lambda: "\ud800"),
}


def booking(world, kind, result, seen):
    def book():
        world.create("hotel", "key")
        return result

    book.__annotations__ = {"return": kind}
    return compensable(compensate=lambda result: seen.append(result), idempotent=True)(book)


@pytest.mark.parametrize(("kind", "make"), UNSTORABLE.values(), ids=UNSTORABLE)
def test_a_result_that_cannot_be_stored_is_compensated_from_memory(app, world, kind, make):
    result, seen = make(), []
    world.script("car", REFUSED)
    app.play(world.saga("car", Saga("s").step("hotel", booking(world, kind, result, seen))))

    report = app.expect("compensated", "+hotel", compensated="hotel")
    assert report.steps["hotel"].status == "succeeded"
    assert seen == [result]
    assert not any(text in repr(app.history(RUN)) for text in ("hunter2", "*****"))


@pytest.mark.parametrize(("kind", "make"), UNSTORABLE.values(), ids=UNSTORABLE)
def test_after_a_restart_such_a_result_is_compensated_by_a_person(boot, world, kind, make):
    saga = Saga("s").step("hotel", booking(world, kind, make(), seen := []))
    assert boot().play(saga).status == "completed"
    (worker := boot(sagas=[saga])).undo(RUN, by="ops")
    worker.recover()

    worker.expect("needs_attention", "+hotel", unresolved="hotel")
    assert seen == []
    worker.decide("hotel", "compensated")
    worker.expect("compensated", "+hotel")


@in_memory
def test_record_chooses_what_is_stored_while_the_agent_gets_the_whole_result(app):
    seen = []

    @compensable(compensate=lambda result: seen.append(result), record=lambda result: result.name)
    def sign_up() -> Account:
        return Account(name="ops", password="hunter2")

    with app.scope() as scope:
        assert app.call(sign_up).password.get_secret_value() == "hunter2"
        scope.abort("no")
    assert (seen, app.step("sign_up").result) == (["ops"], "ops")


@in_memory
@pytest.mark.parametrize("hook", ["record", "external_id"])
def test_a_hook_that_breaks_after_the_effect_does_not_hide_it(app, world, hook):
    app.play(world.saga("hotel", hotel={hook: lambda result: 1 / 0, "idempotent": True}))

    app.expect("completed", "+hotel", succeeded="hotel")
    assert world.calls == ["hotel"]


@in_memory
@pytest.mark.parametrize("make", [object, lambda: "x" * (MIB + 1), lambda: "\ud800"])
@pytest.mark.parametrize("where", ["input", "context", "argument"])
def test_a_value_that_cannot_be_stored_is_refused_before_the_call(app, world, where, make):
    with pytest.raises(InvalidInput):
        if where == "argument":
            with app.scope():
                app.call(world.tool("hotel"), make())
        else:
            app.play(world.saga("hotel"), **{where: {"item": make()}})
    assert world.calls == []


def test_a_value_just_under_the_limit_is_stored(app, world):
    item = "x" * (MIB - 100)
    app.play(world.saga("hotel"), {"item": item})

    assert app.expect("completed", "+hotel").steps["hotel"].arguments == {"item": item}


@pytest.mark.parametrize("restarted", [False, True])
def test_a_later_step_gets_a_rebuilt_result(boot, restarted):
    def pick() -> Seat:
        return Seat(12, Decimal("9.90"))

    def pay(pick) -> None:
        seen.append(pick)

    seen = []
    saga = Saga("s").step("pick", pick, compensability="read_only")
    saga = saga.step("pay", pay, compensate=lambda: None, approval=restarted)
    boot().play(saga)
    if restarted:
        boot().grant()
        boot(sagas=[saga]).recover()

    assert seen == [Seat(12, Decimal("9.90"))]


@in_memory
def test_a_later_step_never_gets_a_stand_in_for_a_result_that_was_not_stored(boot, world):
    saga = Saga("s").step("hotel", booking(world, Any, object(), []))
    saga = saga.step("mail", lambda hotel: seen.append(hotel), compensate=lambda: None, approval=True)
    seen = []
    boot().play(saga)
    for approval in boot().approvals():
        boot().approve(approval.id, by="ops")
    (app := boot(sagas=[saga])).recover()

    assert seen == []
    assert app.report(RUN).status != "completed"
    assert world.effects == "+hotel"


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


@in_memory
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


@in_memory
@pytest.mark.parametrize(("kind", "make"), [(Cents, lambda: 5), (Mailing, lambda: Mailing(to=["a"]))])
def test_an_argument_that_storing_would_change_is_refused(app, kind, make):
    def pay(value):
        pytest.fail("it was called")

    pay.__annotations__ = {"value": kind}
    with app.scope(), pytest.raises(InvalidInput, match="'value'"):
        app.call(compensable(compensate=lambda: None)(pay), make())


@in_memory
def test_an_iterable_reaches_its_call_whole(app):
    @compensable(compensate=lambda: None)
    def send(to: Iterable[str], cc: str = "") -> None:
        sent.extend(to)

    sent = []
    with app.scope("chat"):
        app.call(send, ["a", "b"])
    app.play(Saga("s").step("send", send), {"to": ["c"]})
    assert sent == ["a", "b", "c"]


@in_memory
def test_text_for_optional_bytes_is_not_read_as_base64(app):
    def upload(data: bytes | None) -> None:
        seen.append(data)

    seen = []
    app.play(Saga("s").step("upload", upload, compensate=lambda: None), {"data": "text"})
    assert seen == [b"text"]


@in_memory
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


@in_memory
@pytest.mark.parametrize("kind", [int, str, Any])
def test_true_from_a_lookup_is_not_compensated_as_if_it_were_an_id(app, kind):
    def book():
        raise ConnectionError

    book.__annotations__, cancelled = {"return": kind}, []
    saga = Saga("s").step("book", book, lookup=lambda: True, compensate=lambda result: cancelled.append(result))
    report = app.play(then_fail(saga))

    assert (report.status, report.steps["book"].status, cancelled) == ("needs_attention", "succeeded", [])


@in_memory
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
