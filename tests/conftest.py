"""Fixtures for all tests. With AMENDS_NO_SKIPS set, a skipped test is a failed one."""

import os
import signal

import pytest

pytest.register_assert_rewrite("support")

from amends import Orchestrator  # noqa: E402
from amends.testing import FakeClock  # noqa: E402
from support.app import RUNNERS, App  # noqa: E402
from support.ledgers import LEDGERS, WITH_SERVERS  # noqa: E402
from support.processes import exit_code, fork  # noqa: E402
from support.world import World  # noqa: E402

if WITH_SERVERS:
    from support.postgres_fixtures import *  # noqa: F403


def _forbid_skip(report):
    if report.skipped and not hasattr(report, "wasxfail") and "AMENDS_NO_SKIPS" in os.environ:
        _, _, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"AMENDS_NO_SKIPS is set, so this may not be skipped. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))


@pytest.fixture(params=RUNNERS)
def runner(request):
    """The runner's name, "sync" or "async". `app` and `world` follow it."""
    return request.param


@pytest.fixture(params=LEDGERS)
def ledger(request):
    """An empty store, in a form that `Orchestrator` takes."""
    return LEDGERS[request.param](request)


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def world(runner):
    world = World(asynchronous=runner == "async")
    yield world
    world.open_gates()


@pytest.fixture
def _open_apps(world):
    apps = []
    yield apps
    world.open_gates()
    for app in apps:
        app.close()


@pytest.fixture
def boot(ledger, runner, world, clock, _open_apps):
    """Opens one more `App` on the ledger, as a restart or a second worker would."""

    def boot(ledger=ledger, **options):
        _open_apps.append(App(Orchestrator(ledger, **{"clock": clock, **options}), runner, world))
        return _open_apps[-1]

    return boot


@pytest.fixture
def app(boot):
    return boot()


@pytest.fixture
def spawn(world, tmp_path, _open_apps):
    """Runs a function in a child process that shares the world. Open apps are closed first."""
    world.keep_on_disk(tmp_path / "world.jsonl")
    children = []

    def spawn(work):
        while _open_apps:
            _open_apps.pop().close()
        children.append(fork(work))
        return children[-1]

    yield spawn
    for child in children:
        child.kill()
        child.join()


@pytest.fixture
def crash(spawn):
    """Runs a function in a child process, which must die of SIGKILL."""

    def crash(work):
        assert exit_code(spawn(work)) == -signal.SIGKILL

    return crash
