"""Spans, as the OpenTelemetry SDK exports them."""

from contextlib import contextmanager

import pytest

pytest.importorskip("opentelemetry.sdk", reason="these need opentelemetry-sdk: pip install '.[dev]'")

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from amends import DefinitionError, Failed, Orchestrator, SagaFailed
from amends.integrations.otel import OpenTelemetryTracer
from support.app import RUN
from support.ledgers import on_sqlite
from support.processes import eventually
from support.world import BUSY, KILLED_AFTER, LOST_REPLY, REFUSED, Fault, raising

pytestmark = on_sqlite


class Telemetry:
    def __init__(self):
        self.provider, self._exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = self.provider.get_tracer("application").start_as_current_span

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def under(self, parent):
        """The name and the ending of each child, in the order in which they ended."""
        children = (span for span in self.spans if span.parent == parent.get_span_context())
        return [
            (span.name, span.attributes.get("amends.outcome") or span.attributes.get("amends.status"))
            for span in children
        ]


@pytest.fixture
def otel():
    return Telemetry()


@pytest.fixture
def app(boot, otel):
    return boot(tracer=OpenTelemetryTracer(otel.provider))


def links(span):
    return [(link.context.trace_id, link.context.span_id) for link in span.links]


def ids(span):
    return span.context.trace_id, span.context.span_id


@pytest.mark.parametrize("options", [{}, {"timeout": 20}], ids=["here", "on another thread"])
def test_a_run_has_a_span_for_each_attempt_and_compensation_under_the_callers(app, world, otel, options):
    def request():
        with otel.span("POST /bookings"):
            pass

    world.script("flight", BUSY, Fault(then=request))
    world.script("hotel", REFUSED)
    with otel.span("caller") as caller:
        app.play(world.saga("flight hotel", flight=options))
    app.expect("compensated", "+flight -flight")

    (run,) = otel.named("run trip")
    assert otel.under(caller) == [("run trip", "compensated")]
    assert otel.under(run) == [
        ("attempt flight", "transient"),
        ("attempt flight", "succeeded"),
        ("attempt hotel", "failed"),
        ("compensate flight", "succeeded"),
    ]
    busy, booked = otel.named("attempt flight")
    assert otel.under(booked) == [("POST /bookings", None)]
    assert dict(booked.attributes) == {
        "amends.run_id": RUN,
        "amends.saga": "trip",
        "amends.step": "flight",
        "amends.kind": "action",
        "amends.attempt": 2,
        "amends.outcome": "succeeded",
    }
    assert [span.status.status_code for span in (run, busy, booked)] == [*[StatusCode.ERROR] * 2, StatusCode.UNSET]
    assert not any(span.links for span in otel.spans)


def test_a_scope_holds_its_calls_and_links_each_to_the_span_it_was_made_in(app, world, otel):
    flight, hotel = world.tool("flight"), world.tool("hotel")
    world.script("hotel", REFUSED)

    def in_a_span_of_its_own(tool):
        def call():
            with otel.span("execute_tool"):
                return tool("b")

        async def acall():
            with otel.span("execute_tool"):
                return await tool("b")

        return acall if world.asynchronous else call

    with otel.span("caller") as caller, pytest.raises(SagaFailed), app.scope():
        app.call(flight, "a")
        app.call(in_a_span_of_its_own(flight))
        app.attempt(hotel)

    (run,) = otel.named("run scope")
    assert ("run scope", "compensated") in otel.under(caller)
    assert [name for name, _ in otel.under(run)] == [
        *["attempt flight"] * 2,
        "attempt hotel",
        *["compensate flight"] * 2,
    ]
    first, second = otel.named("attempt flight")
    assert second.attributes["amends.step"] == "flight#2"
    assert (links(first), links(second)) == ([], [ids(*otel.named("execute_tool"))])


def test_a_scope_entered_again_has_one_span_for_each_entry(app, world, otel):
    send = world.tool("send", compensability="irreversible")
    with app.scope():
        app.attempt(send)
    app.grant()
    with otel.span("next message") as caller, app.scope():
        app.call(send)

    first, second = otel.named("run scope")
    assert first.attributes["amends.status"] == "waiting" and first.status.is_ok
    assert otel.under(caller) == [("run scope", "completed")]
    assert links(second) == [ids(first)]


