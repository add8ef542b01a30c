"""A call is its tool and the arguments that its caller passed, secrets included and defaults not."""

import io
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from functools import partial, wraps
from typing import Any

import pytest
from pydantic import BaseModel, Field, SecretStr, validate_call

from amends import (
    AmbiguousCall,
    ApprovalRequired,
    Failed,
    OutcomeUnknown,
    RunMismatch,
    Saga,
    SagaFailed,
    compensable,
    tool_call,
)
from support.app import RUN, sync_only
from support.ledgers import in_memory, ledger_text
from support.steps import IRREVERSIBLE, then_fail
from support.world import REFUSED


def charges(made, default=None, **options):
    """The tool `charge` as one deploy has it. With no `default`, it has no `currency` yet."""

    def without_currency(amount: int) -> None:
        made.append((amount, None))

    def with_currency(amount: int, currency: str = default) -> None:
        made.append((amount, currency))

    options = options or {"compensate": lambda amount: made.append((-amount, None))}
    return compensable(name="charge", **options)(with_currency if default else without_currency)


@pytest.mark.parametrize("known_by", ["replay", "call id"])
@pytest.mark.parametrize(
    ("old_default", "passed_then", "new_default", "passed_now"),
    [
        pytest.param(None, [], "EUR", [], id="a default is added"),
        pytest.param(None, [], "EUR", ["EUR"], id="a default is added and spelled out"),
        pytest.param("EUR", [], "USD", [], id="a default changes"),
        pytest.param("EUR", [], "USD", ["EUR"], id="the old default is now passed"),
        pytest.param("EUR", ["USD"], "USD", [], id="what was passed is now the default"),
    ],
)
def test_a_deploy_that_touches_a_default_repeats_no_call(
    boot, known_by, old_default, passed_then, new_default, passed_now
):
    made, call_id = [], "c1" if known_by == "call id" else None
    old, new = charges(made, old_default), charges(made, new_default)
    with (app := boot(tools=[old])).scope() as scope:
        app.call(old, 120, *passed_then, call_id=call_id)
        scope.suspend()
    first = list(made)
    with (app := boot(tools=[new])).scope(replay=None if call_id else True) as scope:
        app.call(new, 120, *passed_now, call_id=call_id)

    assert (scope.report.status, made, len(first)) == ("completed", first, 1)


@in_memory
@pytest.mark.parametrize(("passed_then", "passed_now"), [(["EUR"], []), ([], ["USD"]), (["GBP"], [])])
def test_a_call_in_another_currency_is_another_call_after_a_default_changes(boot, passed_then, passed_now):
    made = []
    old, new = charges(made, "EUR"), charges(made, "USD")
    with (app := boot(tools=[old])).scope() as scope:
        app.call(old, 120, *passed_then)
        scope.suspend()
    with (app := boot(tools=[new])).scope(replay=True):
        app.call(new, 120, *passed_now)

    assert made == [(120, *(passed_then or ["EUR"])), (120, "USD")]


@in_memory
def test_a_resumed_call_whose_framework_fills_in_a_new_default_is_made_as_approved(boot):
    made = []
    old, new = charges(made, "EUR", **IRREVERSIBLE), charges(made, "USD", **IRREVERSIBLE)
    with (app := boot(tools=[old])).scope(), pytest.raises(ApprovalRequired):
        app.call(old, 120, "EUR", call_id="c1")
    app.grant()
    with (app := boot(tools=[new])).scope():
        app.call(new, 120, "USD", call_id="c1")

    assert made == [(120, "EUR")]


@in_memory
def test_a_call_of_unknown_outcome_is_not_repeated_after_a_default_is_added(boot):
    made = []

    def lose_reply() -> None:
        raise ConnectionResetError

    options = {"compensate": lambda: None, "verify": lose_reply}
    old, new = charges(made, **options), charges(made, "EUR", **options)
    for tool in (old, new):
        with (app := boot(tools=[tool])).scope() as scope:
            assert isinstance(app.attempt(tool, 120), OutcomeUnknown)
            scope.suspend()

    assert made == [(120, None)]


@in_memory
def test_spelling_out_a_default_makes_no_other_call(app):
    made = []
    charge = charges(made, "EUR", **IRREVERSIBLE)
    with app.scope(), pytest.raises(ApprovalRequired):
        app.call(charge, 120)
    app.grant()
    with app.scope():
        app.call(charge, 120, "EUR")

    assert made == [(120, "EUR")]


