"""People who do only what a report's `todo` offers, and who look at the world before they answer."""

from amends import DecisionError
from simulation.callers import RUN

BY = "support"


def _order_of(step):
    """A saga's step has no arguments until it is attempted."""
    return step.arguments["order"] if step.arguments else "first"


class People:
    def __init__(self, schedule, orchestrator):
        self._schedule, self._orchestrator = schedule, orchestrator
        self._random, self._world, self._checker = schedule.random, schedule.world, schedule.checker
        self.told_of = set()

    def would_grant(self, approval):
        if self._schedule.weather.strikes("denial"):
            return False
        self._checker.granted(
            approval.step,
            approval.tool,
            approval.kind,
            approval.arguments["order"],
            float(approval.cost or 0),
            approval.expires_at.timestamp(),
        )
        return True

    def undo(self):
        try:
            self._orchestrator.undo(RUN, by=BY)
        except DecisionError:
            return False
        return True

    def attend(self, report):
        """Makes one decision, if one can be made now."""
        todos = [todo for todo in report.todo if todo.step and todo.commands]
        self._random.shuffle(todos)
        return any(self._answer(report, todo) for todo in todos)

    def _answer(self, report, todo):
        if todo.approval:
            decide = self._orchestrator.approve if self.would_grant(todo.approval) else self._orchestrator.reject
            decide(todo.approval.id, by=BY)
            return True
        step = report.steps[todo.step]
        tool = self._schedule.plan.tools[step.tool]
        if self._world.may_change(tool.slot):
            return False  # nobody could tell the truth yet
        leaves = list(todo.commands) == ["leave"] or (todo.reason != "surplus" and self._random.random() < 0.1)
        decision, result = ("leave", None) if leaves else getattr(self, f"_{todo.reason}")(report, step, tool)
        assert decision in todo.commands, f"{decision} is the truth about {step.name}, and is not offered"
        self._checker.decided(step.name, decision)
        self._orchestrator.resolve(RUN, step.name, decision, by=BY, result=result, revision=report.revision)
        return True

    def _effects(self, step, tool):
        return [effect for effect in self._world.effects if effect.step == step.name and effect.tool is tool]

    def _unknown(self, report, step, tool):
        effects = self._effects(step, tool)
        return ("happened", effects[0].result) if effects else ("did_not_happen", None)

    def _failed(self, report, step, tool):
        tools = self._schedule.plan.tools
        if (tool.name, _order_of(step)) in self._world.mistakes:
            return "leave", None  # the agent corrects it
        for other in report.steps.values():
            is_equal = tools[other.tool].slot == tool.slot and other.arguments == step.arguments
            if is_equal and other.status not in ("failed", "skipped"):
                return "leave", None  # the agent has asked for it again
        if tool.kind == "read_only" or self._random.random() < 0.7:
            return "retry", None
        return "happened", self._world.make(tool, _order_of(step), step.name, None).result

    def _pivot(self, report, step, tool):
        return "retry", None

    def _compensation(self, report, step, tool, again="retry"):
        standing = [effect for effect in self._effects(step, tool) if not effect.undone]
        if not tool.harmless:
            standing = [effect for effect in standing if effect.result == step.result]
        if standing and self._random.random() < 0.7:
            return again, None
        for effect in standing:
            effect.undo_by_hand()
        return "compensated", None

    def _blocked(self, report, step, tool):
        return self._compensation(report, step, tool, again="force")

    def _surplus(self, report, step, tool):
        """Takes away whatever the report does not account for, of this call and of those equal to it."""
        world, kept = self._world, []
        equals = world.effects_of(tool.slot, _order_of(step))
        for other in report.steps.values():
            its_tool = self._schedule.plan.tools[other.tool]
            own = self._effects(other, its_tool) if other.status in ("succeeded", "unknown", "running") else []
            kept += [effect for effect in own if other.result in (None, effect.result)][:1]
        for effect in self._effects(step, tool):
            is_revoked = (tool.is_grant and step.compensation == "succeeded") or (
                tool.harmless and step.compensation_attempts
            )
            if effect.document and effect.undone > 1:  # they put right what the second restore overwrote
                effect.document.was_overruled = True
            effect.undone = 1 if effect.undone or is_revoked else 0
        for effect in equals:
            if effect not in kept:
                world.remove(effect)
        return "compensated", None
