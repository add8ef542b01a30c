"""A short soak. `make soak` runs the long one."""

import multiprocessing
import os
import subprocess
import sys

import pytest

from simulation import breaks, weather
from simulation.kills import kill_at_random
from simulation.plans import CHANGES
from simulation.schedule import SEEDS_A_PLAN, simulate


@pytest.fixture
def apart():
    """Calls a function in a new process, since a schedule takes over the threads that earlier tests left running."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield lambda function, *arguments: pool.apply(function, arguments)


def first_broken_promise(most_steps, most_faults):
    first = most_steps * 100_000
    seeds = range(first, first + 200 * SEEDS_A_PLAN, SEEDS_A_PLAN // 2)
    schedules = (simulate(seed, most_steps, most_faults) for seed in seeds)
    return next((schedule.story() for schedule in schedules if schedule.problems), None)


@pytest.mark.parametrize(("most_steps", "most_faults"), [(2, 16), (3, 4), (4, 8), (5, 12)])
def test_every_schedule_keeps_the_promises_and_converges(apart, most_steps, most_faults):
    story = apart(first_broken_promise, most_steps, most_faults)
    assert story is None, story


def never_reached():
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
    return unseen


def test_the_schedules_reach_every_fault_deploy_and_ending(apart):
    assert not apart(never_reached)


def test_a_seed_tells_the_same_story_in_another_process():
    def stories(hash_seed):
        code = "from simulation.schedule import simulate\nfor seed in range(20): print(simulate(seed).story())"
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed, "PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True).stdout

    assert stories("1") == stories("2") != b""


def test_each_deliberate_break_still_fits_one_place_in_the_source():
    assert breaks.stale() == []


def test_real_kills_leave_no_duplicate_orphan_or_stuck_run(tmp_path):
    tally = kill_at_random(tmp_path, kills=12)
    assert (tally.kills, tally.problems) == (12, [])
