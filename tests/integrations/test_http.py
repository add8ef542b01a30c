"""`classify`, on the errors that real clients raise against a real server on loopback."""

import asyncio
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from amends import Compensation, Conflict, Failed, MemoryLedger, Orchestrator, Saga, Transient
from amends.integrations.http import classify
from amends.testing import FakeClock
from support.http_server import CUT_BODY, DROP, DROP_AND_DIE, HANG, Server

NEEDS = "run `pip install httpx requests`"
httpx = pytest.importorskip("httpx", reason=NEEDS)
requests = pytest.importorskip("requests", reason=NEEDS)
Retry = pytest.importorskip("urllib3", reason=NEEDS).Retry


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with Server() as server:
        yield server


@pytest.fixture
def closed_url():
    with socket.socket() as reserved:  # Bound, so nobody else takes the port, but not listening.
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/"


# verify=False below only saves loading certificates: every URL here is plain HTTP.
def send_httpx(url, method="POST", timeout=5, library=httpx):
    with library.Client(verify=False, trust_env=False, follow_redirects=True) as client:
        client.request(method, url, timeout=timeout).raise_for_status()


def send_httpx2(url, method="POST", timeout=5):
    library = pytest.importorskip("httpx2", reason="run `pip install httpx2`")
    send_httpx(url, method, timeout, library)


def send_httpx_async(url, method="POST", timeout=5):
    async def request():
        async with httpx.AsyncClient(verify=False, trust_env=False) as client:
            return await client.request(method, url, timeout=timeout, follow_redirects=True)

    asyncio.run(request()).raise_for_status()


def send_requests(url, method="POST", timeout=5, retry=0):
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        session.request(method, url, timeout=timeout).raise_for_status()


@pytest.fixture(params=[send_httpx, send_httpx_async, send_httpx2, send_requests])
def send(request):
    return request.param


def verdict_on(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except Exception as error:
        return classify(error)
    pytest.fail("the call did not raise")


def kind_of(verdict):
    return None if verdict is None else type(verdict)


@pytest.mark.parametrize(
    ("statuses", "kind"),
    [
        ([400, 401, 402, 403, 404, 405, 410, 413, 422, 428, 451], Failed),
        ([412], Conflict),
        ([421, 425, 429], Transient),
        ([406, 408, 409, 460, 499, 500, 501, 502, 503, 504], None),
    ],
)
def test_only_a_clear_refusal_proves_that_nothing_happened(server, send, statuses, kind):
    server.script = list(statuses)
    kinds = {status: kind_of(verdict_on(send, server.url)) for status in statuses}
    assert kinds == dict.fromkeys(statuses, kind)


@pytest.mark.parametrize("status", [413, 429, 503])
def test_retry_after_is_passed_on(server, send, status):
    server.script = [(status, {"retry-after": "120"})]
    verdict = verdict_on(send, server.url)
    assert (type(verdict), verdict.retry_after) == (Transient, 120)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("0", 0),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 37),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 37),
        ("Sun Nov  6 08:49:37 1994", 37),
        ("Sun, 06 Nov 1994 08:00:00 GMT", 0),
        *[(junk, None) for junk in ["", "soon", "-5", "nan", "inf", "²", "9" * 400]],
        ("Sun, 06 Nov 99999999999 08:49:37 GMT", None),
    ],
)
def test_retry_after_is_read_in_every_form_by_the_servers_clock(server, value, seconds):
    server.script = [(429, {"Retry-After": value, "Date": "Sun, 06 Nov 1994 08:49:00 GMT"})]
    assert verdict_on(send_httpx, server.url).retry_after == seconds


def test_retry_after_does_not_excuse_a_gateway_timeout(server, send):
    server.script = [(504, {"Retry-After": "1"})]
    assert verdict_on(send, server.url) is None


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_refused_connection_is_transient(send, closed_url, method):
    assert kind_of(verdict_on(send, closed_url, method)) is Transient


def test_a_connection_that_is_never_accepted_is_transient(send):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener, ExitStack() as queue:
        address = listener.getsockname()
        with pytest.raises(TimeoutError):  # Fill the queue until the kernel stops answering.
            for _ in range(200):
                queue.enter_context(socket.create_connection(address, timeout=0.05))
        verdict = verdict_on(send, f"http://127.0.0.1:{address[1]}/", timeout=0.05)
    assert kind_of(verdict) is Transient


def test_a_url_without_a_scheme_fails(send):
    assert kind_of(verdict_on(send, "/charges")) is Failed


@pytest.mark.parametrize("reply", [DROP, CUT_BODY])
def test_a_lost_reply_is_unknown(server, send, reply):
    server.script = [reply]
    assert verdict_on(send, server.url) is None
    assert server.received == ["POST"]


def test_a_reply_that_does_not_come_in_time_is_unknown(server, send):
    server.script = [HANG]
    assert verdict_on(send, server.url, timeout=0.2) is None


