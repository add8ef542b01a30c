"""What really happened. A service drops a repeated key only where its tool says that it does."""

from collections import defaultdict
from dataclasses import dataclass, field

from simulation.plans import DEFAULT_MARGIN, ToolPlan, account_of


@dataclass(eq=False)
class Request:
    """One call of an action or a compensation, from its function's first line until it has landed or been lost."""

    tool: ToolPlan
    order: str
    kind: str
    step: str
    key: str
    process: object
    deadline: float  # as the function was told
    settle: float | None
    forced: bool = False
    target: int | None = None  # the effect that a compensation was told to undo
    restores: dict | None = None  # the snapshot that it was told to put back
    intent: dict | None = None
    sent_at: float | None = None
    ended_at: float | None = None  # when its function did
    landing: object = None  # the timer, while it is on its way
    is_refused: bool = False
    was_taken_over: bool = False  # its run was claimed by another process before it ended
    answer: object = None

    def __str__(self):
        return f"{self.kind} of {self.step} ({self.tool.name}, {self.order}) from {self.process}"

    @property
    def running(self):
        return self.ended_at is None

    @property
    def may_land(self):
        return self.running if self.sent_at is None else self.landing is not None

    def end(self, now):
        self.ended_at = self.ended_at or now

    def lands_by(self, sent_at):
        """The latest that its tool's declaration allows, however early its function ends."""
        return max(self.deadline, sent_at) + DEFAULT_MARGIN if self.settle is None else sent_at + self.settle


@dataclass(eq=False)
class Document:
    """Its contents name who wrote them: an effect by its id, someone's nth edit as -n, or 0 at the start."""

    author: int = 0
    version: int = 0
    edits: int = 0
    was_overruled: bool = False  # a person chose what it holds

    def write(self, author):
        self.author, self.version = author, self.version + 1
        return self.versioned

    @property
    def versioned(self):
        return {"id": self.author, "version": self.version}


@dataclass(eq=False)
class Effect:
    id: int
    tool: ToolPlan
    order: str
    step: str
    key: str | None
    document: Document | None = None
    overwrote: int = 0
    version: int = 0
    undone: int = 0
    edits: int = 0

    @property
    def result(self):
        return {"id": self.id, "version": self.version}

    @property
    def target_now(self):
        if self.document:
            return self.document.versioned
        return None if self.undone else {"id": self.id, "version": self.edits}

    @property
    def edit_at_stake(self):
        """The number of the edit that undoing it would overwrite, or 0."""
        return max(0, -self.document.author) if self.document else self.edits

    @property
    def latest_edit(self):
        return (self.document or self).edits

    def edit(self):
        """Someone else changes its target."""
        (self.document or self).edits += 1
        if self.document:
            self.document.write(-self.document.edits)

    def undo_by_hand(self):
        self.undone = 1
        if self.document and self.document.author == self.id:
            self.document.write(self.overwrote)
        elif self.document:
            self.document.was_overruled = True


@dataclass
class World:
    effects: list[Effect] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    fees: dict[str, int] = field(default_factory=lambda: defaultdict(lambda: 5))
    documents: dict[str, Document] = field(default_factory=lambda: defaultdict(Document))
    mistakes: set[tuple[str, str]] = field(default_factory=set)  # the (tool, order) calls that are always refused
    _keys: dict[tuple[str, str, str], tuple[float, object]] = field(default_factory=dict)
    _made: int = 0

    def effects_of(self, slot, order):
        return [effect for effect in self.effects if effect.tool.slot == slot and effect.order == order]

    def standing(self):
        return [effect for effect in self.effects if not effect.undone]

    def may_change(self, slot):
        return any(request.may_land and request.tool.slot == slot for request in self.requests)

    def document_of(self, tool, account):
        return self.documents[tool.guard if tool.guard in ("shared", "target") else f"{tool.name}/{account}"]

    def make(self, tool, order, step, key):
        self._made += 1
        effect = Effect(self._made, tool, order, step, key)
        if tool.restores:
            effect.document = document = self.document_of(tool, account_of(order))
            effect.overwrote = document.author
            effect.version = document.write(effect.id)["version"]
        self.effects.append(effect)
        return effect

    def remove(self, effect):
        """By hand. Its service no longer answers with it, to a lookup or to a repeat of its key."""
        self.effects.remove(effect)
        if effect.document:
            effect.document.was_overruled = True
        key = (effect.tool.name, "action", effect.key)
        if self.look_up(effect.tool, "action", effect.key) == effect.result:
            first_seen, _ = self._keys.pop(key)
            for other in self.effects:
                if (other.tool, other.key) == (effect.tool, effect.key):
                    self._keys.setdefault(key, (first_seen, other.result))

    def look_up(self, tool, kind, key):
        answer = self._keys.get((tool.name, kind, key), (0.0, None))[1]
        return None if answer == "refused" else answer

    def land(self, request, now):
        """Serves a request, and returns the effects that it made or undid."""
        tool, key = request.tool, (request.tool.name, request.kind, request.key)
        if tool.is_grant:
            return self._grant_or_revoke(request)
        keeps_keys = tool.call(request.kind).idempotent
        if key in self._keys and keeps_keys:
            first_seen, answer = self._keys[key]
            # A key's lifetime is counted up to the repeat's intent: its way there is the provider's margin.
            if keeps_keys is True or (request.intent or {"at": now})["at"] - first_seen < keeps_keys:
                request.answer = answer
                return []
        if request.is_refused:
            changed, request.answer = [], "refused"
        elif request.kind == "action":
            changed = [self.make(tool, request.order, request.step, request.key)]
            request.answer = changed[0].result
        else:
            changed = self._targets(request)
            if tool.guard == "conditional" and not request.forced and any(each.edits for each in changed):
                request.answer = "conflict"
                return []
            for effect in changed:
                effect.undone += 1
            request.answer = True
            if tool.restores:
                request.answer = self.document_of(tool, account_of(request.order)).write(request.restores["id"] or 0)
        self._keys.setdefault(key, (now, request.answer))
        return changed

    def _grant_or_revoke(self, request):
        """Whichever lands last holds."""
        mine, revokes = self._made_for(request), int(request.kind == "compensation")
        changed = [effect for effect in mine if effect.undone != revokes]
        if not (mine or revokes):
            mine = changed = [self.make(request.tool, request.order, request.step, request.key)]
        for effect in changed:
            effect.undone = revokes
        request.answer = True if revokes else mine[0].result
        return changed

    def _made_for(self, request):
        return [each for each in self.effects if each.tool is request.tool and each.step == request.step]

    def _targets(self, request):
        mine = self._made_for(request)
        return [each for each in mine if (not each.undone if request.tool.harmless else each.id == request.target)]
