"""Several changes to one target: their order, other people's edits, and a model that corrects its call."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Literal

import pytest
from pydantic import BaseModel, Field, SecretStr

from amends import Compensation, Failed, InvalidInput, Saga, SagaFailed, Transient, compensable, tool_call
from support.app import RUN, sync_only
from support.processes import PATIENCE
from support.steps import refuse


class Files:
    def __init__(self, **texts):
        self.texts, self.locked = texts, 0

    def tool(self, name="write", **options):
        def restore(path: str, snapshot: str) -> None:
            if self.locked:
                self.locked -= 1
                raise Failed("the file is locked")
            self.texts[path] = snapshot

        def write(path: str, text: str) -> None:
            self.texts[path] = text

        defaults = {"snapshot": lambda path: self.texts[path], "compensate": restore}
        return compensable(name=name, **defaults | options)(write)


@pytest.mark.parametrize("options", [{}, {"external_id": lambda path: path}, {"target": lambda path: path}])
def test_an_earlier_write_is_not_undone_until_the_later_one_is(app, options):
    files = Files(a="v0", b="v0")
    write = files.tool(**options)
    with app.scope() as scope:
        for path, text in (("b", "v1"), ("a", "v1"), ("a", "v2")):
            app.call(write, path, text)
        files.locked = 1
        scope.abort()
    assert (files.texts, scope.report.compensated) == ({"a": "v2", "b": "v0"}, ["write"])

    app.decide("write#3", "retry")
    app.recover()
    assert (files.texts, app.report(RUN).status) == ({"a": "v0", "b": "v0"}, "compensated")


def test_an_explicit_target_orders_different_tools_whatever_their_priority(app):
    undone = []
    first, second = (
        compensable(
            name=name, target=lambda: "seat 1A", priority=priority, compensate=lambda name=name: undone.append(name)
        )(lambda: None)
        for name, priority in (("hold", 5), ("upgrade", 0))
    )
    with app.scope() as scope:
        app.call(first)
        app.call(second)
        scope.abort()
    assert undone == ["upgrade", "hold"]


def test_steps_of_a_saga_that_run_one_function_share_its_targets(app):
    texts, locked = {"a": "v0"}, [True]

    def write(path, text):
        texts[path] = text

    def restore(path, snapshot):
        if locked and locked.pop():
            raise Failed("the file is locked")
        texts[path] = snapshot

    saga = Saga("edit")
    for text in ("v1", "v2"):
        arguments = lambda text=text: {"path": "a", "text": text}  # noqa: E731
        saga = saga.step(text, write, args=arguments, snapshot=lambda path: texts[path], compensate=restore)
    app.play(saga.step("publish", refuse, compensate=lambda: None))
    assert texts == {"a": "v2"}
    app.decide("v2", "retry")
    app.recover()
    assert (texts, app.report(RUN).status) == ({"a": "v0"}, "compensated")


@sync_only
def test_writes_to_one_target_are_made_one_at_a_time(app):
    texts, began, may_end, overlaps = {"a": "v0", "b": "v0"}, threading.Event(), threading.Event(), []

    @compensable(snapshot=lambda path: texts[path], compensate=lambda path, snapshot: texts.update({path: snapshot}))
    def write(path: str, text: str) -> None:
        if text == "slow":
            began.set()
            assert may_end.wait(PATIENCE)
        else:
            overlaps.append((path, not may_end.is_set()))
        texts[path] = text

    with app.scope() as scope, ThreadPoolExecutor() as pool:
        slow = pool.submit(scope.bind(write), "a", "slow")
        assert began.wait(PATIENCE)
        same = pool.submit(scope.bind(write), "a", "quick")
        pool.submit(scope.bind(write), "b", "quick").result(PATIENCE)
        may_end.set()
        slow.result(PATIENCE), same.result(PATIENCE)
        assert texts == {"a": "quick", "b": "quick"}
        scope.abort()
    assert overlaps == [("b", True), ("a", False)]
    assert (texts, scope.report.status) == ({"a": "v0", "b": "v0"}, "compensated")


def test_a_snapshot_is_not_restored_over_someone_elses_edit(app):
    files = Files(a="v0")
    with app.scope() as scope:
        app.call(files.tool(), "a", "ours")
        files.texts["a"] = "theirs"
        scope.abort()
    step = scope.report.steps["write"]
    assert (files.texts, step.compensation) == ({"a": "theirs"}, "conflict")
    assert [(change.expected, change.found) for change in step.diff] == [("ours", "theirs")]

    app.decide("write", "force")
    app.recover()
    assert (files.texts, app.report(RUN).status) == ({"a": "v0"}, "compensated")


def test_reread_false_turns_the_snapshots_guard_off(app):
    files = Files(a="v0")
    restore = Compensation(lambda path, snapshot: files.texts.update({path: snapshot}), reread=False)
    with app.scope() as scope:
        app.call(files.tool(compensate=restore), "a", "ours")
        files.texts["a"] = "theirs"
        scope.abort()
    assert (files.texts, scope.report.status) == ({"a": "v0"}, "compensated")


@pytest.mark.parametrize(
    ("made_again", "status", "text"), [(False, "compensated", "v0"), (True, "needs_attention", "new")]
)
def test_a_deleted_target_is_restored_unless_someone_has_made_it_again(app, made_again, status, text):
    texts = {"a": "v0"}

    @compensable(snapshot=lambda path: texts[path], compensate=lambda path, snapshot: texts.update({path: snapshot}))
    def delete(path: str) -> None:
        del texts[path]

    with app.scope() as scope:
        app.call(delete, "a")
        texts.update({"a": "new"} if made_again else {})
        scope.abort()
    assert (scope.report.status, texts) == (status, {"a": text})


def test_a_version_that_the_runs_own_undo_raised_is_no_conflict(app):
    page = {"text": "v0", "etag": 0}

    def put(text: str) -> None:
        page.update(text=text, etag=page["etag"] + 1)

    write = compensable(snapshot=lambda: dict(page), compensate=lambda snapshot: put(snapshot["text"]))(put)
    with app.scope() as scope:
        for text in ("v1", "v2", "v3"):
            app.call(write, text)
        scope.abort()
    assert (page["text"], scope.report.status) == ("v0", "compensated")


class Change(BaseModel):
    reservation: str
    card: str


def booking_tools():
    def charge(card):
        if card == "expired":
            raise Failed("that card has expired")

    @compensable(compensate=lambda: None)
    def change(reservation: str, card: str) -> None:
        charge(card)

    @compensable(compensate=lambda: None)
    def change_by_model(request: Change) -> None:
        charge(request.card)

    @compensable(compensate=lambda: None)
    def pay(amount: Decimal, card: str) -> None:
        charge(card)

    @compensable(compensability="irreversible", approval=False)
    def issue(reservation: str, card: str) -> None:
        charge(card)

    return {tool.__name__: tool for tool in (change, change_by_model, pay, issue)}


@pytest.mark.parametrize(
    ("tool", "refused", "then", "made_good"),
    [
        ("change", ("R1", "expired"), ("R1", "visa"), True),
        ("change", ("R1", "expired"), ("R2", "visa"), False),
        ("issue", ("R1", "expired"), ("R1", "visa"), True),
        ("change_by_model", (Change(reservation="R1", card="expired"),), (Change(reservation="R1", card="v"),), True),
        ("change_by_model", (Change(reservation="R1", card="expired"),), (Change(reservation="R2", card="v"),), False),
        ("pay", ("900", "expired"), ("900", "visa"), False),
    ],
)
def test_a_corrected_call_on_the_same_target_makes_a_failure_good(app, tool, refused, then, made_good):
    call = booking_tools()[tool]
    with suppress(SagaFailed), app.scope() as scope:
        assert isinstance(app.attempt(call, *refused), Failed)
        app.call(call, *then)
    assert scope.report.status == ("completed" if made_good else "compensated")
    assert scope.report.steps[tool].made_good_by == (f"{tool}#2" if made_good else None)
    assert (f"made good by {tool}#2" in str(scope.report)) == made_good


class Payment(BaseModel):
    currency: Literal["usd", "eur"]
    team: str = "main"
    payee: str
    card: str


@sync_only
@pytest.mark.parametrize("shape", ["choice", "default", "model", "snapshot of everything"])
@pytest.mark.parametrize(("payee", "status"), [("bob", "completed"), ("amy", "compensated")])
def test_only_text_that_names_something_ends_a_target(app, shape, payee, status):
    def pay(card):
        if card == "expired":
            raise Failed("declined")

    def by_choice(currency: Literal["usd", "eur"] | None, payee: str, card: str):
        pay(card)

    def by_default(team: str = "main", payee: str = "", card: str = ""):
        pay(card)

    def by_model(payment: Payment):
        pay(payment.card)

    plain = compensable(compensate=lambda: None)
    call = {
        "choice": partial(plain(by_choice), "usd"),
        "default": plain(by_default),
        "model": lambda **fields: by_payment(Payment(currency="usd", **fields)),
        "snapshot of everything": compensable(snapshot=lambda: 0, compensate=lambda snapshot: None)(by_default),
    }[shape]
    by_payment = plain(by_model)
    with suppress(SagaFailed), app.scope() as scope:
        assert isinstance(app.attempt(call, payee="bob", card="expired"), Failed)
        app.call(call, payee=payee, card="visa")
    assert scope.report.status == status


def test_a_correction_makes_good_a_call_whose_alternative_failed_too(app):
    @compensable(snapshot=lambda reservation: "booked", compensate=lambda snapshot: None)
    def rebook_by_phone(reservation: str, card: str) -> None:
        refuse()

    @compensable(compensate=lambda: None, alternatives=[rebook_by_phone])
    def rebook(reservation: str, card: str) -> None:
        if card == "expired":
            refuse()

    with app.scope() as scope:
        assert isinstance(app.attempt(rebook, "R1", "expired"), Failed)
        app.call(rebook, "R1", "visa")
    assert (scope.report.status, scope.report.steps["rebook"].made_good_by) == ("completed", "rebook#2")


def test_a_success_before_the_failure_does_not_make_it_good(app):
    change = booking_tools()["change"]
    with pytest.raises(SagaFailed), app.scope() as scope:
        app.call(change, "R1", "visa")
        app.attempt(change, "R1", "expired")
    assert scope.report.compensated == ["change"]


@sync_only
def test_a_call_of_the_same_turn_is_no_correction(app):
    change = booking_tools()["change"]
    with pytest.raises(SagaFailed), app.scope() as scope:
        for id, card in enumerate(("expired", "visa")):
            with suppress(Failed), tool_call(str(id), turn=1):
                change("R1", card)
    assert scope.report.compensated == ["change#2"]


def test_a_target_that_is_not_text_is_refused_before_the_call(app):
    files = Files(a="v0")
    with app.scope(), pytest.raises(InvalidInput, match="target must be text"):
        app.call(files.tool(target=lambda: None), "a", "v1")
    assert files.texts == {"a": "v0"}


class Account(BaseModel):
    number: int = Field(repr=False)


class Transfer(BaseModel):
    to: Account
    amount: Decimal
    currency: str
    card: str


@pytest.mark.parametrize(
    ("account", "amount", "status"), [(1, "10.00", "completed"), (2, "10", "compensated"), (1, "11", "compensated")]
)
def test_the_fields_of_a_lone_model_name_a_target_by_their_values_and_not_as_they_print(app, account, amount, status):
    @compensable(compensate=lambda: None)
    def send(transfer: Transfer) -> None:
        if transfer.card == "expired":
            refuse()

    with suppress(SagaFailed), app.scope() as scope:
        app.attempt(send, Transfer(to=Account(number=1), amount="10", currency="EUR", card="expired"))
        app.call(send, Transfer(to=Account(number=account), amount=amount, currency="EUR", card="visa"))
    assert scope.report.status == status


def test_a_target_that_cannot_be_read_is_neither_taken_to_be_unchanged_nor_forced_unseen(app):
    files, reads, limited = Files(a="v0"), [], True

    def read(path):
        reads.append(path)
        if len(reads) > 1 and limited:
            raise Transient("rate limited")
        return files.texts[path]

    with app.scope() as scope:
        app.call(files.tool(snapshot=read), "a", "ours")
        files.texts["a"] = "theirs"
        scope.abort()
    assert (files.texts, app.choices()) == ({"a": "theirs"}, {"write": {"retry", "compensated", "leave"}})

    limited = False
    app.decide("write", "retry")
    app.recover()
    assert (files.texts, app.step("write").compensation) == ({"a": "theirs"}, "conflict")
    assert [change.found for change in app.step("write").diff] == ["theirs"]


@pytest.mark.parametrize(("edit", "status"), [({}, "compensated"), ({"db": "theirs"}, "needs_attention")])
def test_the_guard_stores_no_secret_that_the_step_wrote(app, edit, status):
    vault = {"db": "the old one"}

    @compensable(snapshot=lambda name: vault[name], compensate=lambda name, snapshot: vault.update({name: snapshot}))
    def set_secret(name: str, value: SecretStr) -> None:
        vault[name] = value.get_secret_value()

    with app.scope() as scope:
        app.call(set_secret, "db", SecretStr("the new one"))
        vault.update(edit)
        scope.abort()
    app.orchestrator.export(exported := io.StringIO())
    assert (scope.report.status, vault) == (status, edit or {"db": "the old one"})
    assert "the new one" not in exported.getvalue()


def test_a_lookup_long_after_the_call_does_not_vouch_for_the_target(app, clock):
    texts, reachable = {"a": "v0"}, []

    def write() -> None:
        texts["a"] = "ours"
        raise ConnectionResetError

    def find():
        return reachable[0]

    restore = lambda snapshot: texts.update(a=snapshot)  # noqa: E731
    app.play(Saga("edit").step("write", write, snapshot=lambda: texts["a"], lookup=find, compensate=restore))
    clock.advance(3600)
    texts["a"] = "theirs"
    reachable.append(True)
    app.recover()
    assert (texts, app.step("write").compensation) == ({"a": "theirs"}, "conflict")


def test_another_tools_undo_of_the_same_record_is_no_conflict(app):
    record = {"title": "t0", "body": "b0", "etag": 0}

    def setter(field):
        def put(text: str) -> None:
            record.update({field: text, "etag": record["etag"] + 1})

        return compensable(name=field, snapshot=lambda: dict(record), compensate=lambda snapshot: put(snapshot[field]))(
            put
        )

    with app.scope() as scope:
        app.call(setter("title"), "t1")
        app.call(setter("body"), "b1")
        scope.abort()
    assert (record["title"], record["body"], scope.report.status) == ("t0", "b0", "compensated")
