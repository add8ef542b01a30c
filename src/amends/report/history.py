"""A run's events as an audit trail."""

from collections.abc import Sequence

from amends.core import events as ev
from amends.core.state import RunState, fold
from amends.report.model import Entry
from amends.report.text import printable

_ENDINGS = {
    "unknown": "may or may not have happened",
    "overdue": "is overdue",
    "transient": "had no effect, for a passing reason",
    "conflict": "met a conflict",
    "withdrawn": "was withdrawn",
}
_WORDS: dict[type, str] = {
    ev.Rejoined: "taken up again",
    ev.CallerLeft: "its caller was cancelled",
    ev.SpecTightened: "its definition became stricter",
    ev.Delayed: "begun late",
    ev.OwnerLost: "may or may not have happened (its process stopped before the outcome was recorded)",
    ev.StoppedWaiting: "no longer waited for (it is still running)",
}
_ANSWERS = {"found": "it happened", "absent": "no trace", "early": "no trace yet", "none": "no answer"}


def history(run_id: str, events: Sequence[ev.Event], hashes: Sequence[str]) -> list[Entry]:
    state = fold(run_id, events[:1])
    entries = []
    for seq, (event, digest) in enumerate(zip(events, hashes, strict=True), 1):
        if seq > 1:
            state.apply(event)
        entries.append(entry(state, seq, event, digest))
    return entries


def entry(state: RunState, seq: int, event: ev.Event, digest: str) -> Entry:
    """Returns the history's entry for an event, which `state` must already include."""
    fields = {name: getattr(event, name, None) for name in ("at", "type", "step", "kind", "key", "by")}
    if isinstance(event, ev.StepEvent):
        step = state.steps[event.step]
        call = step.call(event.kind)
        fields["key"] = fields["key"] or call.key
        fields["external_id"] = step.external_id
        fields["compensates"] = step.succeeded_seq or None if event.kind == "compensation" else None
    text = printable(_text(state, event))
    return Entry.model_validate(
        {**fields, "run_id": state.id, "seq": seq, "text": text, "hash": digest, "event": event}
    )


def _text(state: RunState, event: ev.Event) -> str:
    match event:
        case ev.Started(saga=None):
            return "scope entered"
        case ev.Started():
            return f"saga {event.saga} version {event.version} started"
        case ev.Entered():
            return "entered again"
        case ev.Exited():
            return "scope ended" if event.until is None else "scope left, to be entered again"
        case ev.FailuresAccepted():
            return "the application accepted the failures so far"
        case ev.Committed():
            return "scope committed"
        case ev.TurnedBack():
            return f"turned back: {event.reason}"
        case ev.Blocked():
            return f"blocked: {event.reason}"
        case ev.Unblocked():
            return "a worker has its definition again"
        case ev.Noticed():
            return "on_attention was told"
        case ev.Finished():
            return event.status
        case ev.StepAdded():
            return f"{event.step} {'queued' if event.deferred else 'called'}"
    assert isinstance(event, ev.StepEvent)
    undoing = "correction" if state.steps[event.step].rules.corrects else "compensation"
    subject = event.step if event.kind == "action" else f"{undoing} of {event.step}"
    error, note = getattr(event, "error", None), getattr(event, "note", None)
    detail = error.message if error else note
    return f"{subject}: {_step_text(event)}{f' ({detail})' if detail else ''}"


def _step_text(event: ev.StepEvent) -> str:
    match event:
        case ev.Intent():
            return "attempt begun"
        case ev.Outcome():
            return _ENDINGS.get(event.outcome, event.outcome)
        case ev.LookedUp():
            return f"looked up, {_ANSWERS[event.answer]}"
        case ev.NotAttempted():
            return "not attempted"
        case ev.ApprovalRequested():
            return f"approval asked for, at a cost of {event.cost}" if event.cost else "approval asked for"
        case ev.ApprovalDecided():
            return f"{event.verdict} by {event.by}" if event.by else "approval expired"
        case ev.Chose():
            return "trying an alternative" if event.choice == "alternative" else f"on_failure chose {event.choice}"
        case ev.StepTurnedBack():
            return f"{event.by} undid it"
        case ev.ResultCorrected():
            return f"{event.by} corrected its result"
        case ev.Resolved():
            return f"{event.by} chose {event.decision}"
    return _WORDS[type(event)]
