"""Error text loses a call's secrets, and the passwords and query values of URLs."""

import io
import json
from functools import partial
from urllib.parse import quote, quote_plus

import pytest
from pydantic import SecretStr

from amends import Failed, MemoryLedger, Orchestrator, OutcomeUnknown, Saga, compensable
from amends.testing import FakeClock
from support.app import RUN

KEY = "sk live/TOP+SECRET'é"


def stored(app):
    app.orchestrator.export(out := io.StringIO())
    return out.getvalue() + str(app.report(RUN)) + app.report(RUN).model_dump_json()


def refuse(key):
    try:
        raise ValueError(f"rejected {key!r} as {json.dumps(key)}, {key.encode()}, {quote(key)} or {quote_plus(key)}")
    except ValueError as error:
        raise Failed(f"the key {key} is not valid") from error


def secret(key: SecretStr) -> None:
    refuse(key.get_secret_value())


def plain(key: str) -> None:
    refuse(key)


def with_default(key: str = KEY) -> None:
    refuse(key)


def in_headers(key: dict) -> None:
    refuse(key["Authorization"].removeprefix("Bearer "))


@pytest.mark.parametrize(
    ("action", "options", "provided"),
    [
        (secret, {}, SecretStr(KEY)),
        (plain, {"unrecorded": ["key"]}, KEY),
        (in_headers, {"unrecorded": ["key"]}, {"Authorization": f"Bearer {KEY}"}),
        (with_default, {"unrecorded": ["key"]}, None),
        (with_default, {}, None),
        (partial(plain, key=KEY), {}, None),
    ],
    ids=["secret", "unrecorded", "nested", "unrecorded default", "default", "partial"],
)
def test_a_secret_is_masked_in_the_message_and_in_each_cause(boot, action, options, provided):
    app = boot(provide={"key": lambda _: provided} if provided else {})
    step = app.play(Saga("s").step("call", action, compensate=lambda: None, **options)).steps["call"]
    assert step.message == "the key *** is not valid"
    assert 'rejected "***" as "***", b"***", *** or ***' in step.error
    assert "SECRET" not in stored(app)


def test_the_default_of_a_compensation_is_masked(app, world):
    def fail() -> None:
        raise Failed

    app.play(world.saga("a", a={"compensate": with_default}).step("b", fail, compensate=lambda: None))
    assert app.step("a").compensation_error == "the key *** is not valid"
    assert "SECRET" not in stored(app)


def test_the_caller_gets_the_tools_own_error_and_the_ledger_does_not(app):
    tool = compensable(compensate=lambda: None)(secret)
    with pytest.raises(Failed) as raised, app.scope():
        app.call(tool, SecretStr(KEY))
    assert str(raised.value) == f"the key {KEY} is not valid"
    assert "the key *** is not valid" in app.report(RUN).reason
    assert "SECRET" not in stored(app) + "".join(raised.value.__notes__)


def test_a_scopes_reason_loses_the_secret_of_a_call_that_succeeded(app):
    @compensable(compensate=lambda: None, unrecorded=["key"])
    def book(key: str) -> None: ...

    with pytest.raises(RuntimeError), app.scope():
        app.call(book, KEY)
        raise RuntimeError(f"no receipt for {KEY}")
    assert app.report(RUN).reason == "RuntimeError was raised: no receipt for ***"


def test_the_words_for_an_unknown_outcome_are_masked(app):
    @compensable(compensate=lambda: None, unrecorded=["pin"])
    def pay(pin: str) -> None:
        raise RuntimeError(f"order 91234 with pin {pin} is stuck")

    with pytest.raises(OutcomeUnknown, match=r"order 91234 with pin \*\*\* is stuck"), app.scope():
        app.call(pay, "123")


def test_the_reason_that_a_result_is_not_stored_is_masked(boot):
    def fetch(key: SecretStr) -> str:
        return "r-1"

    app = boot(provide={"key": lambda _: SecretStr(KEY)})
    saga = Saga("s").step("call", fetch, compensate=lambda: None, record=lambda key: secret(key))
    assert app.play(saga).steps["call"].unstored == "its record hook failed: the key *** is not valid"


def message_of(text, **provide):
    def call(key: SecretStr | None = None) -> None:
        raise Failed(text)

    with Orchestrator(MemoryLedger(), clock=FakeClock(), provide=provide) as orchestrator:
        return (
            orchestrator.run(Saga("s").step("call", call, compensate=lambda: None), check=False).steps["call"].message
        )


def test_a_secret_is_masked_before_long_text_is_cut():
    message = message_of("x" * 990 + KEY + "y" * 5_000, key=lambda _: SecretStr(KEY))
    assert "x***y" in message and "sk live" not in message and len(message) < 2_100


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("for url 'https://a.example/b?key=k1&page=2'", "for url 'https://a.example/b?key=***&page=***'"),
        ("exceeded with url: /book?key=k1 (Caused by", "exceeded with url: /book?key=*** (Caused by"),
        ("see https://a.example?c2VjcmV0==.", "see https://a.example?***."),
        ("postgresql://app:p@ss/w0rd@db:5432/shop is down", "postgresql://app:***@db:5432/shop is down"),
        ("redis://:pw@cache", "redis://:***@cache"),
        ("https://token1@git.example/a.git", "https://***@git.example/a.git"),
        ("https://a.example:8443/users/ann@example.com", None),
        ("http://[::1]:8443/users/ann@example.com", None),
        ("Is it in a/b? Or did x=1 fail?", None),
    ],
)
def test_a_url_loses_its_password_and_query_values_and_nothing_else(text, masked):
    assert message_of(text) == (masked or text)
