"""A short soak. `make soak` runs the long one."""

import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from simulation import weather
from simulation.kills import kill_at_random
from simulation.schedule import MOST_FAULTS, SEEDS_A_PLAN, simulate


@settings(max_examples=250, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(plan=st.integers(0, 10**9), fewer_steps=st.integers(0, 3), faults=st.integers(MOST_FAULTS // 2, 2 * MOST_FAULTS))
def test_every_schedule_keeps_the_promises_and_converges(plan, fewer_steps, faults):
    for seed in range(plan * SEEDS_A_PLAN, (plan + 1) * SEEDS_A_PLAN):
        schedule = simulate(seed, most_steps=5 - fewer_steps, most_faults=faults)
        assert not schedule.problems, schedule.story()


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(2_031_707, id="a possible duplicate shows while another attempt still runs"),
        pytest.param(2_071_922, id="a late outcome of a compensation that was made void"),
        pytest.param(3_007_613, id="a lookup's answer loses the race to a late outcome"),
    ],
)
def test_a_schedule_too_rare_for_the_short_soak(seed):
    schedule = simulate(seed)
    assert not schedule.problems, schedule.story()


def test_the_schedules_reach_every_fault_and_ending():
    unseen = {*weather.KINDS, "completed", "compensated", "closed"}
    for seed in range(2_000):
        schedule = simulate(seed)
        unseen -= {*schedule.weather.struck, schedule.checker.status}
        if not unseen:
            break
    assert not unseen


def test_a_seed_tells_the_same_story_in_another_process():
    code = "from simulation.schedule import simulate\nfor seed in range(20): print(simulate(seed).story())"
    environment = {**os.environ, "PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    there = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert there.stdout == "".join(f"{simulate(seed).story()}\n" for seed in range(20))


def test_real_kills_leave_no_duplicate_orphan_or_stuck_run(tmp_path):
    tally = kill_at_random(tmp_path, kills=12)
    assert (tally.kills, tally.problems) == (12, [])
