"""Reads events of format 1 as current events. The stored records stay as they were, so old exports still verify."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import convert

from amends.core import events as ev

_OWNER_LOST = "its process stopped before the outcome was recorded"
_REFUSALS = {
    "conflict": "conflict_found",
    "paused": "hook_paused",
    "cancelled": "caller_left",
    "overdue": "stopped_waiting",
}


def upgrade(fields: dict[str, Any], earlier: Sequence[ev.Event]) -> ev.Event:
    """Returns the current event for one of format 1, given the events before it. The mapping is one to one."""
    for call in _call_rules(fields):
        call["lands_until_deadline"] = "settle" not in call
    match fields["type"]:
        case "started" if fields["format"] != 1:
            raise KeyError(f"format {fields['format']}")
        case "intent" if fields.get("snapshot") is not None:
            fields["snapshot"] = {"value": fields["snapshot"]}
        case "outcome":
            _upgrade_outcome(fields)
        case "refused":
            _upgrade_refusal(fields)
        case "gates_added":
            fields["type"] = "spec_tightened"
        case "noticed":
            fields["needs"] = [_with_attempt(need, earlier) for need in fields["needs"]]
    event: ev.Event = convert(fields, ev.AnyEvent)
    return event


def _call_rules(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for declared in (*(fields.get("steps") or {}).values(), *filter(None, [fields.get("rules")])):
        for rules in (declared, *(declared.get("alternatives") or ())):
            yield from (rules[kind] for kind in ("action", "compensation") if rules.get(kind) is not None)


def _upgrade_outcome(fields: dict[str, Any]) -> None:
    """Converts a takeover, which format 1 stored as an unknown outcome. It did not record whether the owner died."""
    fields.pop("settles_at", None)
    if fields["outcome"] == "unknown" and fields.get("error") == {"message": _OWNER_LOST}:
        del fields["outcome"], fields["error"]
        fields |= {"type": "owner_lost", "may_be_alive": True}


def _upgrade_refusal(fields: dict[str, Any]) -> None:
    kind = "postponed" if fields.get("retry_at") is not None else _REFUSALS.get(fields["reason"], "refused")
    fields["type"] = kind
    if kind != "refused":
        del fields["reason"]
    if kind in ("caller_left", "stopped_waiting"):
        del fields["error"]


def _with_attempt(need: str, earlier: Sequence[ev.Event]) -> str:
    """Adds the step's latest attempt number to a need that format 1 wrote as "step:problem:decisions"."""
    step, *rest = need.rsplit(":", 2)
    is_approval = any(isinstance(event, ev.ApprovalRequested) and event.id == need for event in earlier)
    if is_approval or len(rest) != 2:
        return need
    attempts = (event.attempt for event in earlier if isinstance(event, ev.Intent) and event.step == step)
    return f"{need}:{max(attempts, default=0)}"
