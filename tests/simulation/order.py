"""The checker's rules of order. Each function yields what is wrong with making a call now."""


def too_early(record, request):
    """For an action."""
    plan, intents = record.plan, [each for each in record.events if each["type"] == "intent"]
    if any(each["kind"] == "compensation" for each in intents[: intents.index(request.intent)]):
        yield "after a compensation"
    if plan.is_scope:
        return
    names, step = [step.name for step in plan.steps], plan.tools[request.step]
    runs_alone = not plan.parallel or step.pivot or step.kind == "mitigable"
    for name in names[: names.index(step.name)] if runs_alone else step.depends_on:
        earlier = plan.tools[name]
        may_be_missing = earlier.kind == "read_only" or earlier.on_failure in ("skip", "hook") or name in record.left
        if not (may_be_missing or record.world.effects_of(name, request.order)):
            yield f"before {name} had happened"


def out_of_turn(record, request):
    """For a compensation."""
    for other in record.world.requests:
        if other.tool.pivot and other.kind == "action" and _is_unsettled(record, other):
            yield f"while the pivot {other.step} was unknown"
    for effect in record.world.standing():
        if effect.step in record.left or effect.step == request.step:
            continue
        if effect.tool.pivot:
            yield f"past the pivot {effect.step}"
        elif request.step in _held_up_by(record, effect.step):
            yield f"while {effect.step}, which depends on it, stands"
        elif _goes_first(record, effect.step, request):
            yield f"before that of {effect.step}"


def _is_unsettled(record, request):
    """Nothing has been stored since its intent that says what became of it."""
    events = record.events_of(request.step)
    later = events[events.index(request.intent) :] if request.intent else []
    said = {each.get("outcome") or each.get("answer") or each.get("decision") for each in later}
    return said <= {None, "unknown", "overdue", "early", "none"}


def _steps(record):
    """Each step's declared tool, in the order of the run."""
    tools = record.plan.tools
    if record.plan.is_scope:
        return {each["step"]: tools[each["tool"]] for each in record.events if each["type"] == "step_added"}
    return {step.name: step for step in record.plan.steps}


def _held_up_by(record, name):
    found, wanted = set(), set()
    for step, tool in reversed(_steps(record).items()):
        if step == name or tool.name in wanted:
            found.add(step)
            wanted.update(tool.depends_on)
    return found - {name}


def _goes_first(record, other, request):
    """Judged only where nothing can have held the other step back: it went smoothly, and nothing depends on it."""
    steps, its, ours = _steps(record), record.events_of(other), record.events_of(request.step)
    story = [each.get("outcome", each["type"]) for each in its if each["type"] != "step_added"]
    if story != ["intent", "succeeded"] or any(steps[other].name in tool.depends_on for tool in steps.values()):
        return False
    if [each for each in ours if each["kind"] == "compensation"] != [request.intent]:
        return False  # its turn came earlier
    urgency = max(steps[name].priority for name in (request.step, *_held_up_by(record, request.step)))
    acted = [each for each in ours if each["kind"] == "action"][-1]
    finished_later = record.events.index(its[-1]) > record.events.index(acted)
    one_at_a_time = record.plan.is_scope or not record.plan.parallel
    return steps[other].priority > urgency or (steps[other].priority == urgency and finished_later and one_at_a_time)
