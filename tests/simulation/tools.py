"""A plan as an application would declare it, before and after a deploy."""

import inspect
from functools import lru_cache

from amends import Compensation, Saga, compensable
from simulation import hooks, network
from simulation.plans import RAISED_SETTLE
from simulation.threads import run_blocking


class Application:
    """`change` is what a deploy has changed in it, if anything."""

    def __init__(self, plan, change):
        self.plan, self.change = plan, change
        observers = {"on_attention": hooks.on_attention}
        if plan.has_approver:
            observers["approver"] = hooks.approver
        if any(call and call.approval == "policy" for tool in plan.tools.values() for call in (tool.action, tool.undo)):
            observers["policy"] = hooks.policy
        self.options = _in_style(observers, plan.agent_is_sync)
        if change == "definition missing":
            return
        self.tools = {step.name: self._declare(step) for step in plan.steps}
        if plan.is_scope:
            self.options["tools"] = list(self.tools.values())
        else:
            self.saga = Saga("plan", parallel=plan.parallel, deadline=plan.deadline)
            for name, tool in self.tools.items():
                self.saga = self.saga.step(name, tool)
            self.options["sagas"] = [self.saga]

    def settle_of(self, call):
        return RAISED_SETTLE if self.change == "settle raised" else call.settle

    def approval_of(self, tool, kind):
        is_added = self.change == "gate added" and tool.kind != "read_only"
        return tool.call(kind).approval or ("option" if is_added else None)

    def _declare(self, tool):
        async def act(account: str, order: str):
            return await network.call(tool, "action", order)

        async def act_with_note(account: str, order: str, note: str = "none"):
            return await network.call(tool, "action", order)

        async def key(order):
            return f"{tool.name}/{order}"

        options = self._call_options(tool, "action")
        if tool.undo:
            options["correct" if tool.kind == "mitigable" else "compensate"] = self._compensation(tool)
        else:
            options["compensability"] = tool.kind
        if tool.guard == "target":
            options["target"] = hooks.target
        options |= {
            "on_failure": hooks.on_failure if tool.on_failure == "hook" else tool.on_failure,
            "idempotency_key": key if tool.own_key else None,
            "snapshot": hooks.snapshot(tool) if tool.snapshot else None,
            "external_id": hooks.external_id if tool.guard == "shared" else None,
        }
        action = act_with_note if self.change == "parameter added" else act
        return compensable(
            name=tool.name,
            pivot=tool.pivot,
            priority=tool.priority,
            depends_on=tool.depends_on,
            on_unknown="compensate" if tool.harmless else "ask",
            alternatives=[self._declare(other) for other in tool.alternatives],
            defer=tool.defer,
            **_in_style(options, tool.is_sync),
        )(_sync(action) if tool.is_sync else action)

    def _compensation(self, tool):
        async def undo(order, result):
            await network.call(tool, "compensation", order, result["id"])

        async def restore(order, result, snapshot):
            return await network.call(tool, "compensation", order, result["id"], snapshot or {"id": None})

        async def undo_whatever_stands(order):
            await network.call(tool, "compensation", order)

        options = self._call_options(tool, "compensation")
        options["cost"] = hooks.fee if tool.has_fee else None
        if tool.guard and not tool.is_guarded_by_snapshot:
            options |= {"reread": hooks.reread, "version": "version"}
        function = undo_whatever_stands if tool.harmless else restore if tool.restores else undo
        function = _sync(function) if tool.is_sync else function
        return Compensation(function, window=tool.window, **_in_style(options, tool.is_sync))

    def _call_options(self, tool, kind):
        call, approval = tool.call(kind), self.approval_of(tool, kind)
        unless_default = {"timeout": call.timeout, "settle": self.settle_of(call)}
        return {
            **{name: value for name, value in unless_default.items() if value is not None},
            "retry": call.retry,
            "idempotent": call.idempotent,
            "lookup": hooks.lookup(tool, kind) if call.lookup else None,
            "approval": hooks.wants_approval if approval == "hook" else approval == "option",
            "check": hooks.check(call) if call.check else None,
        }


@lru_cache(maxsize=8)
def application(plan, change=None):
    return Application(plan, change)


def _in_style(options, is_sync):
    return {name: _sync(value) if is_sync and inspect.isfunction(value) else value for name, value in options.items()}


def _sync(function):
    def blocking(*args, **kwargs):
        return run_blocking(function(*args, **kwargs))

    blocking.__signature__, blocking.__annotations__ = inspect.signature(function), function.__annotations__
    return blocking
