"""A Temporal dev server on loopback, and a task queue of its own for each test."""

import os
import shutil

import pytest

from support.world import World


@pytest.fixture(scope="session")
def server():
    if os.environ.get("AMENDS_TEST_SERVERS") != "1":
        pytest.skip("needs a Temporal server: put the `temporal` program on PATH and set AMENDS_TEST_SERVERS=1")
    pytest.importorskip("temporalio", reason="needs amends[temporal]")
    from .cluster import Server

    program = shutil.which("temporal")
    assert program, "the `temporal` program is not on PATH"
    server = Server(program)
    yield server
    server.close()


@pytest.fixture
def world(request):
    return World(asynchronous=getattr(request, "param", False))


@pytest.fixture
def server_config():
    return ()


@pytest.fixture
def temporal(server, server_config, world):
    """Afterwards, every history that the test made must replay."""
    from .cluster import Queue

    queue = Queue(server, *server_config)
    try:
        yield queue
    finally:
        world.open_gates()
        queue.stop_workers()
    queue.replay()
