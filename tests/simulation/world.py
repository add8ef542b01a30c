"""What really happened. A service drops a repeated key only where its tool says that it does."""

from collections import defaultdict
from dataclasses import dataclass, field

from simulation.plans import ToolPlan


@dataclass(eq=False)
class Request:
    """One call of an action or a compensation, from its function's first line until it has landed or been lost."""

    tool: ToolPlan
    order: str
    kind: str
    step: str
    key: str
    process: object
    forced: bool = False
    target: int | None = None  # the effect that a compensation was told to undo
    restores: dict | None = None  # the snapshot that it was told to put back
    intent: dict | None = None
    running: bool = True
    may_land: bool = True
    answer: object = None

    def __str__(self):
        return f"{self.kind} of {self.step} ({self.tool.name}, {self.order}) from {self.process}"


@dataclass(eq=False)
class Effect:
    id: int
    tool: ToolPlan
    order: str
    step: str
    key: str | None
    version: int = 0
    undone: int = 0
    edits: int = 0

    @property
    def result(self):
        return {"id": self.id, "version": self.version}


@dataclass
class World:
    effects: list[Effect] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    fees: dict[str, int] = field(default_factory=lambda: defaultdict(lambda: 5))
    # The shared document names who wrote its contents: an effect by its id, or someone's nth edit as -n.
    document: dict = field(default_factory=lambda: {"id": 0, "version": 0})
    _edits: int = 0
    _keys: dict[tuple[str, str, str], tuple[float, object]] = field(default_factory=dict)
    _made: int = 0

    def effects_of(self, slot, order):
        return [effect for effect in self.effects if effect.tool.slot == slot and effect.order == order]

    def standing(self):
        return [effect for effect in self.effects if not effect.undone]

    def may_change(self, slot):
        return any(request.may_land and request.tool.slot == slot for request in self.requests)

    def make(self, tool, order, step, key):
        self._made += 1
        version = self._write(self._made)["version"] if tool.guard == "shared" else 0
        self.effects.append(Effect(self._made, tool, order, step, key, version))
        return self.effects[-1]

    def remove(self, effect):
        """By hand. Its service no longer answers with it, to a lookup or to a repeat of its key."""
        self.effects.remove(effect)
        key = (effect.tool.name, "action", effect.key)
        if self.look_up(effect.tool, "action", effect.key) == effect.result:
            first_seen, _ = self._keys.pop(key)
            for other in self.effects:
                if (other.tool, other.key) == (effect.tool, effect.key):
                    self._keys.setdefault(key, (first_seen, other.result))

    def _write(self, author):
        self.document = {"id": author, "version": self.document["version"] + 1}
        return self.document

    def edit(self, effect):
        """Someone else changes its target."""
        if effect.tool.guard == "shared":
            self._edits += 1
            self._write(-self._edits)
        else:
            effect.edits += 1

    def target_of(self, effect):
        if effect.tool.guard == "shared":
            return self.document
        return None if effect.undone else {"id": effect.id, "version": effect.edits}

    def edit_at_stake(self, effect):
        """The number of the edit that undoing it would overwrite, or 0."""
        return max(0, -self.document["id"]) if effect.tool.guard == "shared" else effect.edits

    def latest_edit(self, effect):
        return self._edits if effect.tool.guard == "shared" else effect.edits

    def look_up(self, tool, kind, key):
        return self._keys.get((tool.name, kind, key), (0.0, None))[1]

    def land(self, request, now):
        """Serves a request, and returns the effects that it made or undid."""
        tool, key = request.tool, (request.tool.name, request.kind, request.key)
        keeps_keys = tool.call(request.kind).idempotent
        if key in self._keys and keeps_keys:
            first_seen, answer = self._keys[key]
            # A key's lifetime is counted up to the repeat's intent: its way there is the provider's margin.
            if keeps_keys is True or (request.intent or {"at": now})["at"] - first_seen < keeps_keys:
                request.answer = answer
                return []
        if request.kind == "action":
            changed = [self.make(tool, request.order, request.step, request.key)]
            request.answer = changed[0].result
        else:
            changed = self._targets(request)
            if tool.guard == "conditional" and not request.forced and any(each.edits for each in changed):
                request.answer = "conflict"
                return []
            for effect in changed:
                effect.undone += 1
            request.answer = self._write(request.restores["id"] or 0) if tool.guard == "shared" else True
        self._keys.setdefault(key, (now, request.answer))
        return changed

    def _targets(self, request):
        mine = [each for each in self.effects if each.tool is request.tool and each.step == request.step]
        return [each for each in mine if (not each.undone if request.tool.harmless else each.id == request.target)]
