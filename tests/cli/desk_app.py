"""An application for the command to work on. Its effects are lines in a file, in the current folder."""

from pathlib import Path

from amends import Compensation, Failed, Orchestrator, Saga

NASTY = "\x1b[2J\x9b[bold red]boo[/] \"'\r\n\u202e"


def effect(line: str) -> None:
    with open("effects", "a") as file:
        print(line, file=file)


def book(story: str, guest: str = "") -> dict[str, str]:
    effect("booked")
    if story == "lost":
        raise ConnectionResetError(NASTY)
    return {"id": "B-1", "guest": guest}


def cancel(result: dict[str, str]) -> None:
    if Path("down").exists():
        raise Failed("the service is down")
    effect(f"cancelled {result['id']}")


def pay(story: str) -> None:
    if story == "declined":
        raise Failed("declined")


trip = (
    Saga("trip")
    .step("room", book, compensate=Compensation(cancel), external_id=lambda result: result["id"], settle=0)
    .step("pay", pay, compensate=lambda: None)
)
ticket = Saga("ticket").step("issue", lambda guest: effect("issued"), compensability="irreversible")


def make(**options) -> Orchestrator:
    print("starting up")
    return Orchestrator("ledger.db", sagas=[trip, ticket], **options)


def make_without_sagas() -> Orchestrator:
    return Orchestrator("ledger.db")