@pytest.mark.parametrize("way_in", ["saga", "scope"])
def test_a_default_is_neither_stored_nor_shown(boot, way_in):
    used, proposed = [], []

    @compensable(**IRREVERSIBLE, check=lambda api_key: used.append(api_key))
    def pay(amount: int, api_key: str = "sk_live_TOPSECRET") -> None:
        used.append(api_key)

    app = boot(policy=lambda proposal: proposed.append(proposal.arguments))
    if way_in == "saga":
        app.play(Saga("s").step("pay", pay), {"amount": 5})
    else:
        with app.scope(atomic=False), pytest.raises(ApprovalRequired):
            app.call(pay, 5)
    assert app.approvals()[0].arguments == app.step("pay").arguments == {"amount": 5}
    assert proposed[0] == {"amount": 5, "api_key": "sk_live_TOPSECRET"}
    app.grant()
    app.recover()

    app.orchestrator.export(exported := io.StringIO())
    assert used == ["sk_live_TOPSECRET"] * 2
    assert "TOPSECRET" not in exported.getvalue()


@pytest.mark.parametrize("way_in", ["saga", "scope"])
def test_a_changed_default_blocks_an_approved_call_until_it_is_put_back(boot, way_in):
    made = []

    def deploy(default):
        tool = charges(made, default, **IRREVERSIBLE)
        return tool, (saga := Saga("s").step("charge", tool)), boot(tools=[tool], sagas=[saga])

    tool, saga, app = deploy("EUR")
    if way_in == "saga":
        app.play(saga, {"amount": 120})
    else:
        with app.scope(atomic=False), pytest.raises(ApprovalRequired):
            app.call(tool, 120)
    app.grant()

    (report,) = deploy("USD")[2].recover()
    assert (report.status, made) == ("needs_attention", [])
    assert "default for 'currency'" in report.todo[0].text
    (report,) = deploy("EUR")[2].recover()
    assert (report.status, made) == ("completed", [(120, "EUR")])


@in_memory
def test_a_scope_is_not_entered_where_a_waiting_calls_default_has_changed(boot):
    made = []
    old, new = charges(made, "EUR", **IRREVERSIBLE), charges(made, "USD", **IRREVERSIBLE)
    with (app := boot(tools=[old])).scope(), pytest.raises(ApprovalRequired):
        app.call(old, 120)
    app.grant()

    with pytest.raises(RunMismatch, match="currency"), (app := boot(tools=[new])).scope():
        app.call(new, 120)
    assert made == []


@pytest.mark.parametrize(("names_it", "status"), [(True, "needs_attention"), (False, "compensated")])
def test_a_changed_default_blocks_only_a_compensation_that_names_it(boot, names_it, status):
    made = []
    refund = (lambda currency: made.append(currency)) if names_it else (lambda: made.append("refund"))
    old, new = charges(made, "EUR", compensate=refund), charges(made, "USD", compensate=refund)
    with (app := boot(tools=[old])).scope():
        app.call(old, 120)
    app.undo(RUN, by="ops")

    (report,) = boot(tools=[new]).recover()
    assert (report.status, made[1:]) == (status, [] if names_it else ["refund"])


@in_memory
def test_a_default_that_is_another_object_in_each_process_blocks_nothing(boot):
    got = []

    def deploy():
        sentinel = object()

        @compensable(compensate=lambda note: got.append(note is sentinel), approval=True)
        def send(note=sentinel) -> None:
            got.append(note is sentinel)

        return boot(sagas=[Saga("s").step("send", send)])

    app = deploy()
    app.play(app.orchestrator.sagas[0])
    app.grant()
    deploy().recover()
    app.undo(RUN, by="ops")
    deploy().recover()

    assert (app.report(RUN).status, got) == ("compensated", [True, True])


@in_memory
def test_an_alternative_gets_the_default_of_the_tool_that_it_stands_in_for(app):
    made = []

    @compensable(compensate=lambda currency: made.append(f"undo {currency}"))
    def invoice(amount: int, currency: str) -> None:
        made.append(currency)

    @compensable(compensate=lambda: None, alternatives=[invoice])
    def charge(amount: int, currency: str = "EUR") -> None:
        raise Failed("declined")

    with app.scope() as scope:
        app.call(charge, 120)
        scope.abort()

    assert made == ["EUR", "undo EUR"]


@in_memory
def test_a_value_pinned_by_a_partial_is_not_filled_by_name(app, world):
    made = []

    def move(amount: int, account: str) -> None:
        made.append((amount, account))

    saga = (
        Saga("s")
        .step("fee", partial(move, account="house"), compensate=lambda account: made.append(("back", account)))
        .step("pay", move, compensate=partial(move, account="escrow"))
    )
    world.script("hotel", REFUSED)
    app.play(world.saga("hotel", saga), {"amount": 5, "account": "customer"})

    assert made == [(5, "house"), (5, "customer"), (5, "escrow"), ("back", "house")]


