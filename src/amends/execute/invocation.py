"""Serving an `Invoke`: filling a user's function by name, calling it, and putting what happened into a `Reply`.

It is written once, as coroutines. A driver passes the `Caller` that decides on which thread or loop a function runs.
"""

import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from amends.core.events import Ending, ErrorInfo
from amends.core.spec import DEFAULT_TIMEOUT, backoff
from amends.define.context import Current, call_handler
from amends.define.function import is_async
from amends.define.options import one_of
from amends.engine.requests import Invoke, Reply
from amends.errors import DefinitionError, Transient
from amends.execute.bindings import Bindings, View
from amends.execute.error_info import error_info, stated_ending, unchain

# A caller takes a bound function, and whether that is async.
Caller = Callable[[Callable[[], Any], bool], Awaitable[Any]]


class Invocation:
    """Serves one `Invoke`. It never raises: even an interrupt becomes a reply."""

    runs_user_code = True  # If it is false, the driver can serve the request on the spot.
    is_async = False
    timeout: float | None = DEFAULT_TIMEOUT
    has_own_timeout = False
    wrapped: Callable[..., Any] | None = None
    is_part_of_step = True

    def __init__(self, bindings: Bindings, request: Invoke, view: View) -> None:
        self.bindings, self.request, self.view = bindings, request, view

    async def run(self, caller: Caller) -> Reply:
        bindings, request = self.bindings, self.request
        self.caller, self.handling = caller, sys.exception()
        self.deadline = None if self.timeout is None else self._deadline(self.timeout)
        here = Current(
            bindings.run_id,
            request.step,
            request.key,
            request.attempt,
            self.deadline,
            bindings.context,
            request.forced,
            self.wrapped,
        )
        token = call_handler.set(here)
        try:
            here._in_step = self.is_part_of_step  # This is inside the `try`, so that no interrupt leaves it set.
            return await self.serve()
        except BaseException as error:
            unchain(error, self.handling)
            return self.failure(stated_ending(error) or "unknown", error)
        finally:
            here._in_step = False  # A task that the step left behind still has `here` in its context.
            call_handler.reset(token)

    def _deadline(self, timeout: float) -> float:
        """Keeps to the deadline that the run counts on, unless that would take over half of a short timeout."""
        now = self.bindings.now()
        return min(now + timeout, max(self.request.deadline or now + timeout, now + timeout / 2))

    async def serve(self) -> Reply:
        raise NotImplementedError

    def failure(self, ending: Ending, error: BaseException) -> Reply:
        return Reply(ending, error=self.error_info(error), delay=self.delay(error), exception=error)

    def error_info(self, error: BaseException) -> ErrorInfo:
        return error_info(error, self.secrets())

    def secrets(self) -> set[str]:
        return self.bindings.local_values.all_secrets()

    def timed_out(self, still_running: bool) -> Reply:
        error = TimeoutError(f"it timed out after {self.timeout:g} s")
        ending: Ending = "overdue" if still_running and self.request.late else "unknown"
        return Reply(
            ending, error=ErrorInfo(message=f"TimeoutError: {error}"), delay=self.delay(error), exception=error
        )

    def delay(self, error: BaseException | None) -> float | None:
        return None

    def call_with(self, fn: Callable[[Any], Any], value: Any) -> Awaitable[Any]:
        return self.caller(partial(fn, value), is_async(fn))


class ObserverInvocation(Invocation):
    """Calls one of the orchestrator's observers: `policy`, `approver`, `on_event` or `on_attention`."""

    def __init__(self, bindings: Bindings, request: Invoke, view: View) -> None:
        super().__init__(bindings, request, view)
        self.observer = bindings.observers[request.hook]
        self.is_async = is_async(self.observer)
        self.is_part_of_step = request.hook == "policy"  # The others only watch or answer, and may run a saga.
        if request.hook == "approver":
            self.timeout = None  # It may be a person at a prompt.

    def delay(self, error: BaseException | None) -> float | None:
        """A policy that raises `Transient` is asked again, on the default schedule."""
        delay = backoff(self.request.key, self.request.tries + 1)
        return max(delay, error.retry_after or 0.0) if delay and isinstance(error, Transient) else None

    def subject(self) -> Any:
        return self.view.subject(self.request)

    async def serve(self) -> Reply:
        hook = self.request.hook
        if hook == "on_event":
            reply = Reply("succeeded")
            for entry in self.request.subject:
                try:
                    await self.call_with(self.observer, entry)
                except Exception as error:
                    reply = self.failure("unknown", error)
            return reply
        answer = await self.call_with(self.observer, self.subject())
        if hook == "policy" and answer is not None:
            one_of("policy", "its answer", answer, ("ask", "deny"))
        if hook == "approver" and answer is not None and not isinstance(answer, bool):
            raise DefinitionError(f"the approver must return True, False or None, not {answer!r}")
        return Reply("succeeded", None if hook == "on_attention" else answer)
