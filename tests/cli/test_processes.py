"""The command as a process of its own: in a shell, on a terminal, and under signals."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from support.processes import PATIENCE, eventually

from .conftest import APP
from .desk_app import NASTY

COMMAND = [sys.executable, "-m", "amends"]


def test_commands_work_when_pasted_into_a_shell_whatever_the_run_id_holds(desk, monkeypatch):
    odd = ["-$(touch x) `touch y` * ; !! \\ ", NASTY]
    lines = [desk.trip(odd[0], "lost").todo[0].commands["leave"], desk.ticket(odd[1]).todo[0].commands["reject"]]
    monkeypatch.delenv("AMENDS_LEDGER")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    Path("elsewhere").mkdir()
    subprocess.run(["bash", "-e"], input="\n".join(lines), text=True, cwd="elsewhere", check=True, timeout=PATIENCE)
    assert [desk.status(run_id) for run_id in odd] == ["closed", "compensated"]
    assert list(Path("elsewhere").iterdir()) == []


def on_a_terminal(*words):
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "40", "AMENDS_LEDGER": "ledger.db"}
    with (
        subprocess.Popen([*COMMAND, *words], stdout=theirs, stderr=theirs, env=environment),
        open(ours, "rb", 0) as tty,
    ):
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # the end of a terminal's output
            while more := tty.read(4096):
                screen += more
    return screen.decode()


def test_a_terminal_gets_whole_commands_progress_and_none_of_a_tool_s_codes(desk):
    report = desk.trip("r", "lost")
    shown, exported = on_a_terminal("show", "r"), on_a_terminal("export")
    assert report.todo[0].commands["did_not_happen"] in shown
    for screen in shown, exported:
        assert "[bold red]boo[/]" in screen
        assert not any(code in screen for code in ("\x1b[2J", "\x9b", "\u202e"))
    assert "Verifying: 1 run" in on_a_terminal("verify")


def test_work_carries_out_a_decision_and_stops_on_a_signal(desk, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    command = desk.ticket("t").todo[0].commands["approve"]
    with subprocess.Popen([*COMMAND, "work", "--app", APP], stderr=subprocess.PIPE, text=True) as worker:
        try:
            desk.paste(command)
            eventually(lambda: desk.status("t") == "completed")
            worker.send_signal(signal.SIGTERM)
            _, log = worker.communicate(timeout=PATIENCE)
        finally:
            worker.kill()
    assert (worker.returncode, desk.effects) == (0, ["issued"])
    assert "status='completed'" in log


def test_a_closed_pipe_is_no_error(desk):
    desk.trip("r")
    ours, theirs = os.pipe()
    os.close(ours)
    with open(theirs) as pipe:
        ended = subprocess.run([*COMMAND, "export"], stdout=pipe, stderr=subprocess.PIPE, timeout=PATIENCE)
    assert (ended.returncode, ended.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import amends.testing", {"rich"}),
        ("from amends.cli import main; main(['runs'])", {"mcp", "psycopg", "starlette", "structlog", "rich.console"}),
    ],
)
def test_what_is_not_needed_is_not_imported(desk, code, unwanted):
    desk.trip("r")
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], text=True)
    assert "amends" in loaded.split()
    assert unwanted.isdisjoint(loaded.split())