class Payee(BaseModel):
    iban: SecretStr


@pytest.mark.parametrize("wrap", [SecretStr, str, lambda iban: Payee(iban=iban)], ids=["secret", "text", "model"])
def test_an_approval_binds_a_secret(app, wrap):
    paid = []

    @compensable(**IRREVERSIBLE, unrecorded=["payee"])
    def wire(amount: int, payee) -> None:
        paid.append(payee)

    with app.scope(), pytest.raises(ApprovalRequired):
        app.call(wire, 900, wrap("PAYEE_A"))
    app.grant()
    with app.scope():
        assert isinstance(app.attempt(wire, 900, wrap("PAYEE_B")), ApprovalRequired)
        app.call(wire, 900, wrap("PAYEE_A"))

    app.orchestrator.export(exported := io.StringIO())
    assert paid == [wrap("PAYEE_A")]
    assert "PAYEE" not in exported.getvalue()


@in_memory
def test_one_payees_success_does_not_hide_anothers_failure(app):
    paid = []

    @compensable(compensate=lambda: paid.clear())
    def pay(amount: int, iban: SecretStr) -> None:
        if iban.get_secret_value() == "A":
            raise Failed("account closed")
        paid.append(amount)

    with pytest.raises(SagaFailed), app.scope():
        for iban in "AB":
            with suppress(Failed):
                app.call(pay, 900, SecretStr(iban))

    assert (app.report(RUN).status, paid) == ("compensated", [])


@in_memory
def test_one_secret_has_another_digest_in_each_run(app):
    @compensable(compensate=lambda: None)
    def log_in(password: SecretStr) -> None: ...

    for run_id in ("one", "other"):
        with app.scope(run_id):
            app.call(log_in, SecretStr("hunter2"))

    one, other = ([e.event for e in app.history(id) if e.type == "step_added"] for id in ("one", "other"))
    assert one[0].fingerprint != other[0].fingerprint


NOON = datetime(2027, 3, 1, 12, tzinfo=UTC)


EQUALS = [
    (Decimal, 10, "10.00"),
    (Any, {"amount": 10}, {"amount": 10.0}),
    (set[int], [0, 8], [8, 0]),
    (Any, {0, 8}, {8, 0}),
    (datetime, NOON, NOON.astimezone(timezone(timedelta(hours=9)))),
]


@in_memory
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


@in_memory
def test_a_policy_sees_defaults_and_pinned_values_but_no_secret(boot):
    def drop(region, db: str, env: str, at=NOON, token: str = "t", key=SecretStr("k"), **more) -> None: ...  # noqa: B008

    def restore(db: str, env: str, force: bool = True) -> None: ...

    seen = []
    app = boot(policy=lambda proposal: seen.append(proposal.arguments), provide={"token": lambda context: "t"})
    action, undo = partial(drop, "eu", env="prod", dry=False), partial(restore, env="spare")
    saga = Saga("s").step("drop", action, compensate=undo, unrecorded=["token"])
    app.play(then_fail(saga), {"db": "orders"})

    made = {"region": "eu", "db": "orders", "env": "prod", "at": "2027-03-01T12:00:00Z", "dry": False}
    assert (seen[0], seen[-1]) == (made, made | {"env": "spare", "force": True})
    assert app.step("drop").arguments == {"db": "orders"}


@in_memory
def test_a_default_that_a_policys_error_quotes_is_masked(boot):
    def policy(proposal):
        raise ValueError(proposal.arguments)

    app = boot(policy=policy)
    app.play(Saga("s").step("pay", lambda api_key="sk_live_TOPSECRET": None, compensate=lambda: None))
    assert "api_key" in app.step("pay").error
    assert "TOPSECRET" not in ledger_text(app)


@in_memory
def test_a_decorator_sees_an_omitted_argument_as_omitted(app):
    made = []

    def for_tenant(fn):
        return wraps(fn)(lambda **given: fn(**{"hotel": "tenant's", **given}))

    @compensable(compensate=lambda nights: made.append(-nights))
    @for_tenant
    @validate_call
    def book(hotel: str = "shared", nights: int = Field(default=3), guests: list[str] = Field(default_factory=list)):  # noqa: B008
        made.append((hotel, nights, guests))

    with app.scope() as scope:
        app.call(book)
        scope.abort()
    assert made == [("tenant's", 3, []), -3]


