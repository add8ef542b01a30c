"""What a tracer is told. It sees ids and states only, and nothing that it raises reaches the run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol

from amends.errors import DefinitionError
from amends.runtime.logs import get_logger


class AttemptSpan(Protocol):
    def ended(self, outcome: str) -> None: ...


class RunSpan(Protocol):
    """The span of one stretch of a run in one process."""

    @property
    def link(self) -> str | None:
        """The text that is stored with a new run, and handed to `Tracer.begin` whenever that run is resumed."""

    def attempt(self, step: str, kind: str, number: int) -> AbstractContextManager[AttemptSpan]:
        """Returns the span of an attempt, which is entered around the call, in the thread or task that makes it."""

    def end(self, status: str) -> None:
        """Ends the span. It is not called for a new run that was never stored, as when its id proves to be taken."""


class Tracer(Protocol):
    def begin(self, run_id: str, saga: str | None, link: str | None) -> RunSpan:
        """Begins a span, in the context of whoever starts, continues or recovers the run."""


class GuardedTracer:
    """Logs a tracer's errors, because a broken exporter must not lose the outcome of a call that has moved money."""

    def __init__(self, tracer: Tracer) -> None:
        if isinstance(tracer, type) or not hasattr(tracer, "begin"):
            raise DefinitionError(f"Orchestrator: tracer must be one such as OpenTelemetryTracer(), not {tracer!r}")
        self._tracer = tracer

    def begin(self, run_id: str, saga: str | None, link: str | None) -> RunSpan:
        guarded = _GuardedRun(run_id)
        with _logged(run_id):
            guarded.span = self._tracer.begin(run_id, saga, link)
            guarded.link = guarded.span.link
        return guarded


class _GuardedRun:
    span: RunSpan | None = None
    link: str | None = None

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id

    @contextmanager
    def attempt(self, step: str, kind: str, number: int) -> Iterator[AttemptSpan]:
        guarded, stack = _GuardedAttempt(self._run_id), ExitStack()
        with _logged(self._run_id):
            if self.span:
                guarded.span = stack.enter_context(self.span.attempt(step, kind, number))
        try:
            yield guarded
        finally:
            with _logged(self._run_id):
                stack.close()

    def end(self, status: str) -> None:
        with _logged(self._run_id):
            if self.span:
                self.span.end(status)


class _GuardedAttempt:
    span: AttemptSpan | None = None

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id

    def ended(self, outcome: str) -> None:
        with _logged(self._run_id):
            if self.span:
                self.span.ended(outcome)


@contextmanager
def _logged(run_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        get_logger(run_id=run_id).warning("tracer raised", error=type(error).__name__)
