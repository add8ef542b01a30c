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
        if other.tool.pivot and other.kind == "action" and other.landing is not None:
            yield f"while the pivot {other.step} was on its way"
    for effect in record.world.standing():
        if effect.step in record.left or effect.step == request.step:
            continue
        if effect.tool.pivot:
            yield f"past the pivot {effect.step}"
        elif request.step in _held_up_by(record, effect.step):
            yield f"while {effect.step}, which depends on it, stands"
        elif _lies_over(record, effect, request):
            yield f"while {effect.step}, a later change of its target, stands"
        elif _goes_first(record, effect.step, request):
            yield f"before that of {effect.step}"


def _lies_over(record, effect, request):
    """Whether that effect overwrote the one to be undone. An external id is known too late to hold anything up.

    A step that was done by hand before any attempt has no known target, so a person may force an undo over it.
    """
    is_unplaced = effect.key is None and not any(each.get("target") for each in record.events_of(effect.step))
    if is_unplaced and record.has(step=request.step, decision="force"):
        return False
    return effect.tool.is_guarded_by_snapshot and any(
        each.id == request.target and each.document is effect.document and each.id < effect.id
        for each in record.world.standing()
    )


def _steps(record):
    """Each step's declared tool. A scope's steps are in the order in which they may have begun to act."""
    tools = record.plan.tools
    if record.plan.is_scope:
        added = [each for each in record.events if each["type"] == "step_added"]
        return {each["step"]: tools[each["tool"]] for each in sorted(added, key=lambda each: _began(record, each))}
    return {step.name: step for step in record.plan.steps}


def _began(record, added):
    """The position of the step's first attempt that has not been shown to have had no effect."""
    positions, open_attempts = {}, set()
    for position, event in enumerate(record.events):
        if event.get("step") != added["step"] or event["kind"] != "action":
            continue
        if event["type"] == "intent":
            positions[event["attempt"]] = position
        if event["type"] == "intent" or event.get("outcome") in ("succeeded", "unknown", "overdue"):
            open_attempts.add(event["attempt"])
        elif event["type"] == "outcome":
            open_attempts.discard(event["attempt"])
        elif event.get("answer") == "absent" or event.get("decision") == "did_not_happen":
            open_attempts.clear()
        elif event.get("decision") == "happened" and not open_attempts:
            return position
    return min((positions[each] for each in open_attempts), default=record.events.index(added))


def _held_up_by(record, name):
    found, wanted = set(), set()
    for step, tool in reversed(_steps(record).items()):
        if step == name or tool.name in wanted:
            found.add(step)
            wanted.update(tool.depends_on)
    return found - {name}


def _share_targets(record):
    documents = [effect.document for effect in record.world.effects if effect.document]
    return len(documents) > len(set(documents)) or sum(tool.restores for tool in _steps(record).values()) > 1


def _goes_first(record, other, request):
    """Judged only where nothing can have held the other step back: it went smoothly, and nothing depends on it."""
    steps, its, ours = _steps(record), record.events_of(other), record.events_of(request.step)
    story = [each.get("outcome", each["type"]) for each in its if each["type"] != "step_added"]
    if story != ["intent", "succeeded"] or any(steps[other].name in tool.depends_on for tool in steps.values()):
        return False
    if [each for each in ours if each["kind"] == "compensation"] != [request.intent]:
        return False  # its turn came earlier
    involved = (request.step, *_held_up_by(record, request.step))
    if any(steps[name].restores or steps[name].alternatives for name in (other, *involved)) and _share_targets(record):
        return False  # the order of a target comes first
    urgency = max(steps[name].priority for name in involved)
    acted = [each for each in ours if each["kind"] == "action"][-1]
    finished_later = record.events.index(its[-1]) > record.events.index(acted)
    one_at_a_time = record.plan.is_scope or not record.plan.parallel
    return steps[other].priority > urgency or (steps[other].priority == urgency and finished_later and one_at_a_time)
