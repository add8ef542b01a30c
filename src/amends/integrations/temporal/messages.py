"""What passes through Temporal: names, size limits and messages.

Messages are JSON that we encode ourselves, so that their size is known and no payload converter changes a value.
The application's payload codec still applies to them.
"""

from typing import TypeVar

import msgspec
from msgspec.structs import replace
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from amends.adapters.driver import Journal

T = TypeVar("T")

# A change that old histories cannot replay takes new names here, so that no worker runs another release's work.
WORKFLOW, ADMIT, CALL, RECALL = "amends.run", "amends.run.admit", "amends.run.call", "amends.run.recall"
OLD_WORKFLOW = "amends.saga"  # Runs of format 1 have this type.
UNDO = ":undo"  # It ends the id of the workflow that undoes a run whose own workflow has closed.
EVENTS = 0  # The `slice` query reads the run's events under this number, and an activity's work under its own.

# Temporal takes 2 MB in a payload, 4 MB in a workflow task's commands, and 50 MB in a history.
LARGE = 1280 << 10  # A payload of this size travels alone, with room for a codec to grow it.
SMALL = 16 << 10  # A workflow task may send dozens of payloads of this size.
BUDGET = 8 << 20  # Once a run's events take this much, only small values are stored.


def raw(data: bytes | bytearray, encoding: bytes = b"binary/plain") -> RawValue:
    return RawValue(Payload(metadata={"encoding": encoding}, data=bytes(data)))


def pack(message: object) -> RawValue:
    return raw(msgspec.json.encode(message), b"json/plain")


def unpack(value: RawValue, kind: type[T]) -> T:
    return msgspec.json.decode(value.payload.data, type=kind)


class Snapshot(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A workflow's input, its result, and its answer to a reader.

    If the events do not fit, they are the first `size` bytes of those that `execution` holds, followed by `tail`.
    """

    status: str = ""
    incompatibility: str | None = None
    idle: bool = False  # Nothing more can be done now.
    times_idle: int = 0
    announced: int = 0  # `on_event` has had this many events.
    workflow_id: str = ""
    execution: str = ""
    size: int = 0
    tail: bytes = b""
    events: msgspec.Raw = msgspec.Raw()

    def carrying(self, journal: Journal, most: int = LARGE) -> RawValue:
        """Returns this snapshot as a payload, with the journal's events if they take at most that many bytes."""
        if len(journal.text) > most:
            return pack(replace(self, events=msgspec.Raw(b"null"), tail=bytes(journal.text[self.size :])))
        return pack(replace(self, events=msgspec.Raw(b"[%b]" % bytes(journal.text)), tail=b""))

    @property
    def text(self) -> bytes:
        """The text of the journal, or nothing if the events did not fit."""
        return b"" if (events := bytes(self.events)) == b"null" else events[1:-1]
