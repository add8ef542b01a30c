"""Runs many simulated schedules, then kills real processes. Exits with 1 if a promise was broken."""

import argparse
import gc
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

from simulation.kills import kill_at_random
from simulation.schedule import simulate
from simulation.timeline import Endless

_MOST_SHOWN = 10
_MOST_CPU_SECONDS = 10


def _watched(seed):
    """Virtual time cannot notice a loop that never waits."""

    def interrupt(*_):
        raise Endless

    signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_CPU_SECONDS, _MOST_CPU_SECONDS)
    try:
        return simulate(seed)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _play(seed):
    schedule = _watched(seed)
    return seed, schedule.checker.status, schedule.weather.struck, schedule.problems


def _prepare():
    """A schedule is one large cycle, so the collector has most to gain if it comes seldom and skips the modules."""
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # a crashed process leaves some
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def soak_schedules(seeds, jobs):
    endings, faults, failures = Counter(), Counter(), 0
    with multiprocessing.Pool(jobs, _prepare) as pool:
        for done, (seed, ending, struck, problems) in enumerate(pool.imap(_play, seeds, chunksize=100), 1):
            endings[ending] += 1
            faults.update(struck)
            failures += bool(problems)
            if problems and failures <= _MOST_SHOWN:
                print(f"{problems[0]}\n  see it with: make soak ARGS='--replay {seed}'", flush=True)
            if done % 10_000 == 0 and done < len(seeds):
                print(f"{done:,} schedules so far", flush=True)
    print(f"{len(seeds):,} schedules from the seed {seeds.start}: {failures:,} broke a promise")
    print(f"  endings: {_listed(endings)}\n  {faults.total():,} faults: {_listed(faults)}")
    return failures


def soak_kills(kills, seed):
    folder = Path(tempfile.mkdtemp(prefix="amends-soak-"))
    tally = kill_at_random(folder, kills, seed)
    print(*tally.problems[:_MOST_SHOWN], sep="\n", end="\n" if tally.problems else "")
    print(f"{tally.kills:,} kills: {len(tally.problems):,} problems")
    print(f"  {tally.runs:,} runs, in which the kills cut off {tally.calls_cut_off:,} calls")
    if tally.problems:
        print(f"  the ledger and the journals are kept in {folder}")
    else:
        shutil.rmtree(folder)
    return len(tally.problems)


def _listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common())


def _count(text):
    if int(text) < 0:
        raise argparse.ArgumentTypeError("it must be zero or more")
    return int(text)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m simulation.soak", description=__doc__)
    parser.add_argument("--schedules", type=_count, default=100_000, help="how many (default: %(default)s)")
    parser.add_argument("--kills", type=_count, default=1_000, help="how many (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the first schedule, and of the kills (default: 0)")
    parser.add_argument("--jobs", type=_count, default=0, help="processes for the schedules (default: one a core)")
    parser.add_argument("--replay", type=int, metavar="SEED", help="only print the story of that schedule")
    options = parser.parse_args(arguments)
    if options.replay is not None:
        schedule = _watched(options.replay)
        print(schedule.story())
        return int(bool(schedule.problems))
    began, problems = time.monotonic(), 0
    if options.schedules:
        seeds = range(options.seed, options.seed + options.schedules)
        problems += soak_schedules(seeds, options.jobs or os.cpu_count())
    if options.kills:
        problems += soak_kills(options.kills, options.seed)
    print(f"{'FAILED' if problems else 'Passed'} in {time.monotonic() - began:.0f} s")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
