"""Plays one fault from start to end."""

import multiprocessing
import shlex
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from amends import Orchestrator, Report

from .faults import FAULTS
from .saga import OSAKA, trip_saga
from .services import Services
from .show import heading, show

RUN_ID = "trip-42"
FINAL = ("completed", "compensated", "closed")


def play(fault: str, folder: Path) -> None:
    """Book the trip with that fault. The ledger and the services' files go in `folder`."""
    heading(f"{fault}: {FAULTS[fault].story}")
    folder.mkdir(parents=True, exist_ok=True)
    if fault == "crash":
        crash_and_recover(folder)
    else:
        book(fault, folder)


def open_orchestrator(folder: Path, services: Services, *, ask: bool = False) -> Orchestrator:
    """Unless told to ask, it approves the ticket for the traveller. It never approves a fee."""
    return Orchestrator(
        folder / "ledger.db",
        sagas=[trip_saga(services)],
        approver=lambda approval: True if approval.step == "ticket" and not ask else None,
    )


def book(fault: str, folder: Path) -> None:
    services = FAULTS[fault].services(folder)
    with open_orchestrator(folder, services, ask=fault == "ticket") as orchestrator:
        # Without check=False, a trip that was not booked raises SagaFailed with the same report.
        report = orchestrator.run(trip_saga(services), OSAKA, run_id=RUN_ID, check=False)
        if fault == "lost-reply":
            show_history(orchestrator, "payment")
        show(report, services)
        while report.status not in FINAL:
            report = wait_for_a_person(orchestrator, report)
            show(report, services)


def crash_and_recover(folder: Path) -> None:
    victim = multiprocessing.get_context("spawn").Process(target=book, args=("crash", folder))
    victim.start()
    victim.join()
    if victim.exitcode == 0:
        return  # An earlier play in this folder had charged the card, so nothing killed this one.
    if victim.exitcode != -signal.SIGKILL:
        raise ChildProcessError(f"the booking process failed with status {victim.exitcode}")
    print(f"kill -9 ended process {victim.pid}. It left this behind:\n")

    services = Services(folder)
    with open_orchestrator(folder, services) as orchestrator:
        show(orchestrator.report(RUN_ID), services)
        print("Another process calls recover().\n")
        for report in orchestrator.recover():
            show_history(orchestrator, "payment")
            show(report, services)


def show_history(orchestrator: Orchestrator, step: str) -> None:
    entries = [f"  {entry.text}\n" for entry in orchestrator.history(RUN_ID) if entry.step == step]
    print(f"What the ledger says of the {step}:\n{''.join(entries)}")


def wait_for_a_person(orchestrator: Orchestrator, stuck: Report) -> Report:
    """Be the worker that carries out a decision, until the run ends or has another question."""
    activate = shlex.quote(str(Path(sys.prefix, "bin", "activate")))
    print(
        "Waiting for you. In a second terminal, get `amends` on the PATH with\n"
        f"  . {activate}\n"
        "and paste one of the commands above.\n",
        flush=True,
    )
    orchestrator.work(stop=MovedOn(orchestrator, stuck))
    return orchestrator.report(RUN_ID)


@dataclass
class MovedOn:
    """Stands in for the event that stops a worker."""

    orchestrator: Orchestrator
    stuck: Report

    def is_set(self) -> bool:
        report = self.orchestrator.report(RUN_ID)
        return report.status in FINAL or report.todo not in ([], self.stuck.todo)
