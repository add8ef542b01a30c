"""A value keeps its class, its set fields and its zone on its way to an action, a hook and a later step."""

import dataclasses
import enum
import uuid
from collections import OrderedDict
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Generic, TypeVar
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    AfterValidator,
    AnyUrl,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PrivateAttr,
    RootModel,
    field_serializer,
    field_validator,
)

from amends import InvalidInput, OutcomeUnknown, RunMismatch, Saga, SagaFailed, compensable
from support.app import RUN
from support.ledgers import in_memory, ledger_text
from support.models import Contact, Seat, WorkContact
from support.steps import then_fail

T = TypeVar("T")
IN_LONDON = datetime(2027, 7, 1, 9, tzinfo=ZoneInfo("Europe/London"))


class Update(BaseModel):
    contact: Contact
    request: uuid.UUID = Field(default_factory=uuid.uuid4)
    tags: list[str] = []


class Lookalike(BaseModel):
    email: str | None = None
    phone: str | None = None


class Aliased(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, strict=True)
    booking_id: int = Field(alias="bookingId")
    link: AnyUrl | None = None


class Upload(BaseModel):
    name: bytes
    data: bytes


class Meeting(BaseModel):
    at: datetime

    @field_serializer("at")
    def spell(self, at):
        return at.strftime("%d.%m.%Y")


class Reversed(BaseModel):
    """Stands for a field that is encrypted at rest."""

    card: str

    @field_serializer("card")
    def seal(self, card):
        return f"sealed:{card[::-1]}"

    @field_validator("card")
    @classmethod
    def unseal(cls, card):
        return card.removeprefix("sealed:")[::-1] if card.startswith("sealed:") else card


class Page(BaseModel, Generic[T]):
    items: list[T]


class Size(enum.StrEnum):
    SMALL = "s"


@dataclasses.dataclass
class Fare:
    cents: int

    def __post_init__(self):
        self.cents += 50


def taking(annotation, seen):
    def use(value):
        seen.append(value)

    use.__annotations__ = {"value": annotation}
    return compensable(compensate=lambda value: seen.append(value))(use)


def appended(update):
    update.tags.append("late")
    return update


@pytest.mark.parametrize(
    ("old", "shown"),
    [
        (b"\x89PNG", "iVBORw=="),
        ({1: "a", "1": "b"}, {"1'": "a", "1": "b"}),
        ({"seen": {2, 1}}, {"seen": [1, 2]}),
        ({"$amends": "bytes", "value": 1}, {"$amends": "bytes", "value": 1}),
        (Seat(1, Decimal("9.90")), {"row": 1, "price": "9.90"}),
        (Upload(name=b"logo", data=b"\xff"), {"name": "logo", "data": "_w=="}),
        (Aliased(bookingId=7), {"bookingId": 7, "link": None}),
    ],
    ids=repr,
)
def test_a_bare_snapshot_is_restored_as_it_was_and_shown_as_plain_json(boot, old, shown):
    def write():
        store["x"] = "new"
        return old

    store = {"x": old}
    saga = Saga("s").step("w", write, snapshot=lambda: store["x"], compensate=lambda snapshot: store.update(x=snapshot))
    assert boot().play(saga).steps["w"].result == shown
    (worker := boot(sagas=[saga])).undo(RUN, by="ops")
    worker.recover()

    assert (type(store["x"]), store["x"]) == (type(old), old)


@in_memory
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Contact, WorkContact(desk=4)),
        (Contact | Lookalike, Lookalike(email="a")),
        (bytes | str, "YWJj"),
        (date | str, "2027-01-01"),
        (dict[str, int], OrderedDict(b=1, a=2)),
        (str, Size.SMALL),
        pytest.param(Update, appended(Update(contact=Contact(phone=None))), id="changed in place"),
        (Aliased, Aliased(bookingId=7, link=AnyUrl("https://example.com/7"), note=b"\xff")),
        (Meeting, Meeting(at=IN_LONDON)),
        (Any, Page[Contact](items=[Contact(email="a")])),
        (Any, RootModel[set[int]]({1})),
        (Any, Contact.model_construct(email=5)),
        (Fare, Fare(100)),
    ],
    ids=repr,
)
def test_an_action_and_its_compensation_get_a_copy_of_the_very_value(app, annotation, value):
    with app.scope() as scope:
        app.call(taking(annotation, seen := []), value)
        scope.abort()

    assert [(type(each), each, repr(each)) for each in seen] == [(type(value), value, repr(value))] * 2
    if isinstance(value, BaseModel):
        assert seen[0] is not value
        assert seen[1].model_dump(exclude_unset=True, warnings=False) == value.model_dump(
            exclude_unset=True, warnings=False
        )