@pytest.mark.parametrize("redirect", [301, 302, 303])
def test_no_error_after_a_redirect_says_anything_of_the_first_request(server, send, closed_url, redirect):
    for target, then in [("/receipt", [404]), ("/receipt", [429]), (closed_url, [])]:
        server.script = [(redirect, {"Location": target}), *then]
        assert verdict_on(send, server.url) is None
    assert server.received == ["POST", "GET", "POST", "GET", "POST"]


def test_a_redirect_to_a_bad_url_is_unknown(server, send):
    server.script = [(303, {"Location": "receipts://127.0.0.1/1"})]
    assert verdict_on(send, server.url) is None


def test_a_redirect_in_doubt_is_not_forgotten_after_a_harmless_one(server, send, closed_url):
    for last_hop, then in [("/b", [404]), (closed_url, [])]:
        server.script = [(303, {"Location": "/a"}), (307, {"Location": last_hop}), *then]
        assert verdict_on(send, server.url) is None
        server.script = [(307, {"Location": "/a"}), (303, {"Location": "/b"})]
        server.script += [(307, {"Location": last_hop}), *then]
        assert verdict_on(send, server.url) is None


@pytest.mark.parametrize("redirect", [307, 308])
def test_a_request_that_was_only_sent_elsewhere_is_judged_there(server, send, closed_url, redirect):
    server.script = [(redirect, {"Location": "/v2"}), 402, (redirect, {"Location": closed_url})]
    assert kind_of(verdict_on(send, server.url)) is Failed
    assert kind_of(verdict_on(send, server.url)) is Transient


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ([DROP, 404], None),
        ([DROP, 412], None),
        ([502, 404], None),
        ([DROP, (307, {"Location": "/v2"}), 404], None),
        ([DROP_AND_DIE], None),
        ([429, 404], Failed),
    ],
)
def test_the_transports_own_retries_are_taken_into_account(server, script, kind):
    server.script = list(script)
    retry = Retry(total=2, status_forcelist=[429, 502])
    assert kind_of(verdict_on(send_requests, server.url, "DELETE", retry=retry)) is kind
    assert server.received == ["DELETE"] * len(script)


def test_retries_that_never_connected_are_transient(closed_url):
    assert kind_of(verdict_on(send_requests, closed_url, retry=Retry(total=2))) is Transient


@pytest.mark.parametrize(("first", "kind"), [(DROP, None), (500, None), (401, Failed)])
def test_a_second_try_in_an_except_block_answers_for_the_first_too(server, send, first, kind):
    def send_twice():
        try:
            send(server.url)
        except Exception:
            send(server.url)

    server.script = [first, 404]
    assert kind_of(verdict_on(send_twice)) is kind


def test_other_errors_are_unknown_even_if_they_wrap_or_resemble_an_http_error(server):
    class ConnectError(Exception):
        pass

    def sdk_call():
        try:
            send_httpx(server.url)
        except httpx.HTTPError as error:
            raise RuntimeError("gave up after an unknown number of tries") from error

    server.script = [404]
    assert verdict_on(sdk_call) is None
    for error in ConnectError(), KeyError("id"), requests.HTTPError(), requests.ConnectionError():
        assert classify(error) is None


def test_the_verdict_does_not_repeat_the_url(server, send):
    server.script = [402]
    verdict = verdict_on(send, server.url + "?token=secret")
    assert str(verdict) == "the server answered 402 Payment Required"


def test_neither_client_is_imported():
    code = "import sys, amends.integrations.http; print({'httpx', 'requests'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def run_order(send, url):
    """Reserve, then pay."""
    release = Compensation(lambda: send(url, "DELETE"), classify=classify)
    saga = (
        Saga("order")
        .step("reserve", lambda: send(url, "PUT"), compensate=release, classify=classify)
        .step("pay", lambda: send(url), compensate=lambda: None, classify=classify)
    )
    with Orchestrator(MemoryLedger(), clock=FakeClock()) as orchestrator:
        return orchestrator.run(saga, check=False)


@pytest.mark.parametrize("send", [send_httpx, send_requests])
@pytest.mark.parametrize(
    ("script", "received", "status"),
    [
        ([200, (429, {"Retry-After": "2"}), 200], ["PUT", "POST", "POST"], "completed"),
        ([200, 402, 204], ["PUT", "POST", "DELETE"], "compensated"),
        ([200, 412, 204], ["PUT", "POST", "DELETE"], "compensated"),
        ([200, DROP, 204], ["PUT", "POST", "DELETE"], "needs_attention"),
    ],
)
def test_a_saga_repeats_only_what_was_turned_away(server, send, script, received, status):
    server.script = list(script)
    assert (run_order(send, server.url).status, server.received) == (status, received)


def test_a_412_puts_a_compensation_in_conflict(server, send):
    server.script = [200, 402, 412]
    assert run_order(send, server.url).steps["reserve"].compensation == "conflict"


def test_a_saga_fails_cleanly_when_the_server_is_down(send, closed_url):
    report = run_order(send, closed_url)
    assert (report.status, report.failed) == ("compensated", ["reserve"])
    assert report.steps["reserve"].attempts == 6