def test_a_run_recovered_after_kill_9_links_to_the_trace_it_began_in(boot, world, otel, crash):
    saga = world.saga("flight hotel", flight={"idempotent": True})
    tracer = OpenTelemetryTracer(otel.provider)
    world.script("flight", KILLED_AFTER)
    with otel.span("request") as request:
        crash(lambda: boot(tracer=tracer).play(saga))

    app = boot(sagas=[saga], tracer=tracer)
    with otel.span("start-up") as recoverer:
        app.recover()
    app.expect("completed", "+flight +hotel")
    assert otel.under(recoverer)[-1] == ("run trip", "completed")
    for run in otel.named("run trip"):
        assert [trace_id for trace_id, _ in links(run)] == [request.context.trace_id] != [run.context.trace_id]
    assert otel.named("attempt flight")[0].attributes["amends.attempt"] == 2


def test_a_run_left_for_a_worker_links_to_where_it_was_started(app, world, otel):
    app.start(world.saga("flight"), run_id=RUN)
    app.recover()
    started, worked = otel.named("run trip")
    assert links(worked) == [ids(started)] and worked.parent is None


def test_a_run_begun_without_a_tracer_is_traced_from_where_one_takes_it_up(boot, app, world, otel):
    boot().start(saga := world.saga("flight"), run_id=RUN)
    app.play(saga)
    (run,) = otel.named("run trip")
    assert (links(run), otel.under(run)) == ([], [("attempt flight", "succeeded")])


def test_an_attempt_that_outlives_its_timeout_still_ends_its_span(app, world, otel):
    gate = world.hold("flight")
    app.play(world.saga("flight", flight={"timeout": 0.05}))
    gate.open()
    eventually(lambda: otel.named("run trip") and otel.named("attempt flight"))
    outcome = otel.named("attempt flight")[0].attributes["amends.outcome"]
    assert outcome == ("unknown" if world.asynchronous else "succeeded")  # a task is cancelled; a thread runs on


def test_no_argument_result_context_or_error_text_is_exported(app, world, otel):
    world.script("hotel", raising(lambda: Failed("private")))
    world.script("undo flight", raising(lambda: ValueError("private")))
    world.script("car", LOST_REPLY)
    app.play(world.saga("flight hotel"), {"item": "private"}, context={"user": "private"})
    with pytest.raises(RuntimeError), app.scope("chat"):
        app.attempt(world.tool("car"), "private")
        raise RuntimeError("private")

    exported = "".join(span.to_json() for span in otel.spans)
    assert len(otel.spans) == 6
    for text in ("private", "flight-1", "reply lost", *world.keys()):
        assert text not in exported


@pytest.mark.parametrize("breaks", ["begin", "attempt", "ended", "leaving", "end"])
def test_a_tracer_that_raises_changes_nothing(boot, world, breaks, caplog):
    def reach(point):
        if point == breaks:
            raise RuntimeError("the collector is away")

    class Broken:
        link = None

        def begin(self, run_id, saga, link):
            reach("begin")
            return self

        @contextmanager
        def attempt(self, step, kind, number):
            reach("attempt")
            yield self
            reach("leaving")

        def ended(self, outcome):
            reach("ended")

        def end(self, status):
            reach("end")

    app = boot(tracer=Broken())
    world.script("hotel", REFUSED)
    app.play(world.saga("flight hotel"))
    app.expect("compensated", "+flight -flight")
    assert "tracer raised" in caplog.text


def test_with_no_sdk_set_up_runs_go_on_untraced(boot, world):
    app = boot(tracer=OpenTelemetryTracer())
    app.play(world.saga("flight"))
    app.expect("completed", "+flight")


def test_what_is_not_a_tracer_is_refused(ledger, otel):
    for wrong in (OpenTelemetryTracer, otel.provider.get_tracer("application")):
        with pytest.raises(DefinitionError, match="OpenTelemetryTracer"):
            Orchestrator(ledger, tracer=wrong)
