"""The benchmarks that need no peer or server still run. Their figures are not judged."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest

from amends import Orchestrator
from benchmarks import chart, measure, planting
from benchmarks.__main__ import NAMES
from benchmarks.peers import CONTENDERS
from benchmarks.workload import Work, World, on_threads, rate

ROOT = Path(__file__).parent.parent


def python(*arguments):
    return subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    "name", ["overhead", "contention", "long_runs", "growth", "crowds", "large_ledger", "audit", "worker", "startup"]
)
def test_a_benchmark_prints_a_table_and_leaves_no_file(name, tmp_path):
    done = python(f"benchmarks.{name}", "--quick", "--dir", tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("### ")
    assert "| ---" in done.stdout
    assert list(tmp_path.iterdir()) == []


def test_the_runner_goes_on_past_a_missing_program_and_names_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = python("benchmarks", "syncs", "machine", "--quick", "--dir", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "this needs the program `strace`" in done.stdout
    assert "one bare SQLite commit" in done.stdout
    assert done.stdout.rstrip().endswith("syncs.")


def test_the_runner_knows_every_benchmark():
    sources = {path.stem: path.read_text() for path in (ROOT / "benchmarks").glob("*.py")}
    assert {name for name, source in sources.items() if "measure.options(" in source} <= set(NAMES)


def test_a_contender_that_skips_its_compensations_gets_no_figure():
    world = World(Work(steps=2, fails=True))
    with pytest.raises(AssertionError, match="compensations"):
        rate(on_threads(lambda: (world.act(), world.act()), 1), world, 0)


def test_contenders_take_turns_in_a_changing_order():
    order = []
    found = measure.medians({name: lambda name=name: order.append(name) or len(order) for name in "ab"}, 3)
    assert "".join(order) == "abbaab"
    assert found == {"a": 4, "b": 3}


def test_warming_goes_on_until_the_first_checkpoint(tmp_path):
    with closing(sqlite3.connect(tmp_path / "file", isolation_level=None)) as database:
        database.executescript("PRAGMA journal_mode=WAL; PRAGMA wal_autocheckpoint=20; CREATE TABLE rows (text)")
        write = partial(database.execute, "INSERT INTO rows VALUES ('x')")
        measure.warm_up({"writer": write}, measure.Options(False, tmp_path), tmp_path)
        assert 15 < database.execute("SELECT count(*) FROM rows").fetchone()[0] < 25


def test_planted_runs_are_real(tmp_path):
    planting.plant_finished(tmp_path / "ledger", 30)
    with Orchestrator(tmp_path / "ledger") as orchestrator:
        assert orchestrator.verify() == 30
        assert len({report.started_at for report in orchestrator.runs(status="completed")}) == 30


def test_the_chart_is_drawn_to_scale_from_the_printed_table(capsys):
    measure.table("Any", ["work", *CONTENDERS], [[work, "1,000", 500, 250, 125, ""] for work in chart.PANELS], "Note.")
    svg = ElementTree.fromstring(chart.draw(chart.read(capsys.readouterr().out)))
    for panel in range(1, len(chart.PANELS) + 1):
        widths = [float(bar.get("width")) for bar in svg.findall("{*}g")[panel - 1].findall("{*}rect")]
        assert [widths[0] / width for width in widths] == [1, 2, 4, 8]
    with pytest.raises(ValueError, match="no table"):
        chart.read("# Nothing here")
