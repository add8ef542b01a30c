"""gRPC, sync and async. Messages are plain bytes."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from .outcomes import outcome, read

grpc = pytest.importorskip("grpc", reason="these need grpcio: pip install '.[dev]'")

OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", 100)]


@pytest.fixture
def port():
    released = threading.Event()

    def book(request, context):
        if request == b"hang":
            released.wait()
        elif request == b"die":
            server.stop(0)
            released.wait()
        elif request != b"say much":
            context.abort(grpc.StatusCode[request.decode()], "no")
        return b"x" * 200

    server = grpc.server(ThreadPoolExecutor(4))
    methods = {"Book": grpc.unary_unary_rpc_method_handler(book)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Hotel", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield port
    released.set()
    server.stop(0).wait()


def call_sync(port, request, timeout=10):
    with grpc.insecure_channel(f"ipv4:127.0.0.1:{port}", OPTIONS) as channel:
        channel.unary_unary("/Hotel/Book")(request, timeout=timeout)


def call_async(port, request, timeout=10):
    async def call():
        async with grpc.aio.insecure_channel(f"ipv4:127.0.0.1:{port}", OPTIONS) as channel:
            await channel.unary_unary("/Hotel/Book")(request, timeout=timeout)

    asyncio.run(call())


@pytest.fixture(params=[call_sync, call_async])
def call(request):
    return request.param


@pytest.mark.parametrize("request_", [b"hang", b"die", b"say much", b"INTERNAL"])
def test_a_lost_reply_is_unknown_whatever_the_step_says(call, port, request_):
    assert outcome(lambda: call(port, request_, 0.2 if request_ == b"hang" else 10)) == "unknown"


@pytest.mark.parametrize("code", [b"NOT_FOUND", b"FAILED_PRECONDITION", b"RESOURCE_EXHAUSTED"])
def test_a_refusal_is_a_failure(call, port, code):
    assert outcome(lambda: call(port, code)) == "failed"


def test_a_refused_connection_is_a_failure(call, closed_port):
    assert outcome(lambda: call(closed_port, b"")) == "failed"


@pytest.mark.parametrize(("code", "attempts"), [(b"UNAVAILABLE", 2), (b"NOT_FOUND", 1)])
def test_a_read_is_tried_again_only_after_trouble_that_may_pass(call, port, code, attempts):
    assert read(lambda: call(port, code)) == ("failed", attempts)
