"""The travel example, run as a newcomer runs it and judged by what its services hold."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from amends import Orchestrator
from examples.travel_booking import agent
from examples.travel_booking.demo import RUN_ID
from examples.travel_booking.faults import FAULTS
from examples.travel_booking.services import Services

ROOT = Path(__file__).parents[2]
EXAMPLE = [sys.executable, "-m", "examples.travel_booking"]
SEAT = ["seat to Osaka on 2030-03-01"]
BOOKED = {
    "airline": SEAT,
    "hotel": ["3 nights in Osaka from 2030-03-01"],
    "payments": ["950 paid"],
    "calendar": ['"Trip to Osaka" on 2030-03-01'],
    "mail": ['"Your trip to Osaka" to traveller@example.com'],
    "ticketing": ["non-refundable ticket"],
}
WITHOUT_TICKET = {name: held for name, held in BOOKED.items() if name != "ticketing"}
WITH_FEE = {"airline": SEAT, "hotel": ["3 nights in Osaka from 2030-03-01, 40 to cancel"]}
EDITED = {"calendar": ['"Trip to Osaka, and dinner with the client" on 2030-03-01']}


def outcome(folder, run_id=RUN_ID):
    with Orchestrator(folder / "ledger.db") as orchestrator:
        return orchestrator.report(run_id).status, Services(folder).standing()


def run_example(*arguments, **options):
    command = [*EXAMPLE, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60, **options)


def test_the_tour_books_each_trip_once_or_not_at_all(tmp_path):
    tour = run_example("--folder", tmp_path)
    assert (tour.returncode, tour.stderr) == (0, "")
    assert {folder.name: outcome(folder) for folder in tmp_path.iterdir()} == {
        "none": ("completed", BOOKED),
        "declined": ("compensated", {}),
        "lost-reply": ("completed", BOOKED),
        "crash": ("completed", BOOKED),
    }
    assert "kill -9 ended process" in tour.stdout
    assert [room.cancelled for room in Services(tmp_path / "declined").hotel.records()] == [True]


def test_playing_again_in_the_same_folder_books_nothing_more(tmp_path):
    run_example("--fault", "crash", "--folder", tmp_path, check=True)
    again = run_example("--fault", "crash", "--folder", tmp_path, check=True)
    assert outcome(tmp_path / "crash") == ("completed", BOOKED)
    assert "kill -9 ended process" not in again.stdout


def test_without_a_folder_it_leaves_no_files(tmp_path):
    played = run_example("--fault", "declined", env={**os.environ, "TMPDIR": str(tmp_path)})
    assert "(cancelled)" in played.stdout
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_is_a_file_gets_one_line(tmp_path):
    (file := tmp_path / "notes").write_text("mine")
    refused = run_example("--folder", file)
    assert refused.returncode == 1
    assert re.fullmatch(r"error: .*notes.*\n", refused.stderr)


class Terminals(ExitStack):
    """The example waits in one terminal, while its commands are pasted into another."""

    def start(self, command):
        # A test run in the background ignores Ctrl-C, and its children would inherit that.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.callback(signal.signal, signal.SIGINT, handler)
        self.example = self.enter_context(
            subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        self.callback(self.example.kill)

    def wait_for_question(self):
        self.screen = ""
        while "paste one of the commands above" not in self.screen:
            line = self.example.stdout.readline()
            assert line, self.screen + self.example.stderr.read()
            self.screen += line

    def paste(self, word):
        """Do as the screen says, in a new shell that starts in another folder."""
        [activate] = re.findall(r"^ *(\. .*activate'?)$", self.screen, re.MULTILINE)
        commands = re.findall(r"\bamends (?:approve|reject|resolve) .*", self.screen)
        [command] = [command for command in commands if word in shlex.split(command)]
        environment = {"PATH": os.defpath}
        subprocess.run(f"{activate} && {command}", shell=True, check=True, cwd="/", env=environment)


@pytest.fixture
def terminals():
    with Terminals() as terminals:
        yield terminals


@pytest.mark.parametrize(
    ("fault", "meanwhile", "answers", "end"),
    [
        ("fee", WITH_FEE, ["approve"], ("compensated", {})),
        ("fee", WITH_FEE, ["reject", "leave"], ("closed", {"hotel": WITH_FEE["hotel"]})),
        ("conflict", EDITED, ["force"], ("compensated", {})),
        ("conflict", EDITED, ["leave"], ("closed", EDITED)),
        ("ticket", WITHOUT_TICKET, ["approve"], ("completed", BOOKED)),
        ("ticket", WITHOUT_TICKET, ["reject"], ("compensated", {})),
    ],
)
def test_pasting_what_the_report_prints_carries_a_run_to_its_end(tmp_path, terminals, fault, meanwhile, answers, end):
    folder = tmp_path / "the team's trips"
    terminals.start([*EXAMPLE, "--fault", fault, "--folder", folder])
    for answer in answers:
        terminals.wait_for_question()
        assert Services(folder / fault).standing() == meanwhile
        terminals.paste(answer)
    assert terminals.example.wait(timeout=30) == 0
    assert outcome(folder / fault) == end


def test_after_ctrl_c_the_printed_command_goes_on_with_the_run(tmp_path, terminals):
    terminals.start([*EXAMPLE, "--fault", "ticket", "--folder", tmp_path])
    terminals.wait_for_question()
    terminals.example.send_signal(signal.SIGINT)
    _, farewell = terminals.example.communicate(timeout=30)
    assert "Traceback" not in farewell
    assert outcome(tmp_path / "ticket") == ("waiting", WITHOUT_TICKET)

    terminals.paste("approve")
    _, *arguments = shlex.split(farewell.splitlines()[-1])
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, timeout=30)
    assert outcome(tmp_path / "ticket") == ("completed", BOOKED)


@pytest.mark.parametrize(
    ("fault", "end"),
    [
        ("none", ("completed", BOOKED)),
        ("lost-reply", ("completed", BOOKED)),
        ("declined", ("compensated", {})),
    ],
)
def test_the_agent_books_the_same_trip_or_none_of_it(tmp_path, fault, end):
    agent.chat(tmp_path, FAULTS[fault].services(tmp_path))
    assert outcome(tmp_path, "chat-7") == end


def test_the_agent_example_runs_as_a_command():
    command = [sys.executable, "-m", "examples.travel_booking.agent"]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=60)
    assert re.findall("^Agent: (.*)", output, re.MULTILINE) == [
        "Your trip is booked.",
        "Sorry, the card was declined.",
    ]
