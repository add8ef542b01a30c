"""A tool call that a precondition puts off before its first attempt."""

from amends import Transient, compensable


def test_a_repeat_under_a_new_call_id_joins_the_call_that_was_put_off(app, clock):
    charged, opens_at = [], clock.now() + 60

    def is_open() -> bool:
        if clock.now() < opens_at:
            raise Transient("the bank is closed", retry_after=60)
        return True

    @compensable(compensate=lambda: None, check=is_open)
    def charge(order: str) -> None:
        charged.append(order)

    with app.scope():
        for call_id in ("1", "2"):
            assert isinstance(app.attempt(charge, "o-1", call_id=call_id), Transient)
        clock.advance(61)
        app.call(charge, "o-1", call_id="3")
    app.recover()
    report = app.expect("completed", "")
    assert (charged, list(report.steps)) == (["o-1"], ["charge"])