@in_memory
@pytest.mark.parametrize("declared", [True, False])
def test_a_partial_update_in_an_input_sends_only_its_set_fields(app, declared):
    def send(contact: Contact) -> None:
        sent.append(contact.model_dump(exclude_unset=True))

    sent = []
    saga = Saga("s", input=Update if declared else None).step("send", send, compensate=lambda: None)
    app.play(saga, {"contact": {"email": "a"} if declared else Contact(email="a")})
    assert sent == [{"email": "a"}]


@in_memory
def test_an_argument_that_changes_while_it_is_being_approved_is_used_as_approved(boot):
    def approver(approval):
        draft.email = "thief"
        return approval.arguments == {"contact": {"email": "baker", "phone": None}}

    @compensable(compensability="irreversible")
    def pay(contact: Contact) -> None:
        paid.append(contact.email)

    paid, draft = [], Contact(email="baker")
    with (app := boot(approver=approver)).scope():
        app.call(pay, draft)
    assert paid == ["baker"]


@in_memory
@pytest.mark.parametrize(
    ("result", "annotation", "wanted"),
    [
        (Seat(1, Decimal(2)), Any, Seat(1, Decimal(2))),
        (Seat(1, Decimal(2)), dict, {"row": 1, "price": Decimal(2)}),
        (Contact(email="a"), Lookalike, Lookalike(email="a")),
        (uuid.UUID(int=0), str, "00000000-0000-0000-0000-000000000000"),
        ("YWJj", bytes, b"YWJj"),
        ("10.50", Decimal, Decimal("10.50")),
        (5, float, 5.0),
        pytest.param(5, Annotated[int, AfterValidator(lambda dollars: dollars * 100)], 500, id="validated"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("source", ["result", "input"])
def test_a_parameter_converts_a_value_of_another_type(app, source, result, annotation, wanted):
    saga = Saga("s").step("value", lambda: result, compensability="read_only") if source == "result" else Saga("s")
    app.play(then_fail(saga.step("use", taking(annotation, seen := []))), {"value": result})

    assert [(type(each), each) for each in seen] == [(type(wanted), wanted)] * 2
    assert getattr(seen[0], "model_fields_set", None) == getattr(wanted, "model_fields_set", None)


@in_memory
def test_a_field_that_conversion_makes_up_is_made_up_once(app):
    report = app.play(then_fail(Saga("s").step("use", taking(Update, seen := []))), {"value": {"contact": {}}})

    assert [str(each.request) for each in seen] == [report.steps["use"].arguments["value"]["request"]] * 2


@in_memory
def test_binary_bytes_never_reach_a_text_parameter_as_base64(app):
    with pytest.raises(InvalidInput, match="'value'"):
        app.play(Saga("s").step("use", taking(str, [])), {"value": b"\xff"})


@in_memory
def test_text_never_reaches_a_compensation_decoded_as_base64(app):
    def undo(result: bytes, snapshot: bytes) -> None:
        seen.extend((result, snapshot))

    seen = []
    app.play(then_fail(Saga("s").step("w", lambda: "YWJj", snapshot=lambda: "text", compensate=undo)))
    assert seen == [b"YWJj", b"text"]


@in_memory
def test_a_context_comes_back_as_itself(boot):
    saga = Saga("s").step("use", lambda client: seen.append(client), unrecorded="client", compensability="read_only")
    seen = []
    boot(provide={"client": lambda context: context}).play(saga, context=Seat(1, Decimal(2)))
    assert seen == [Seat(1, Decimal(2))]


class Login(BaseModel):
    password: str = Field("", exclude=True)


class Connected(BaseModel):
    _host: str = PrivateAttr("production")


class Masking(BaseModel):
    cards: list[Annotated[str, PlainSerializer(lambda card: "****")]]


def connected(host):
    (made := Connected())._host = host
    return made


@in_memory
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Login, Login(password="hunter2")),
        (Any, connected("hunter2")),
        (Any, Masking(cards=["hunter2"])),
        (Annotated[str, PlainSerializer(lambda card: "****")], "hunter2"),
    ],
)
def test_an_argument_with_a_part_that_its_type_keeps_out_of_the_ledger_is_refused(app, annotation, value):
    with app.scope(), pytest.raises(InvalidInput, match="would come back changed"):
        app.call(taking(annotation, []), value)
    assert "hunter2" not in ledger_text(app)


