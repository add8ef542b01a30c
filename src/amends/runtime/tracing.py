"""What a tracer is told. It sees ids and states only."""

from contextlib import AbstractContextManager
from typing import Protocol


class AttemptSpan(Protocol):
    def ended(self, outcome: str) -> None: ...


class RunSpan(Protocol):
    """One stretch of a run in one process."""

    @property
    def link(self) -> str | None:
        """Stored with a new run, and handed to `Tracer.begin` whenever that run is taken up again."""

    def attempt(self, step: str, kind: str, number: int) -> AbstractContextManager[AttemptSpan]:
        """Entered around the call, in the thread or task that makes it."""

    def end(self, status: str) -> None: ...


class Tracer(Protocol):
    def begin(self, run_id: str, saga: str | None, link: str | None) -> RunSpan:
        """Called in the context of whoever starts, continues or recovers the run."""