class Order(BaseModel):
    amount: int
    currency: str = "usd"


def charging(made, error=None):
    @compensable(compensate=lambda: None, unrecorded=["token"])
    def charge(order: Order, token: str) -> int:
        made.append(token)
        if error:
            raise error
        return len(made)

    return charge


REFRESHED = pytest.param((Order(amount=5), "new"), "the unrecorded value of 'token'", id="token")
RELOADED = pytest.param((Order(amount=5, currency="usd"), "old"), "which fields of 'order' are set", id="set fields")


@sync_only
@pytest.mark.parametrize(("twin", "difference"), [REFRESHED, RELOADED])
@pytest.mark.parametrize("known_by", ["nothing", "replay", "id", "id and turn"])
def test_the_twin_of_an_earlier_entrys_call_is_replayed_or_refused(boot, twin, difference, known_by):
    charge = charging(made := [])
    for arguments in ((Order(amount=5), "old"), twin):
        with (app := boot(tools=[charge])).scope(replay=known_by == "replay" or None) as scope:
            with tool_call("c1" if "id" in known_by else "", turn=1 if "turn" in known_by else None):
                answer = app.attempt(charge, *arguments)
            scope.suspend()

    assert made == ["old"]
    if known_by == "id and turn" or (known_by != "nothing" and "fields" in difference):
        assert answer == 1
    else:
        assert (type(answer), answer.result) == (AmbiguousCall, 1)
        assert difference in str(answer)


@in_memory
@pytest.mark.parametrize(("twin", "difference"), [REFRESHED, RELOADED])
def test_the_twin_of_a_call_in_doubt_is_not_made(app, twin, difference):
    charge = charging(made := [], TimeoutError())
    with pytest.raises(SagaFailed), app.scope():
        answers = [app.attempt(charge, *arguments) for arguments in ((Order(amount=5), "old"), twin)]
    assert (made, type(answers[1])) == (["old"], OutcomeUnknown)
    assert difference in str(answers[1])


@in_memory
@pytest.mark.parametrize(("error", "calls"), [(None, ["old"]), (Failed("401"), ["old", "new"])])
def test_a_twin_is_made_under_one_call_id_only_if_the_first_had_no_effect(app, error, calls):
    charge = charging(made := [], error)
    with app.scope(atomic=False):
        for token in ("old", "new"):
            app.attempt(charge, Order(amount=5), token, call_id="c1")
    assert made == calls


@in_memory
@pytest.mark.parametrize("replay", [True, False])
def test_secret_payees_of_one_amount_are_each_paid(app, replay):
    charge = charging(made := [])
    for payees, is_replay in (("AB", None), ("ABC" if replay else "C", replay)):
        with app.scope(replay=is_replay) as scope:
            for payee in payees:
                app.call(charge, Order(amount=5), payee)
            scope.suspend()
    assert made == ["A", "B", "C"]


@in_memory
@pytest.mark.parametrize(("note", "calls"), [((), 1), (("gift",), 2)])
def test_a_dataclass_that_gains_a_defaulted_field_is_the_same_call(boot, note, calls):
    made = []
    for deployed in (False, True):

        @dataclass
        class Basket:
            amount: int
            if deployed:
                note: str = ""

        @compensable(compensate=lambda: None)
        def charge(basket: Basket) -> None:
            made.append(basket)

        with (app := boot(tools=[charge])).scope(replay=True) as scope:
            app.call(charge, Basket(5, *(note if deployed else ())))
            scope.suspend()
    assert len(made) == calls


@in_memory
@pytest.mark.parametrize("way", ["method", "listed method", "closure"])
def test_an_approval_is_spent_only_by_the_customer_that_it_was_given_for(boot, way):
    paid = []

    class Wallet:
        def __init__(self, who):
            self.who = who

        @compensable(**IRREVERSIBLE)
        def pay(self, amount: int) -> None:
            paid.append(self.who)

    def wallet(who):
        if way != "closure":
            return Wallet(who).pay
        return compensable(name="pay", **IRREVERSIBLE)(lambda amount: paid.append(who))

    def restart():
        return boot(tools=[Wallet.pay] if way == "listed method" else [wallet("amy")])

    with (app := restart()).scope(), pytest.raises(ApprovalRequired):
        app.call(wallet("amy"), 5)
    app.grant()
    with app.scope(), pytest.raises(RunMismatch, match="other text or ids"):
        app.call(wallet("bob"), 5)
    with (app := restart()).scope():
        app.call(wallet("amy"), 5)
    assert paid == ["amy"]
