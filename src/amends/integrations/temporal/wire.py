"""What passes through Temporal: names, size limits and messages.

Messages are JSON that we encode ourselves, so that their size is known and no payload converter changes a value.
The application's payload codec still applies to them.
"""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from amends.core import events as ev
from amends.core.rules import Rules
from amends.engine.requests import Invoke, Reply
from amends.engine.run import Settings

WORKFLOW, KEY_WORKFLOW = "amends.saga", "amends.key"
ADMIT, CALL, RECALL, RETAINED = "amends.admit", "amends.call", "amends.recall", "amends.retained"
UNDO = ":undo"  # ends the id of the workflow that undoes a run whose own workflow has closed
EVENTS = 0  # the blob that holds a run's events; any other is the work of the activity with that number

# Temporal takes 2 MB in a payload, 4 MB in a workflow task's commands, and 50 MB in a history.
LARGE = 1280 << 10  # a payload that travels alone, with room for a codec to grow it
SMALL = 16 << 10  # one of which a workflow task may send dozens
BUDGET = 8 << 20  # a run's events; from here on only small values are stored
SMALLEST_ROOM = 1 << 10


def raw(data: bytes, encoding: bytes = b"json/plain") -> RawValue:
    return RawValue(Payload(metadata={"encoding": encoding}, data=data))


class Message(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    def pack(self) -> RawValue:
        return raw(self.__pydantic_serializer__.to_json(self, exclude_defaults=True))

    @classmethod
    def unpack(cls, value: RawValue) -> Self:
        return cls.model_validate_json(value.payload.data)


class Terms(Message):
    """A worker's settings, which a workflow must find in its history to replay alike on every worker."""

    settings: Settings
    has_on_event: bool = False
    obstacle: str | None = None
    gates: list[ev.GatesAdded] = []  # those that its definition has, and the run as yet lacks


class Work(Message):
    """An `Invoke`, with what a worker needs to serve it."""

    saga: str
    version: int
    nonce: str
    context: Any = None
    rules: Rules | None = None  # of its step, as the run has them
    unstored: bool = False  # it needs a result that is only in some worker's memory
    room: int  # the most bytes that the reply's value may take
    size: int  # of the run's events so far
    request: Invoke


class Parcel(Message):
    """Stands in for `Work` that is too large to send. The worker reads that from the workflow."""

    parcel: int


class Answer(Message):
    """Without a reply, no action or compensation was called."""

    reply: Reply | None = None
    note: Literal["forgotten", "oversize"] | None = None
    holder: str | None = None  # the run that has the key which an `idempotency_key` hook gave
