"""An oracle for one step: every state of the service that the evidence so far allows. It imports nothing of amends.

A request may land at any moment between two pieces of evidence, until its time is up. One whose worker lost the run may
land later still. That is a straggler, which nobody is expected to allow for until that worker reports.
"""

from functools import lru_cache
from typing import NamedTuple

MARGIN = 5.0


class Request(NamedTuple):
    kind: str
    key: str
    deadline: float
    lands_by: float = float("inf")
    is_unheard: bool = False  # its worker lost the run, and has not reported


class World(NamedTuple):
    service: str  # a "plain" one acts on each request, a "keyed" one on each key, and a "grant" is on or off
    made: int = 0
    undone: int = 0
    landed: frozenset[int] = frozenset()
    straggled: frozenset[int] = frozenset()
    seen: frozenset[str] = frozenset()  # the keys that a lookup would find
    is_undone_twice: bool = False

    @property
    def standing(self):
        return self.made - self.undone


class Worlds(NamedTuple):
    """Each method returns what is known after that evidence. `requests` is indexed by attempt, from 1."""

    possible: frozenset[World]
    undo_is_harmless: bool  # it may be made when nothing stands
    undo_is_idempotent: bool
    requests: tuple[Request, ...] = ()

    @property
    def expected(self):
        return [world for world in self.possible if not world.straggled]

    def quiet_at(self, now):
        return max([now, *(each.lands_by for each in self.requests if each.lands_by < float("inf"))])

    def after_landings(self, now):
        """Adds whatever may land at this moment, in any order."""
        requests = tuple((each.kind, each.key, now < each.lands_by, each.is_unheard) for each in self.requests)
        return self._replace(
            possible=_landings(self.possible, requests, self.undo_is_harmless, self.undo_is_idempotent)
        )

    def sent(self, kind, key, deadline):
        return self._replace(requests=(*self.requests, Request(kind, key, deadline)))

    def replied(self, number, *, acted):
        return self._heard(number, 0.0)._where(lambda world: (number in world.landed) == acted)

    def got_no_reply(self, number, now):
        return self._heard(number, max(now, self.requests[number - 1].deadline) + MARGIN)

    def lost_its_worker(self, number, now):
        return self.got_no_reply(number, now)._update(number, is_unheard=True)

    def looked(self, key, *, found):
        return self._where(lambda world: (key in world.seen) == found)

    def undone_by_hand(self):
        by_hand = f"{self.requests[-1].key} by hand"
        return self._each(
            lambda world: world._replace(undone=max(world.undone, min(world.made, 1)), seen=world.seen | {by_hand})
        )

    def extras_removed(self, kind):
        """A person leaves at most one undoing; or one effect, and none that a harmless undoing came too early for."""
        if kind != "action":
            return self._each(lambda world: world._replace(is_undone_twice=False))
        was_undone = self.undo_is_harmless and any(request.kind != "action" for request in self.requests)

        def tidy(world):
            made = min(world.made, 1)
            return world._replace(made=made, undone=min(made, world.undone + was_undone))

        return self._each(tidy)

    def _heard(self, number, lands_by):
        heard = self._update(number, lands_by=lands_by, is_unheard=False)
        return heard._each(lambda world: world._replace(straggled=world.straggled - {number}))

    def _update(self, number, **fields):
        requests = list(self.requests)
        requests[number - 1] = requests[number - 1]._replace(**fields)
        return self._replace(requests=tuple(requests))

    def _where(self, fits):
        return self._replace(possible=frozenset(filter(fits, self.possible)))

    def _each(self, change):
        return self._replace(possible=frozenset(map(change, self.possible)))


@lru_cache(maxsize=100_000)
def _landings(worlds, requests, undo_is_harmless, undo_is_idempotent):
    def land(world, kind, key):
        is_repeat, world = key in world.seen, world._replace(seen=world.seen | {key})
        if kind == "action":
            is_ignored = {"plain": False, "keyed": is_repeat, "grant": world.standing}[world.service]
            return world if is_ignored else world._replace(made=world.made + 1)
        if is_repeat and undo_is_idempotent:
            return world
        if (world.undone and (is_repeat or f"{key} by hand" in world.seen)) or not (world.standing or undo_is_harmless):
            world = world._replace(is_undone_twice=True)
        return world._replace(undone=world.undone + 1) if world.standing else world

    found, unexplored = set(worlds), list(worlds)
    while unexplored:
        world = unexplored.pop()
        for number, (kind, key, is_in_time, is_unheard) in enumerate(requests, 1):
            if number not in world.landed and (is_in_time or is_unheard):
                straggled = world.straggled if is_in_time else world.straggled | {number}
                after = land(world, kind, key)._replace(landed=world.landed | {number}, straggled=straggled)
                if after not in found:
                    found.add(after)
                    unexplored.append(after)
    return frozenset(found)
