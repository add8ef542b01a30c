"""A short soak. `make soak` runs the long one."""

import os
import subprocess
import sys

import pytest

from simulation import breaks, weather
from simulation.kills import kill_at_random
from simulation.plans import CHANGES
from simulation.schedule import SEEDS_A_PLAN, simulate

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # a crashed process leaves some


@pytest.mark.parametrize(("most_steps", "most_faults"), [(2, 16), (3, 4), (4, 8), (5, 12)])
def test_every_schedule_keeps_the_promises_and_converges(most_steps, most_faults):
    first = most_steps * 100_000
    for seed in range(first, first + 200 * SEEDS_A_PLAN, SEEDS_A_PLAN // 2):
        schedule = simulate(seed, most_steps, most_faults)
        assert not schedule.problems, schedule.story()


def test_the_schedules_reach_every_fault_deploy_and_ending():
    unseen = {*weather.KINDS, "completed", "compensated", "closed", *CHANGES}
    for seed in range(2_000):
        schedule = simulate(seed)
        unseen -= {
            *schedule.weather.struck,
            schedule.checker.status,
            "deploy" in schedule.weather.struck and schedule.plan.change,
        }
        if not unseen:
            break
    assert not unseen


def test_a_seed_tells_the_same_story_in_another_process():
    code = "from simulation.schedule import simulate\nfor seed in range(20): print(simulate(seed).story())"
    environment = {**os.environ, "PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    there = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert there.stdout == "".join(f"{simulate(seed).story()}\n" for seed in range(20))


def test_each_deliberate_break_still_fits_one_place_in_the_source():
    assert breaks.stale() == []


def test_real_kills_leave_no_duplicate_orphan_or_stuck_run(tmp_path):
    tally = kill_at_random(tmp_path, kills=12)
    assert (tally.kills, tally.problems) == (12, [])
