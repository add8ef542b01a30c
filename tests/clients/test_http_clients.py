"""HTTP clients, and the SDKs that are built on them."""

import asyncio
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from functools import partial

import pytest

from amends import MemoryLedger, Orchestrator, compensable
from amends.integrations.http import classify
from support.http_server import CUT_BODY, DROP, DROP_AND_DIE, HANG

from .outcomes import outcome, read, run_step


def need(module):
    return pytest.importorskip(module, reason=f"this needs {module}: pip install '.[dev]'")


# Each takes the client's module first. verify=False only saves loading certificates: every URL is plain HTTP.
def with_httpx(httpx, url, timeout=5):
    httpx.post(url, timeout=timeout, verify=False, follow_redirects=True).raise_for_status()


def with_async_httpx(httpx, url, timeout=5):
    async def post():
        async with httpx.AsyncClient(verify=False, follow_redirects=True) as client:
            (await client.post(url, timeout=timeout)).raise_for_status()

    asyncio.run(post())


def with_requests(requests, url, timeout=5):
    requests.post(url, timeout=timeout).raise_for_status()


def with_urllib(_, url, timeout=5):
    with urllib.request.build_opener().open(url, b"", timeout) as response:
        response.read()


def with_aiohttp(aiohttp, url, timeout=5, method="POST"):
    async def send():
        limits = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
        async with aiohttp.ClientSession(timeout=limits) as session, session.request(method, url) as response:
            response.raise_for_status()
            await response.read()

    asyncio.run(send())


def with_botocore(botocore, url, timeout=5, retries=0):
    config = need("botocore.config").Config(
        connect_timeout=timeout, read_timeout=timeout, retries={"max_attempts": retries}
    )
    credentials = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    session = need("botocore.session").get_session()
    client = session.create_client("dynamodb", "us-east-1", endpoint_url=url, config=config, **credentials)
    client.put_item(TableName="orders", Item={"id": {"S": "1"}})


def with_openai(openai, url, timeout=5, retries=0):
    with openai.OpenAI(base_url=url, api_key="dummy", timeout=timeout, max_retries=retries) as client:
        client.batches.cancel("batch_1")


def stripe_client(stripe, url, timeout, retries):
    http = stripe.RequestsClient(timeout=timeout)
    addresses = {"api": url.rstrip("/")}
    return stripe.StripeClient("sk_test_dummy", base_addresses=addresses, http_client=http, max_network_retries=retries)


def with_stripe(stripe, url, timeout=5, retries=0):
    stripe_client(stripe, url, timeout, retries).v1.charges.create({"amount": 5})


CLIENTS = {
    "httpx": ("httpx", with_httpx),
    "httpx2": ("httpx2", with_httpx),
    "async httpx": ("httpx", with_async_httpx),
    "requests": ("requests", with_requests),
    "urllib": ("urllib", with_urllib),
    "aiohttp": ("aiohttp", with_aiohttp),
    "botocore": ("botocore", with_botocore),
    "openai": ("openai", with_openai),
    "stripe": ("stripe", with_stripe),
}


def only(*names):
    return pytest.mark.parametrize("send", names, indirect=True)


@pytest.fixture(params=CLIENTS)
def send(request, service, monkeypatch):
    name, function = CLIENTS[request.param]
    module = need(name)
    if name == "stripe":
        monkeypatch.setattr(module, "enable_telemetry", False)
        monkeypatch.setattr(module.HTTPClient, "INITIAL_DELAY", 0.001)
    service.body = b'{"error": {"message": "no"}}'
    return partial(function, module)


@pytest.mark.parametrize("reply", [DROP, CUT_BODY, HANG, 502, 504])
def test_a_lost_reply_is_unknown_whatever_the_step_says(service, send, reply):
    service.script = [reply]
    assert outcome(lambda: send(service.url, timeout=0.2 if reply == HANG else 5)) == "unknown"
    assert service.received == ["POST"]


@pytest.mark.parametrize("status", [400, 402, 429])
def test_a_refusal_is_a_failure(service, send, status):
    service.script = [status]
    assert outcome(lambda: send(service.url)) == "failed"
    assert service.received == ["POST"]


def test_a_refused_connection_is_a_failure(send, closed_port):
    assert outcome(lambda: send(f"http://127.0.0.1:{closed_port}/")) == "failed"


@only(*(name for name in CLIENTS if name != "urllib"))  # urllib raises the same error for a timeout in sending
def test_a_timeout_in_connecting_is_a_failure(send):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener, ExitStack() as queue:
        address = listener.getsockname()
        with pytest.raises(TimeoutError):  # Fill the queue until the kernel stops answering.
            for _ in range(200):
                queue.enter_context(socket.create_connection(address, timeout=0.05))
        assert outcome(lambda: send(f"http://127.0.0.1:{address[1]}/", timeout=0.05)) == "failed"


@only("botocore", "openai", "stripe")
@pytest.mark.parametrize("script", [[DROP, 429], [DROP, 409], [DROP_AND_DIE]], ids=str)
def test_the_answer_to_a_clients_own_retry_says_nothing_of_the_first_try(service, send, script):
    service.script = list(script)
    assert outcome(lambda: send(service.url, retries=1)) == "unknown"
    assert service.received == ["POST"] * len(script)