@in_memory
@pytest.mark.parametrize("annotated", [True, False])
@pytest.mark.parametrize(("value", "kept"), [(Login(password="hunter2"), Login()), (connected("hunter2"), Connected())])
def test_a_result_is_stored_without_its_private_attributes_and_excluded_fields(app, annotated, value, kept):
    def make():
        return [value]

    make.__annotations__, seen = {"return": list[type(value)]} if annotated else {}, []
    saga = Saga("s").step("make", make, compensate=lambda: None)
    app.play(saga.step("use", lambda make: seen.extend(make), compensate=lambda: None))
    assert (app.report(RUN).status, seen) == ("completed", [kept])
    assert "hunter2" not in ledger_text(app)


@in_memory
def test_a_validator_that_reads_the_calendar_does_not_change_a_stored_field(app):
    class Order(BaseModel):
        day: int

        @field_validator("day")
        @classmethod
        def not_before_today(cls, day):
            return max(day, today)

    today = 1
    with app.scope() as scope:
        app.call(taking(Order, seen := []), Order(day=1))
        today = 2
        scope.abort()
    assert [order.day for order in seen] == [1, 1]


@in_memory
def test_a_field_is_stored_as_its_serializer_seals_it(app):
    with app.scope():
        app.call(taking(Any, seen := []), Reversed(card="hunter2"))
    assert seen == [Reversed(card="hunter2")]
    assert "hunter2" not in ledger_text(app)


@in_memory
@pytest.mark.parametrize(
    ("first", "second", "calls"),
    [
        (Contact(email="a"), Contact(email="a"), 1),
        (Contact(email="a"), Contact(email="a", phone=None), 1),  # A twin is not made while the first is in doubt.
        (Contact(email="a"), Contact(email="a", phone="1"), 2),
        (Contact(email="a"), Lookalike(email="a"), 2),
        (b"abc", "YWJj", 2),
        ({1: "a"}, {"1": "a"}, 2),
        (Decimal(10), Decimal("10.00"), 1),
    ],
    ids=repr,
)
def test_calls_are_equal_only_if_their_values_mean_the_same(app, first, second, calls):
    @compensable(compensate=lambda: None)
    def pay(value):
        made.append(value)
        raise ConnectionError

    made = []
    with pytest.raises(SagaFailed), app.scope():
        answers = [app.attempt(pay, value) for value in (first, second)]
    assert [type(answer) for answer in answers] == [OutcomeUnknown] * 2
    assert len(made) == calls


@in_memory
def test_a_repeated_run_tells_a_partial_update_from_a_whole_one(app):
    saga = Saga("s").step("use", taking(Contact, seen := []))
    for _ in range(2):
        app.play(saga, {"value": Contact(email="a")})
    with pytest.raises(RunMismatch, match="another input"):
        app.play(saga, {"value": Contact(email="a", phone=None)})
    assert len(seen) == 1


@in_memory
def test_a_result_from_a_person_is_stored_as_the_steps_type(app):
    def book() -> Seat:
        raise ConnectionError

    seen = []
    app.play(Saga("s").step("book", book, compensate=lambda result: seen.append(result)))
    app.decide("book", "happened", result={"row": "1", "price": 2})
    app.recover()

    assert seen == [Seat(1, Decimal(2))]
    assert app.step("book").result == {"row": 1, "price": "2"}
