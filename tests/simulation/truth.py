"""The checker's comparison of a report with the world. Each function yields (the promise, what is wrong)."""

from simulation.plans import account_of

FINAL = ("completed", "compensated", "closed")


def duplicates(world):
    made = [(effect.tool.slot, effect.order) for effect in world.effects]
    if len(set(made)) < len(made):
        yield "duplicate", f"a call took effect twice: {sorted(made)}"
    for effect in world.effects:
        if effect.undone > 1:
            yield "duplicate", f"{effect.step} was undone twice"


def untruths(record, report):
    world, status = record.world, report.status
    if status != record.status and (status in FINAL or record.status in FINAL):
        yield "false report", f"the report says {status}, and the ledger's index {record.status}"
    yield from duplicates(world)
    for step in report.steps.values():
        if record.plan.tools[step.tool].kind != "read_only":
            yield from _untruths_of(record, report, step)
    standing = [effect.step for effect in world.standing()]
    if status == "compensated" and standing:
        yield "orphan", f"the run is compensated, but {standing} stand"
    for name, document in world.documents.items() if status == "compensated" else ():
        if document.author and not (document.edits or document.was_overruled):
            yield "orphan", f"the run is compensated, but {name!r} holds what effect {document.author} wrote"
    if status == "completed" and len(standing) < len(world.effects):
        yield "false report", "the run is completed, but something was undone"
    if status == "closed" and not record.left:
        yield "false report", "the run is closed, but nobody chose to leave anything"
    if status in ("completed", "compensated") and report.unresolved:
        yield "false report", f"the run is {status}, but {report.unresolved} are unresolved"


def _untruths_of(record, report, step):
    name, tool = step.name, record.plan.tools[step.tool]
    effects = [effect for effect in record.world.effects if effect.step == name]
    stands = any(not effect.undone for effect in effects)
    if step.status == "succeeded" and (tool, step.result) not in [(each.tool, each.result) for each in effects]:
        yield "false report", f"{name} is said to have succeeded with {step.result}, and did not"
    if effects and step.status not in ("succeeded", "running", "unknown"):
        yield "orphan", f"{name} is said to be {step.status}, but took effect"
    if stands and step.status != "running" and name not in report.succeeded + report.unresolved:
        yield "orphan", f"{name} stands, and the report does not list it so"
    if effects and not stands and name in report.succeeded and name not in record.left:
        yield "false report", f"{name} is said to stand, but was undone"
    if report.status == "completed" and record.plan.atomic and not _is_accounted_for(record, tool.slot, step):
        yield "false report", f"the run is completed without {name}"


def _is_accounted_for(record, slot, step):
    if record.plan.tools[slot].on_failure in ("skip", "hook") and step.status in ("skipped", "failed"):
        return True
    if record.plan.is_scope and step.status == "skipped":
        # Its caller died before anything came of it, and the agent that came back did not ask again.
        # A pause counts as nothing only once a caller has taken the call up again.
        story = " ".join(each.get("outcome", each["type"]) for each in record.events_of(step.name))
        story = story.replace(" spec_tightened", "")  # a deploy is nothing that came of the call
        dropped = {*story.replace("paused rejoined", "").split()} <= {"step_added", "rejoined", "intent", "withdrawn"}
        # Carrying a scope on past its pivot commits it as it is: the person's report lists the calls never made.
        if dropped or record.has(problem="pivot"):
            return True
    order = (step.arguments or {}).get("order")
    if record.has(type="failures_accepted") or record.world.effects_of(slot, order):
        return True
    return record.plan.is_scope and any(_corrects(record, each, slot, step) for each in record.world.effects)


def _corrects(record, effect, slot, step):
    """Whether the same tool acted on the same target, in a call that the agent made after that step had failed."""
    same_account = account_of(effect.order) == account_of(step.arguments["order"])
    if effect.tool.slot != slot or not (same_account or record.plan.tools[slot].guard == "target"):
        return False
    asked_at = record.events_of(effect.step)[0]["at"]
    tries = [request.ended_at or asked_at + 1 for request in record.world.requests if request.step == step.name]
    return asked_at >= min(tries, default=record.events_of(step.name)[0]["at"])