@only("botocore", "openai", "stripe")
def test_a_refusal_of_the_first_try_counts_though_the_client_could_have_retried(service, send):
    service.script = [402]
    assert outcome(lambda: send(service.url, retries=2)) == "failed"


@only("stripe")
def test_stripe_has_no_key_by_which_to_replay_a_delete(service, send):
    service.script = [DROP, 404]
    customers = stripe_client(need("stripe"), service.url, 5, retries=1).v1.customers
    assert outcome(lambda: customers.delete("cus_1")) == "unknown"
    assert service.received == ["DELETE", "DELETE"]


@only("aiohttp")
def test_aiohttp_repeats_a_delete_by_itself(service, send, closed_port):
    service.script = [DROP_AND_DIE]
    assert outcome(lambda: send(service.url, method="DELETE")) == "unknown"
    assert outcome(lambda: send(f"http://127.0.0.1:{closed_port}/", method="DELETE")) == "failed"


@pytest.mark.parametrize(("script", "status"), [([DROP, 404], "unknown"), ([429, 404], "failed")])
def test_a_retry_by_urllib3_counts_only_if_each_try_was_turned_away(service, script, status):
    requests, retry = need("requests"), need("urllib3").Retry(total=1, status_forcelist=[429])
    service.script = list(script)
    with requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        assert outcome(lambda: session.delete(service.url).raise_for_status()) == status


@only("httpx", "requests", "aiohttp")
@pytest.mark.parametrize(("redirect", "status"), [(303, "unknown"), (307, "failed")])
def test_a_redirect_may_follow_a_request_that_was_carried_out(service, send, closed_port, redirect, status):
    service.script = [(redirect, {"Location": "/next"}), 404]
    assert outcome(lambda: send(service.url)) == status
    service.script = [(redirect, {"Location": f"http://127.0.0.1:{closed_port}/"})]
    assert outcome(lambda: send(service.url)) == status


@only("httpx", "requests", "aiohttp", "urllib", "openai")
@pytest.mark.parametrize("redirect", [301, 302, 303])
def test_an_error_on_the_next_page_says_nothing_of_the_request(service, send, closed_port, redirect):
    for target, then in (("/next", [404]), (f"http://127.0.0.1:{closed_port}/", [])):
        service.script = [(redirect, {"Location": target}), *then]
        assert outcome(lambda: send(service.url)) == "unknown"


@pytest.mark.parametrize(
    ("redirect", "status"), [(301, "unknown"), (302, "unknown"), (303, "unknown"), (307, "failed")]
)
def test_a_redirect_that_is_not_followed_is_judged_alike(service, redirect, status):
    httpx = need("httpx")
    service.script = [(redirect, {"Location": "/next"})]
    assert outcome(lambda: httpx.post(service.url, verify=False).raise_for_status()) == status


@only("openai")
def test_a_clients_result_is_stored_and_can_be_passed_on(service, send):
    openai = need("openai")
    service.script, service.body = [(200, {"x-request-id": "req_1"})], b'{"id": "batch_1"}'

    @compensable(compensate=lambda: None)
    def cancel():
        with openai.OpenAI(base_url=service.url, api_key="dummy") as client:
            return client.batches.cancel("batch_1")

    @compensable(compensate=lambda: None)
    def note(batch) -> str:
        return batch.id

    with Orchestrator(MemoryLedger()).scope() as scope:
        assert (batch := cancel())._request_id == "req_1"
        assert note(batch) == "batch_1"
    assert scope.report.steps["cancel"].result["id"] == "batch_1"


@pytest.mark.parametrize("then", ["refused", "not connected"])
def test_a_timeout_of_the_callers_own_is_not_made_good_by_the_repeat(service, closed_port, then):
    httpx = need("httpx")
    service.script = [HANG, 422]

    async def book():
        async with httpx.AsyncClient(verify=False) as client:
            try:
                async with asyncio.timeout(None) as limit:
                    posting = asyncio.ensure_future(client.post(service.url))
                    while not service.received:
                        await asyncio.sleep(0.005)
                    limit.reschedule(0)
                    await posting
            except TimeoutError:
                again = service.url if then == "refused" else f"http://127.0.0.1:{closed_port}/"
                (await client.post(again)).raise_for_status()

    step = run_step(lambda: asyncio.run(book()), compensate=lambda: None, classify=classify)
    assert (step.status, step.attempts) == ("unknown", 1)


def test_a_reply_that_cannot_be_read_is_no_refusal(service):
    requests = need("requests")
    service.script, service.body = [201], b"<html>Booked</html>"
    assert outcome(lambda: requests.post(service.url).json()) == "unknown"


@pytest.mark.parametrize(
    ("reply", "expected"), [(DROP, 2), (CUT_BODY, 2), (500, 2), (502, 2), (503, 2), (400, 1), (404, 1)]
)
def test_a_read_is_tried_again_only_after_trouble_that_may_pass(service, send, reply, expected):
    service.script = [reply, 400]
    assert read(lambda: send(service.url)) == ("failed", expected)
    assert len(service.received) == expected


def test_no_client_is_imported():
    clients = "aiohttp botocore grpc httpx httpx2 openai psycopg requests sqlalchemy stripe urllib3"
    code = f"import sys, amends.integrations.http; print(set({clients!r}.split()) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
