"""A history that an earlier build recorded must still replay, or an upgrade would strand open runs."""

import asyncio
import json
import re
from pathlib import Path

import pytest

pytest.importorskip("temporalio", reason="needs amends[temporal]")

from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer
from temporalio.workflow import NondeterminismError

from amends.integrations.temporal import AmendsPlugin

# The travel saga, whose ticket was rejected. If this fails, guard the change with `workflow.patched`.
RECORDED = Path(__file__).with_name("rejected_ticket.json")
PAGE = Path(__file__).parents[3] / "docs" / "temporal.md"


def replay(history):
    async def run():
        replayer = Replayer(workflows=[], plugins=[AmendsPlugin()])
        await replayer.replay_workflow(WorkflowHistory.from_json("trip-42", history))

    asyncio.run(run())


def test_a_recorded_history_replays():
    replay(RECORDED.read_text())


def test_a_history_of_other_calls_does_not():
    history = json.loads(RECORDED.read_text())
    scheduled = [found for event in history["events"] if (found := event.get("activityTaskScheduledEventAttributes"))]
    scheduled[2]["activityId"] = "another"
    with pytest.raises(NondeterminismError):
        replay(history)


def test_the_manuals_example_books_the_trip(temporal, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(block, names)
    temporal.wait(names["main"](temporal.address))
    assert "Run trip-42 completed." in capsys.readouterr().out
    assert (tmp_path / "services" / "ticketing.jsonl").exists()
