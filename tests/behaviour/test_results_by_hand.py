"""A result that a person gives without the definitions is refused if it cannot be right, and else can be corrected."""

import pytest
from pydantic import BaseModel

from amends import DecisionError, Failed, Saga
from support.app import RUN
from support.world import LOST_REPLY


class Ticket(BaseModel):
    number: int
    seat: str
    meal: str = "none"


def ticket_saga(mailed, returns=Ticket):
    def issue() -> returns:
        raise ConnectionResetError

    def mail(ticket: returns) -> None:
        mailed.append(ticket)

    return (
        Saga("trip")
        .step("ticket", issue, compensability="irreversible", approval=False)
        .step("mail", mail, compensability="irreversible", approval=False)
    )


@pytest.mark.parametrize(
    ("returns", "result", "why"),
    [
        (Ticket, None, "mail needs its result"),
        (Ticket, "T-1", "must be an object, with the fields number, seat"),
        (Ticket, {"number": 7, "place": "2A"}, "lacks seat"),
        (Ticket | None, [7], "must be an object"),
        (str, 7, "must be text in quotes"),
        (int, True, "must be a number"),
        (list[str] | str, {}, "must be a list or text"),
    ],
)
def test_a_result_that_cannot_be_right_is_refused(boot, returns, result, why):
    before = boot().play(ticket_saga([], returns))
    with pytest.raises(DecisionError, match=why):
        boot().decide("ticket", "happened", result=result)
    assert boot().report(RUN).revision == before.revision


def test_a_wrong_result_is_corrected_past_a_pivot(boot):
    saga, desk = ticket_saga(mailed := []), boot()
    (app := boot()).play(saga)
    desk.decide("ticket", "happened", result={"number": "seven", "seat": "2A"})
    report = app.play(saga)
    assert (report.status, report.steps["ticket"].correctable, mailed) == ("needs_attention", True, [])
    assert "resolve ticket as happened" in str(report)

    with pytest.raises(DecisionError, match="lacks seat"):
        desk.decide("ticket", "happened", result={"number": 7})
    desk.decide("ticket", "happened", result={"number": 7, "seat": "2A"})
    desk.decide("mail", "retry")
    assert (app.play(saga).status, mailed) == ("completed", [Ticket(number=7, seat="2A")])


def test_a_later_step_that_refused_a_wrong_result_is_filled_afresh(boot):
    def issue():
        raise ConnectionResetError

    def mail(ticket):
        if ticket != "T-7":
            raise Failed("no such ticket")

    saga = Saga("trip").step("ticket", issue, compensability="irreversible", approval=False)
    saga = saga.step("mail", mail, compensability="irreversible", approval=False)
    (app := boot()).play(saga)
    app.decide("ticket", "happened", result="T-1")
    assert app.play(saga).steps["mail"].status == "failed"
    app.decide("ticket", "happened", result="T-7")
    app.decide("mail", "retry")
    report = app.play(saga)
    assert (report.status, report.steps["mail"].arguments) == ("completed", {"ticket": "T-7"})


def test_a_result_that_the_service_gave_cannot_be_replaced(app, world):
    world.script("b", LOST_REPLY)
    app.play(world.saga("a b", a={"pivot": True}))
    with pytest.raises(DecisionError):
        app.decide("a", "happened", result="a-9")
    assert (app.step("a").result, app.step("a").correctable) == ("a-1", False)
