"""Which faults strike, and when. Each schedule has a few kinds only, so that those few meet often."""

CALL = ("refusal", "transient", "pause", "lost request", "lost reply", "late landing", "hang", "slow thread", "stall")
HOOK = ("hook error", "slow hook")
LEDGER = ("write refused", "write unconfirmed", "read error", "outage")
PROCESS = ("crash", "freeze", "cancel", "shutdown")
OTHER = ("edit", "fee rise", "failed check", "denial", "absence", "change of mind", "deploy")
MILD = ("hiccup", "mistake")  # none of these may turn a run back
KINDS = (*CALL, *HOOK, *LEDGER, *PROCESS, *OTHER, *MILD)
# Writes are many, so their faults are rarer each.
_RATES = (
    dict.fromkeys((*LEDGER, *PROCESS), 0.06)
    | dict.fromkeys(("edit", "fee rise", *MILD), 0.4)
    | {"stall": 0.3, "deploy": 0.3}
)


class Weather:
    def __init__(self, random, most_faults, note):
        self._random, self._note = random.random, note
        kinds, share = (MILD, 1) if random.random() < 0.1 else (KINDS, random.choice((0.15, 0.3, 0.6)))
        self._rates = {kind: _RATES.get(kind, 0.15) for kind in kinds if random.random() < share}
        self.left = most_faults
        self.struck = []

    def strikes(self, *kinds):
        """One of those kinds of fault, or None."""
        for kind in kinds if self.left else ():
            if kind in self._rates and self._random() < self._rates[kind]:
                self.left -= 1
                self.struck.append(kind)
                self._note("FAULT {}", kind)
                return kind
        return None
