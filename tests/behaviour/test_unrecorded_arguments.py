"""An unrecorded argument is the object that was passed, later `provide`'s, and never the parameter's default."""

import pytest
from pydantic import SecretStr

from amends import ApprovalRequired, InvalidInput, Saga, compensable
from support.app import RUN
from support.ledgers import in_memory


@pytest.fixture
def dropped():
    return []


@pytest.fixture
def drop_table(dropped):
    @compensable(compensability="irreversible")
    def drop_table(table: str, dsn: SecretStr = SecretStr("production")) -> None:  # noqa: B008
        dropped.append(dsn.get_secret_value())

    return drop_table


def approve_for_later(app, tool, *args):
    with app.scope(atomic=False), pytest.raises(ApprovalRequired):
        app.call(tool, *args)
    app.grant()


def providing(dsn):
    return {"dsn": lambda context: SecretStr(dsn)}


def test_a_worker_without_the_passed_secret_is_blocked_until_one_can_provide_it(boot, drop_table, dropped):
    approve_for_later(boot(tools=[drop_table]), drop_table, "users", SecretStr("staging"))

    (report,) = boot(tools=[drop_table]).recover()
    assert (report.status, dropped) == ("needs_attention", [])
    assert "provide={'dsn'" in report.todo[0].text

    (report,) = boot(tools=[drop_table], provide=providing("staging")).recover()
    assert (report.status, dropped) == ("completed", ["staging"])


def test_a_call_is_not_made_with_another_secret_than_was_approved(boot, drop_table, dropped):
    approve_for_later(boot(tools=[drop_table]), drop_table, "users", SecretStr("staging"))
    (report,) = boot(tools=[drop_table], provide=providing("production")).recover()

    assert (report.steps["drop_table"].status, dropped) == ("failed", [])
    assert "not the value that its caller passed" in report.steps["drop_table"].message


@in_memory
def test_the_orchestrator_that_was_passed_a_secret_makes_the_approved_call_with_it(app, drop_table, dropped):
    approve_for_later(app, drop_table, "users", SecretStr("staging"))
    app.recover()

    assert dropped == ["staging"]


@in_memory
@pytest.mark.parametrize("passed", [[], [SecretStr("production")]], ids=["left out", "spelled out"])
def test_a_worker_uses_the_default_that_the_call_meant(boot, drop_table, dropped, passed):
    approve_for_later(boot(), drop_table, "users", *passed)
    boot(tools=[drop_table]).recover()

    assert dropped == ["production"]


@in_memory
def test_a_provided_credential_that_nobody_passed_may_be_rotated(boot, drop_table, dropped):
    approve_for_later(boot(provide=providing("old")), drop_table, "users")
    boot(tools=[drop_table], provide=providing("new")).recover()

    assert dropped == ["new"]


@compensable(compensate=lambda bucket, name: bucket.pop(name), unrecorded=["bucket"])
def upload(name: str, bucket=None) -> None:
    bucket[name] = "ours"


def test_each_compensation_gets_the_object_that_its_action_was_passed(boot):
    eu, asia, us = {}, {}, {"a": "theirs", "b": "theirs"}
    with (app := boot(provide={"bucket": lambda context: us})).scope() as scope:
        app.call(upload, "a", eu)
        app.call(upload, "b", asia)
        scope.abort()

    assert (scope.report.status, eu, asia, us) == ("compensated", {}, {}, {"a": "theirs", "b": "theirs"})


@in_memory
def test_once_the_scope_has_closed_a_compensation_gets_the_provided_object(boot):
    closed, fresh = {}, {"a": "ours"}
    with (app := boot(provide={"bucket": lambda context: fresh})).scope() as scope:
        app.call(upload, "a", closed)
        scope.suspend()
    with app.scope() as scope:
        scope.abort()

    assert (closed, fresh) == ({"a": "ours"}, {})


@in_memory
def test_with_neither_the_object_nor_provide_a_compensation_is_blocked(boot):
    eu = {}
    with (app := boot(provide={"bucket": lambda context: eu})).scope():
        app.call(upload, "a", eu)
    app.undo(RUN, by="ops")

    (report,) = boot(tools=[upload]).recover()
    assert (report.status, report.todo[0].reason, eu) == ("needs_attention", "definition", {"a": "ours"})


@in_memory
def test_a_key_hook_gets_the_secret_of_its_own_call(boot, world):
    @compensable(compensate=lambda: None, idempotency_key=lambda card: f"card-{card.get_secret_value()[-1]}")
    def charge(card: SecretStr) -> None: ...

    with (app := boot(provide={"card": lambda context: SecretStr("0")})).scope() as scope:
        app.call(charge, SecretStr("4241"))
        app.call(charge, SecretStr("4242"))

    assert [step.key for step in scope.report.steps.values()] == ["card-1", "card-2"]


@in_memory
def test_an_unrecorded_parameter_cannot_come_in_the_input(app):
    saga = Saga("s").step("login", lambda password="": None, unrecorded="password", compensate=lambda: None)
    with pytest.raises(InvalidInput, match="provide="):
        app.play(saga, {"password": "hunter2"})
    assert app.runs() == []
