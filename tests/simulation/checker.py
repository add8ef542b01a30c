"""Holds a schedule to the six promises. It knows the plan, the world and the stored JSON, and nothing of amends."""

from dataclasses import dataclass

from simulation.order import out_of_turn, too_early
from simulation.plans import account_of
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
    is_closed = False

    def __init__(self, plan, world, note):
        self.plan, self.world, self._note = plan, world, note
        self.problems = []
        self.events = []
        self.status = None
        self.stragglers = []
        self.left = set()  # steps that a person chose to leave
        self._statuses = {}  # by revision
        self._owner = self._claimed_by = None
        self._unused_intents = []
        self._grants = []
        self._quotes = {}
        self._rereads = {}
        self._first_reads = {}  # by effect: the edit that its first reread found, and the count of its rereads
        self._spent_keys = set()  # those that a person retried after the service had refused them
        self._overwritable = {}  # the latest edit of each effect's target that a person chose to overwrite

    def fail(self, promise, text):
        if not self.is_closed:
            self._note("PROBLEM {}: {}", promise, text)
            self.problems.append(f"{promise}: {text}")

    @property
    def timely(self):
        """Promise 1 takes `settle` to be long enough. For a straggler it was not, so only the end is judged."""
        return not self.stragglers

    # What the ledger was told.

    def claimed(self, owner, process):
        self._owner, self._claimed_by = owner, process
        for request in self.world.requests:
            request.was_taken_over |= request.process is not process

    def stored(self, events, status, writer):
        """`writer` is the owner whose lease this write extends, if any."""
        if not self.events:
            self._owner = writer
        for intent in self._unused_intents:
            if intent["worker"] == writer:  # it has proved that it still holds the lease
                intent.pop("confirmed_late", None)
        for event in events:
            if event["type"] == "intent":
                if event["worker"] != self._owner:
                    self.fail("fencing", f"a former owner stored an intent for {event['step']}")
                event["leased"] = event["worker"] == writer
                self._unused_intents.append(event)
        self.events += events
        self.status = self._statuses[len(self.events)] = status

    def held_up(self, events):
        """The process heard that it had stored these only after its lease could have run out."""
        for event in events:
            event["confirmed_late"] = True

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
            for key in {request.key for request in self.world.requests if request.step == step}:
                intents = [each for each in self.events_of(step, "intent") if each["key"] == key]
                refusals = [each for each in self.events_of(step, "outcome") if each["outcome"] == "failed"]
                if {each["attempt"] for each in intents} <= {each["attempt"] for each in refusals}:
                    self._spent_keys.add(key)
        elif decision == "force":
            for grant in self._grants:  # the call that it covers has had no effect, and may get a new key
                grant.key = None if grant.call[0] == step and grant.call[2] == "compensation" else grant.key
            for effect in self.world.effects:
                if effect.step == step:
                    # A conditional write shows no diff, so forcing one covers whatever it finds.
                    blind = any(each.step == step and each.answer == "conflict" for each in self.world.requests)
                    self._overwritable[effect] = float("inf") if blind else effect.latest_edit
                    if effect.document:
                        effect.document.was_overruled = True

    def quoted(self, process, step, fee):
        self._quotes[process, step] = fee

    def reread(self, process, effect, began):
        """A hook that timed out may still read, after the one that was asked in its place and is heeded."""
        if began >= self._rereads.get((process, effect), (0.0, 0))[0]:
            self._rereads[process, effect] = began, effect.edit_at_stake
        first, reads = self._first_reads.get(effect, (effect.edit_at_stake, 0))
        self._first_reads[effect] = first, reads + 1

    # What the services saw.

    def called(self, request):
        self._check_intent(request)
        if request.intent is None:
            return
        self._check_approval(request)
        request.was_taken_over = self._claimed_by not in (None, request.process)
        for other in self.world.requests if request.tool.kind != "read_only" else ():  # a read has nothing to land
            is_ours = other.process is request.process and not other.was_taken_over
            if is_ours and other.running and other.step == request.step:
                self.fail("overlap", f"the {request} began while the {other} was running")
        if request.kind == "compensation":
            self._check_edits(request)
        if self.timely and self._owns(request):
            for when in (too_early if request.kind == "action" else out_of_turn)(self, request):
                self.fail("order", f"the {request} was made {when}")

    def sent(self, request, lands_at):
        """A straggler comes from a former owner, and lands later than any new owner was told to wait for."""
        if request.intent and not self._owns(request) and lands_at > request.lands_by(request.intent["deadline"]):
            self._note("straggler: {}", request)
            self.stragglers.append(request)

    def landed(self, request, changed):
        has_default_key = request.kind == "compensation" or not request.tool.own_key
        if request.answer == "refused" and request.key in self._spent_keys and has_default_key:
            self.fail("stuck", f"the {request} is a person's retry, under a key that the service will always refuse")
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
        arguments = {"account": account_of(request.order), "order": request.order}
        if not any(arguments.items() <= each.get("arguments", {}).items() for each in self.events_of(request.step)):
            self.fail("intent first", f"the arguments of the {request} are not stored")
        if not intent["leased"]:
            self.fail("fencing", f"the {request} was made after its lease was given up")
        elif not self._owns(request) and "confirmed_late" in intent:
            self.fail("fencing", f"the {request} was made on a lease that had long run out")

    def _check_approval(self, request):
        tool, kind = request.tool, request.kind
        fee = self._quotes.get((request.process, request.step), 0) if kind == "compensation" and tool.has_fee else 0
        if not (request.process.application.approval_of(tool, kind) or fee):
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
                _, visible = self._rereads.pop((request.process, effect), (0.0, effect.edit_at_stake))
                # Nor can a snapshot hook tell the action's own work from an edit made before it first looked.
                first, reads = self._first_reads.get(effect, (0, 0))
                if effect.tool.is_guarded_by_snapshot and reads > 1 and visible in (first, self._first_stored(effect)):
                    continue
                if visible > self._overwritable.get(effect, 0):
                    self.fail("overwrite", f"the {request} would overwrite someone's edit")

    def _first_stored(self, effect):
        """The edit that the first stored reading shows. An earlier reading may have been lost with its process."""
        readings = (each["after"] for each in self.events_of(effect.step) if each.get("after"))
        return max(0, -next(readings, {}).get("value", {"id": 0})["id"])

    # What the run says of itself.

    def returned(self, report):
        if report.status in FINAL and self._statuses.get(report.revision) != report.status:
            self.fail("false report", f"a caller was told {report.status}, which the ledger does not hold")
        for todo in report.todo:
            is_blocked = todo.reason == "definition" and self.plan.change != "definition missing"
            if is_blocked or todo.reason in ("corrupt", "unreadable"):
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
