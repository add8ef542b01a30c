"""OpenTelemetry spans for runs, attempts and compensations: `Orchestrator(tracer=OpenTelemetryTracer())`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from amends.adapters import AttemptSpan, RunSpan, needs_extra

with needs_extra("otel"):
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_W3C = TraceContextTextMapPropagator()
_BAD_STATUSES = ("needs_attention", "compensated", "closed")
_BAD_OUTCOMES = ("failed", "transient", "unknown", "conflict")


class OpenTelemetryTracer:
    """Uses the global tracer provider, unless it is given one."""

    def __init__(self, provider: trace.TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("amends", tracer_provider=provider)

    def begin(self, run_id: str, saga: str | None, link: str | None) -> RunSpan:
        first = trace.get_current_span(_W3C.extract({"traceparent": link or ""}, Context()))
        ids = {"amends.run_id": run_id, **({"amends.saga": saga} if saga else {})}
        span = self._tracer.start_span(f"run {saga or 'scope'}", attributes=ids, links=_links_to(first))
        return _Run(self._tracer, span, trace.get_current_span(), ids)


@dataclass(frozen=True)
class _Run:
    tracer: trace.Tracer
    span: trace.Span
    caller: trace.Span
    ids: dict[str, str]

    @property
    def link(self) -> str | None:
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(self.span))
        return headers.get("traceparent")

    @contextmanager
    def attempt(self, step: str, kind: str, number: int) -> Iterator[AttemptSpan]:
        here = trace.get_current_span()  # in a scope, perhaps the agent framework's own span for this tool call
        name = re.sub(r"#\d+$", "", step)  # backends group by name, so a tool's calls share one
        with self.tracer.start_as_current_span(
            f"{'attempt' if kind == 'action' else 'compensate'} {name}",
            trace.set_span_in_context(self.span),
            attributes={**self.ids, "amends.step": step, "amends.kind": kind, "amends.attempt": number},
            links=[] if here is self.caller else _links_to(here),
            record_exception=False,  # an error's text may quote the arguments
            set_status_on_exception=False,
        ) as span:
            yield _Attempt(span)

    def end(self, status: str) -> None:
        _note(self.span, "amends.status", status, bad=status in _BAD_STATUSES)
        self.span.end()


@dataclass(frozen=True)
class _Attempt:
    span: trace.Span

    def ended(self, outcome: str) -> None:
        _note(self.span, "amends.outcome", outcome, bad=outcome in _BAD_OUTCOMES)


def _links_to(span: trace.Span) -> list[trace.Link]:
    context = span.get_span_context()
    return [trace.Link(context)] if context.is_valid else []


def _note(span: trace.Span, attribute: str, state: str, bad: bool) -> None:
    span.set_attribute(attribute, state)
    if bad:
        span.set_status(trace.StatusCode.ERROR, state)
