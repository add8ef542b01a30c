"""Holds a schedule to the six promises. It knows the plan, the world and the stored JSON, and nothing of amends."""

from dataclasses import dataclass

from simulation.order import out_of_turn, too_early
from simulation.truth import FINAL, duplicates, untruths


@dataclass
class Grant:
    call: tuple[str, str, str]  # step, tool and kind
    order: str
    cost: float
    expires_at: float
    key: str | None = None
    void: bool = False


class Checker:
    def __init__(self, plan, world, note):
        self.plan, self.world, self._note = plan, world, note
        self.problems = []
        self.events = []
        self.status = None
        self.stragglers = []
        self.left = set()  # steps that a person chose to leave
        self._statuses = {}  # by revision
        self._owner = None
        self._proved = {}  # how often each owner has written since its latest intent
        self._unused_intents = []
        self._grants = []
        self._quotes = {}
        self._rereads = {}
        self._overwritable = {}  # the latest edit of each effect's target that a person chose to overwrite

    def fail(self, promise, text):
        self._note(f"PROBLEM {promise}: {text}")
        self.problems.append(f"{promise}: {text}")

    @property
    def timely(self):
        """Promise 1 takes `settle` to be long enough. For a straggler it was not, so only the end is judged."""
        return not self.stragglers

    # What the ledger was told.

    def claimed(self, owner):
        self._owner = owner

    def stored(self, events, status, writer):
        """`writer` is the owner whose lease this write extends, if any."""
        if not self.events:
            self._owner = writer
        self._proved[writer] = self._proved.get(writer, 0) + 1
        for event in events:
            event.setdefault("kind", "action")
            if event["type"] == "intent":
                if event["worker"] != self._owner:
                    self.fail("fencing", f"a former owner stored an intent for {event['step']}")
                event["leased"] = event["worker"] == writer
                self._unused_intents.append(event)
                self._proved[writer] = 0
        self.events += events
        self.status = self._statuses[len(self.events)] = status

    def events_of(self, step, type=None):
        return [each for each in self.events if each.get("step") == step and type in (None, each["type"])]

    def has(self, **fields):
        return any(fields.items() <= event.items() for event in self.events)

    # What people and hooks were told, and said.

    def granted(self, step, tool, kind, order, cost, expires_at):
        self._grants.append(Grant((step, tool, kind), order, cost, expires_at))

    def decided(self, step, decision):
        if decision == "leave":
            self.left.add(step)
        elif decision == "retry":
            for grant in self._grants:
                grant.void |= grant.call[0] == step and grant.key is not None
        elif decision == "force":
            for effect in self.world.effects:
                if effect.step == step:
                    # A conditional write shows no diff, so forcing one covers whatever it finds.
                    blind = any(each["outcome"] == "conflict" for each in self.events_of(step, "outcome"))
                    self._overwritable[effect] = float("inf") if blind else self.world.latest_edit(effect)

    def quoted(self, process, step, fee):
        self._quotes[process, step] = fee

    def reread(self, process, effect):
        self._rereads[process, effect] = self.world.edit_at_stake(effect)

    # What the services saw.

    def called(self, request):
        self._check_intent(request)
        if request.intent is None:
            return
        self._check_approval(request)
        for other in self.world.requests if request.tool.kind != "read_only" else ():  # a read has nothing to land
            if other.running and other.step == request.step and other.process is request.process and self._owns(other):
                self.fail("overlap", f"the {request} began while the {other} was running")
        if request.kind == "compensation":
            self._check_edits(request)
        if self.timely and self._owns(request):
            for when in (too_early if request.kind == "action" else out_of_turn)(self, request):
                self.fail("order", f"the {request} was made {when}")

    def sent(self, request, lands_at):
        """A straggler comes from a former owner, and lands later than any new owner was told to wait for."""
        settle = request.tool.call(request.kind).settle
        if request.intent and not self._owns(request) and lands_at > request.intent["deadline"] + settle:
            self._note(f"straggler: {request}")
            self.stragglers.append(request)

    def landed(self, request, changed):
        if not self.timely:
            return
        was_left = request.step in self.left or self.has(problem="pivot", decision="leave")
        if changed and self.status in FINAL and not was_left:
            self.fail("false report", f"the {request} took effect after the run was {self.status}")
        if request.target is not None and request.target not in [effect.id for effect in self.world.effects]:
            self.fail("orphan", f"the {request} is for something that never happened")
        for problem in duplicates(self.world):
            self.fail(*problem)

    def _owns(self, request):
        return request.intent is not None and request.intent["worker"] == self._owner

    def _check_intent(self, request):
        call = (request.step, request.kind, request.key)
        for intent in reversed(self._unused_intents):
            if (intent["step"], intent["kind"], intent["key"]) == call and intent["worker"] in request.process.owners:
                request.intent = intent
                self._unused_intents.remove(intent)
                break
        else:
            self.fail("intent first", f"the {request} has no stored intent")
            return
        if not any(each.get("arguments") == {"order": request.order} for each in self.events_of(request.step)):
            self.fail("intent first", f"the arguments of the {request} are not stored")
        if not intent["leased"]:
            self.fail("fencing", f"the {request} was made after its lease was given up")
        elif not self._owns(request) and not self._proved[intent["worker"]]:
            self.fail("fencing", f"the {request} was made on a lease that had long run out")

    def _check_approval(self, request):
        tool, kind = request.tool, request.kind
        fee = self._quotes.get((request.process, request.step), 0) if kind == "compensation" and tool.has_fee else 0
        if not (tool.call(kind).approval or fee):
            return
        for grant in reversed(self._grants):
            fits = grant.call == (request.step, tool.name, kind) and grant.order == request.order and grant.cost >= fee
            is_live = request.intent["at"] < grant.expires_at and not (grant.void and self._owns(request))
            if fits and is_live and grant.key in (None, request.key):
                grant.key = request.key
                return
        self.fail("approval", f"no grant covers the {request}")

    def _check_edits(self, request):
        if request.restores and request.restores["id"] is None:
            self.fail("overwrite", f"the {request} would blank its target: it was given no snapshot")
        for effect in self.world.standing():
            if effect.id == request.target and effect.tool.guard:
                # Only a conditional write closes the moment between a reread and its compensation.
                visible = self._rereads.pop((request.process, effect), self.world.edit_at_stake(effect))
                if visible > self._overwritable.get(effect, 0):
                    self.fail("overwrite", f"the {request} would overwrite someone's edit")

    # What the run says of itself.

    def returned(self, report):
        if report.status in FINAL and self._statuses.get(report.revision) != report.status:
            self.fail("false report", f"a caller was told {report.status}, which the ledger does not hold")
        for todo in report.todo:
            if todo.reason in ("corrupt", "unreadable", "definition"):
                self.fail("stuck", todo.text)

    def answered(self, slot, order, result):
        """A scope's tool returned this to its agent."""
        if not any(each.get("result") == result for each in self.events):
            self.fail("false report", f"{slot} returned {result} before that was stored")
        if self.timely and result not in [effect.result for effect in self.world.effects_of(slot, order)]:
            self.fail("false report", f"{slot} returned {result}, which is not its effect")

    def audit(self, report, *, at_the_end=False):
        """For a report that was read just now."""
        for problem in untruths(self, report) if self.timely or at_the_end else ():
            self.fail(*problem)
