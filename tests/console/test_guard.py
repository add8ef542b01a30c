"""Who can decide: behind an application's login, and with `amends console`."""

import signal
import socket
import subprocess

import httpx
import pytest

from amends import DefinitionError
from amends.cli import main

from .visitor import COMMAND, Page, Visitor, console, served

from starlette.exceptions import HTTPException  # isort: skip
from starlette.responses import PlainTextResponse  # isort: skip


@pytest.fixture
def desk(trips):
    trips.book("fee")
    return trips.desk


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs login="),
        ({"login": "support"}, "needs login="),
        ({"login": str, "hosts": []}, "exact names"),
        ({"login": str, "hosts": ["*"]}, "exact names"),
        ({"login": str, "hosts": ["https://ops.example"]}, "exact names"),
    ],
)
def test_an_unsafe_mounting_is_refused(trips, options, cause):
    with pytest.raises(DefinitionError, match=cause):
        console(trips.desk, **options)


def unauthorised():
    raise HTTPException(401, "Sign in first")


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (lambda: None, 403),
        (lambda: False, 403),
        (lambda: " ", 403),
        (lambda: PlainTextResponse("Sign in first", 401), 401),
        (unauthorised, 401),
    ],
)
def test_someone_whom_the_login_turns_away_sees_and_changes_nothing(desk, answer, status):
    signed_in = True

    async def login(request):
        return "support" if signed_in else answer()

    visitor = Visitor(desk, login=login)
    inbox = visitor.open()
    signed_in = False
    for page in (*map(visitor.open, ("", "runs", "run?id=fee")), visitor.press(inbox, "approve")):
        assert page.status == status and "hotel" not in page.text
    assert desk.approvals()


def test_a_login_must_give_a_name(desk):
    with pytest.raises(TypeError, match="the person's name"):
        Visitor(desk, login=lambda request: True).open()


@pytest.mark.parametrize(
    ("request_with", "status"),
    [
        ({"headers": {"origin": "http://other.example"}}, 403),
        ({"headers": {"origin": "http://localhost:1"}}, 403),
        ({"headers": {"origin": "null"}}, 403),
        ({"headers": {"sec-fetch-site": "cross-site"}}, 403),
        ({"headers": {"sec-fetch-site": "same-site"}}, 403),
        ({"headers": {"host": "other.example"}}, 400),
        ({"csrf": ""}, 403),
        ({"csrf": "guessé"}, 403),
        ({"method": "GET"}, 405),
        ({"note": "x" * 2**22}, 413),
    ],
    ids=lambda each: str(each)[:50],
)
def test_only_a_post_from_the_consoles_own_page_decides(desk, request_with, status):
    visitor = Visitor(desk)
    url, fields = visitor.open().submission("approve")
    how = {name: value for name, value in request_with.items() if name in ("headers", "method")}
    changed = {name: value for name, value in request_with.items() if name not in how}
    assert visitor.send(url, fields | changed, **how).status == status
    assert desk.approvals()
    visitor.send(url, fields, headers={"origin": "http://localhost"})
    assert not desk.approvals()


def test_a_form_that_was_given_to_another_browser_is_refused(desk):
    page, other = Visitor(desk).open(), Visitor(desk)
    assert [other.press(page, "approve").status for _ in ("with no cookie", "with its own")] == [403, 403]
    assert desk.approvals()


def test_it_answers_only_to_the_names_it_is_given(desk):
    base = "https://ops.example:8443/ops/"
    refused = Visitor(desk, base).open()
    assert refused.status == 400 and "hosts=" in refused.text
    assert Visitor(desk, hosts=["ops.example"]).open().status == 400
    assert Visitor(desk, "http://[::1]:8000/ops/").open().status == 200
    page = Visitor(desk, base, hosts="Ops.Example").open()
    assert page.status == 200 and "Secure" in page.response.headers["set-cookie"]


def test_a_form_works_in_any_process_of_the_application(desk):
    first, second = Visitor(desk), Visitor(desk)
    page = first.open()
    second.client.cookies = first.client.cookies
    second.press(page, "approve")
    assert not desk.approvals()


def test_pages_load_only_their_own_files_and_cannot_be_framed_or_cached(desk):
    visitor = Visitor(desk)
    for page in map(visitor.open, ("", "runs", "run?id=fee")):
        headers = page.response.headers
        assert "default-src 'none'" in headers["content-security-policy"]
        assert "frame-ancestors 'none'" in headers["content-security-policy"]
        assert headers["cache-control"] == "no-store"
        for _, url in page.links:
            assert str(url).startswith("http://localhost/ops/") and visitor.open(url).status == 200


def test_the_command_serves_loopback_under_a_token_and_stops_quietly(trips, desk):
    with served(trips.ledger) as (address, process), httpx.Client(trust_env=False, timeout=20) as client:
        root, token = address.rstrip("/").rsplit("/", 1)
        assert root.startswith("http://127.0.0.1:") and len(token) >= 32
        url, fields = Page(client.get(address)).submission("approve")
        for wrong in ("", "/guessé", f"/{token[:-1]}"):
            for answer in (
                client.get(f"{root}{wrong}/"),
                client.post(str(url).replace(f"/{token}", wrong), data=fields, follow_redirects=True),
            ):
                assert answer.status_code == 403 and "amends console" in answer.text and token not in answer.text
        assert client.post(url, data=fields, headers={"origin": "http://other.example"}).status_code == 403
        assert client.get(address, headers={"host": "other.example"}).status_code == 400
        assert trips.signed("fee") == []

        assert client.post(url, data=fields).status_code == 303
        assert trips.signed("fee") == ["compensation of hotel: approved by support"]
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0
        said = process.stderr.read()
        assert "Traceback" not in said and token not in said


def test_the_command_names_a_port_that_is_taken(trips, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main(["console", "--ledger", str(trips.ledger), "--port", port]) == 1
    assert f"port {port} cannot be used" in capsys.readouterr().err


@pytest.mark.parametrize("missing", ["jinja2", "uvicorn"])
def test_the_command_names_its_extra_when_that_is_missing(trips, missing):
    code = f"import sys; sys.modules[{missing!r}] = None; from amends.cli import main; sys.exit(main())"
    command = [COMMAND[0], "-c", code, "console", "--ledger", str(trips.ledger)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "pip install '.[console]'" in done.stderr and "Traceback" not in done.stderr
