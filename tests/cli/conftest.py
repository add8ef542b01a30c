import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from amends.cli import deciding, main

from . import desk_app

APP = f"{desk_app.__name__}:make"


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Desk:
    """A ledger in the current folder, the application that writes it, and the command."""

    def __init__(self, orchestrator, capsys):
        self.orchestrator, self._capsys = orchestrator, capsys

    def __call__(self, *words):
        self._capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *self._capsys.readouterr())

    def ok(self, *words):
        result = self(*words)
        assert result.status == 0, result.err
        return result.out

    def paste(self, command, *more):
        return self.ok(*shlex.split(command)[1:], *more)

    def trip(self, run_id, story="fine", **input):
        return self.orchestrator.run(desk_app.trip, {"story": story, **input}, run_id=run_id, check=False)

    def stuck_trip(self, run_id):
        Path("down").touch()
        self.trip(run_id, "declined")
        Path("down").unlink()

    def ticket(self, run_id, guest="someone"):
        return self.orchestrator.run(desk_app.ticket, {"guest": guest}, run_id=run_id)

    def status(self, run_id):
        return self.orchestrator.report(run_id).status

    @property
    def effects(self):
        return Path("effects").read_text().splitlines() if Path("effects").exists() else []

    @property
    def revisions(self):
        return {report.run_id: report.revision for report in self.orchestrator.runs()}


@pytest.fixture
def desk(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("AMENDS_LEDGER", "ledger.db")
    monkeypatch.delenv("AMENDS_AUDIT_KEY", raising=False)
    monkeypatch.setenv("LOGNAME", "operator")
    monkeypatch.setattr(deciding, "_WATCH", 0.0)  # do not wait a second for a worker that no test here has
    with desk_app.make() as orchestrator:
        yield Desk(orchestrator, capsys)
