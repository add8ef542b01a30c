"""Four workers finish 2,000 runs while they are killed and frozen, and their database crashes."""

import itertools
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from amends import Orchestrator
from ledgers import fleet
from support.postgres import postgres

RUNS, WAVES, WORKERS = 2000, 10, 4
LONGEST_FREEZE = 5 * fleet.LEASE


class Fleet:
    def __init__(self, server, journal):
        self.server, self.journal = server, journal
        self.workers = [self._hire() for _ in range(WORKERS)]
        self.harm = Counter()

    def _hire(self):
        command = [sys.executable, "-m", "ledgers.fleet", self.server.url(), self.journal]
        with (self.journal.parent / "workers.log").open("a") as log:
            return subprocess.Popen(command, cwd=Path(__file__).parents[1], stderr=log)

    def held_by(self, worker):
        query = "SELECT run_id FROM amends.runs WHERE split_part(owner, ' ', 2) = %s"
        return {run_id for (run_id,) in self.server.execute(query, [str(worker.pid)])}

    def busiest(self):
        return max(self.workers, key=lambda worker: len(self.held_by(worker)))

    def kill(self):
        (worker := self.busiest()).kill()
        assert worker.wait() == -signal.SIGKILL
        self.harm["runs whose worker was killed"] += len(self.held_by(worker))
        self.workers[self.workers.index(worker)] = self._hire()

    def freeze(self):
        (worker := self.busiest()).send_signal(signal.SIGSTOP)
        thaw_at = time.monotonic() + LONGEST_FREEZE
        time.sleep(fleet.LEASE / 2)  # its last commit lands, and its lease still holds
        held = self.held_by(worker)
        while (left := self.held_by(worker)) and len(left) > len(held) / 2 and time.monotonic() < thaw_at:
            time.sleep(0.05)
        worker.send_signal(signal.SIGCONT)
        self.harm["runs taken from a frozen worker"] += len(held - left)

    def crash_the_database(self):
        self.harm["runs held when the database crashed"] += len(self.held_by(self.busiest()))
        self.server.stop(signal.SIGQUIT)
        self.server.start()

    def dismiss(self):
        for worker in self.workers:
            worker.kill()
            worker.wait()


def until(holds):
    give_up_at = time.monotonic() + 180
    while not holds():
        assert time.monotonic() < give_up_at, "the workers are stuck"
        time.sleep(0.05)


def check_finished_runs(front, journal):
    """Each report that says a run is over must be true of the world."""
    reports, effects = front.runs(status=["completed", "compensated", "closed"]), fleet.read(journal)
    for report in reports:
        assert (report.status, effects[report.run_id]) == fleet.story_of(report.run_id), str(report)
    return len(reports)


@pytest.mark.timeout(600)
def test_four_workers_finish_two_thousand_runs_through_kills_freezes_and_restarts(tmp_path):
    (journal := tmp_path / "journal").touch()
    saga, run_ids = fleet.saga_for(journal), (f"{number:04}" for number in range(RUNS))
    with postgres(fsync="off", synchronous_commit="off") as server, Orchestrator(server.url()) as front:
        crew = Fleet(server, journal)
        try:
            troubles = itertools.cycle([crew.kill, crew.freeze, crew.crash_the_database])
            for wave, trouble in zip(range(1, WAVES + 1), troubles, strict=False):
                for run_id in itertools.islice(run_ids, RUNS // WAVES):
                    front.start(saga, run_id=run_id)
                until(lambda wave=wave: len(fleet.read(journal)) > (wave - 0.8) * RUNS / WAVES)
                trouble()
                if wave == WAVES // 2:
                    check_finished_runs(front, journal)
            until(lambda: not server.execute("SELECT FROM amends.runs WHERE owner IS NOT NULL OR due IS NOT NULL"))
            assert [worker.poll() for worker in crew.workers] == [None] * WORKERS
        finally:
            crew.dismiss()

        assert [str(report) for report in front.runs(status=["needs_attention", "waiting"], limit=3)] == []
        assert check_finished_runs(front, journal) == front.verify() == RUNS
    crew.harm["calls that had to be looked up"] = len(fleet.read(journal)["?"])
    print(dict(crew.harm))
    assert len(+crew.harm) == 4, "some of the trouble hit nothing"
