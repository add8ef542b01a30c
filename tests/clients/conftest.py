import socket

import pytest

from support.http_server import Server


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))


@pytest.fixture
def service():
    with Server() as server:
        yield server


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:  # Bound, so nobody else takes the port, but not listening.
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]
