import os
import socket

import pytest

from amends import Orchestrator
from amends.testing import FakeClock
from frameworks.rig import FRAMEWORKS, MODES, rig_for
from frameworks.travel import Travel


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Turns tracing off whatever the environment says, and fails a test in which anything looks for the network."""
    for name in list(os.environ):
        if name.startswith(("LANGSMITH_", "LANGCHAIN_", "OPENAI_", "LOGFIRE_")):
            monkeypatch.delenv(name)
    attempts, connect = [], socket.socket.connect

    def refuse(*where, **_):
        attempts.append(where)
        raise OSError("these tests use no network")

    def connect_locally(self, address):
        return connect(self, address) if self.family == socket.AF_UNIX else refuse(address)

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", connect_locally)
    yield
    assert not attempts


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def rig(framework, mode):
    return rig_for(framework, mode)


@pytest.fixture
def travel(tmp_path, request):
    """Its tools are async in the async mode. So a stream covers sync tools under an event loop."""
    asynchronous = "mode" in request.fixturenames and request.getfixturevalue("mode") == "async"
    travel = Travel(tmp_path, asynchronous)
    yield travel
    travel.world.open_gates()


@pytest.fixture
def orchestrator(travel):
    with Orchestrator(travel.ledger, clock=FakeClock()) as orchestrator:
        yield orchestrator
