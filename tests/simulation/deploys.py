"""A deploy kills every process, and starts others with changed code."""

from simulation.callers import RUN
from simulation.plans import LEASE, RAISED_SETTLE
from simulation.tools import application


def deploy(schedule):
    change = schedule.plan.change
    schedule.note("a deploy: {}", change)
    _replace_processes(schedule, change)
    if change == "settle raised":
        _slow_the_services(schedule)
    elif change == "definition missing" and schedule.checker.events:
        _expect_to_be_told(schedule)
    if change == "definition missing":
        schedule.note("the definitions are back")
        _replace_processes(schedule, None)


def _replace_processes(schedule, change):
    for process in schedule.processes:
        process.stop()
    schedule.application = application(schedule.plan, change)


def _slow_the_services(schedule):
    """That is why `settle` was raised: requests that are on their way take longer than the old one allowed."""
    for request in schedule.world.requests:
        if request.landing is not None:
            request.landing.cancel()
            lands_at = request.sent_at + RAISED_SETTLE * schedule.random.uniform(0.5, 0.95)
            request.landing = schedule.timeline.after(max(0.0, lands_at - schedule.now()), schedule.land, request)


def _expect_to_be_told(schedule):
    """A run that no worker can move must not go on looking busy."""
    weather, people = schedule.weather, schedule.people
    faults_left, weather.left = weather.left, 0
    people.told_of.discard("definition")
    for _ in range(4):
        schedule.start("recover")
        schedule.timeline.run_for(LEASE + 1)
    weather.left = faults_left
    report = schedule.reader.report(RUN)
    if report.status in ("running", "compensating"):
        schedule.checker.fail("stuck", f"no worker has its definition, and the run is said to be {report.status}")
    elif any(todo.reason == "definition" for todo in report.todo) and "definition" not in people.told_of:
        schedule.checker.fail("stuck", "no worker has its definition, and on_attention was not told")
