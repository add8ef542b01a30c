"""One declared call, an action or a compensation: its function, its hooks, and how it is retried."""

from collections.abc import Collection, Mapping
from typing import Any

from amends.core.spec import DEFAULT_ATTEMPTS, DEFAULT_SETTLE, DEFAULT_TIMEOUT, CallSpec, backoff
from amends.define.function import Function
from amends.define.options import seconds
from amends.errors import DefinitionError

_DEFAULT_KEY_LIFETIME = 24 * 3600  # Services forget keys, and few promise to keep one for longer than this.


class Call:
    def __init__(self, where: str, function: Function, options: Mapping[str, Any], hooks: Mapping[str, Any]) -> None:
        self.function = function
        self.has_own_timeout = options.get("timeout") is not None
        timeout = options.get("timeout", DEFAULT_TIMEOUT)
        self.timeout = None if timeout is None else seconds(where, "timeout", timeout)
        settle = options.get("settle")
        self.settle = None if settle is None else seconds(where, "settle", settle, zero=True)
        idempotent = options.get("idempotent", False)
        self.idempotent = bool(idempotent)
        lifetime = _DEFAULT_KEY_LIFETIME if idempotent is True else idempotent
        self.key_lifetime = None if idempotent is False else seconds(where, "idempotent", lifetime)

        self.retry = options.get("retry", DEFAULT_ATTEMPTS)
        if not (hasattr(self.retry, "stop") or (type(self.retry) is int and self.retry >= 1)):
            raise DefinitionError(
                f"{where}: retry must be 1 or more attempts or a tenacity.Retrying, not {self.retry!r}"
            )
        fails_on = options.get("fails_on") or ()
        self.fails_on: tuple[type, ...] = tuple(fails_on) if isinstance(fails_on, Collection) else (fails_on,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in self.fails_on):
            raise DefinitionError(f"{where}: fails_on must be exception types, not {fails_on!r}")
        classify = options.get("classify")
        self.classify = None if classify is None else Function(classify, f"{where}: classify")

        approval = options.get("approval", False)
        if not (isinstance(approval, bool) or callable(approval)):
            raise DefinitionError(f"{where}: approval must be True, False or a function, not {approval!r}")
        self.always_asks = approval is True
        named = {name: options.get(name) for name in ("verify", "lookup", "check")}
        named |= {"approval": None if isinstance(approval, bool) else approval, **hooks}
        self.hooks = {name: Function(fn, f"{where}: {name}") for name, fn in named.items() if fn is not None}

    def rules(self, *more_hooks: str, **more: Any) -> CallSpec:
        return CallSpec(
            timeout=self.timeout,
            settle=DEFAULT_SETTLE if self.settle is None else self.settle,
            lands_until_deadline=self.settle is None,
            idempotent=self.idempotent,
            key_lifetime=self.key_lifetime,
            approval=self.always_asks,
            hooks=(*more_hooks, *self.hooks),
            **more,
        )

    def delay(self, key: str, tries: int, elapsed: float, error: BaseException | None) -> float | None:
        """Returns the wait after that many tries, or None if there is to be no other try."""
        if isinstance(self.retry, int):
            return backoff(key, tries, self.retry)
        from tenacity import RetryCallState

        recorded = RetryCallState(self.retry, None, (), {})
        error = error or TimeoutError()
        recorded.set_exception((type(error), error, error.__traceback__))
        recorded.attempt_number, recorded.start_time, recorded.outcome_timestamp = tries, 0.0, elapsed
        recorded.upcoming_sleep = wait = max(0.0, float(self.retry.wait(recorded)))
        return None if self.retry.stop(recorded) else wait
