"""A run's events as its workflow holds them, and how they get to a reader or to the next workflow execution."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from temporalio.client import WorkflowHandle
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from amends.core import events as ev
from amends.core.state import RunState, fold
from amends.integrations.temporal import wire
from amends.ledger.chain import Chain
from amends.report.history import history
from amends.report.model import Entry

_LONGEST_PATIENCE = 20  # seconds


class _Events(wire.Message):
    events: list[ev.AnyEvent]


class Snapshot(wire.Message):
    """A workflow's input, its result, and its answer to a reader.

    Events that do not fit are left out: they are the first `size` bytes of what `execution` holds.
    """

    status: str = "running"
    obstacle: str | None = None
    resting: bool = False  # nothing more can be done now
    rests: int = 0
    announced: int = 0  # events that `on_event` has had
    workflow_id: str = ""
    execution: str = ""
    size: int = 0
    undo: dict[str, Any] | None = None  # the decision that a workflow is started for
    events: list[ev.AnyEvent] | None = None


class Journal:
    def __init__(self, run_id: str, events: Sequence[ev.Event] = ()) -> None:
        self.run_id = run_id
        self.events: list[ev.Event] = list(events)
        self._text, self._written = bytearray(), 0

    @classmethod
    def parse(cls, run_id: str, text: bytes) -> "Journal":
        return cls(run_id, _Events.model_validate_json(b'{"events":[%b]}' % text).events)

    @property
    def text(self) -> bytearray:
        """The events as JSON, with commas between."""
        for record in Chain().seal(self.run_id, self.events[self._written :]):
            self._text += (b",%b" if self._text else b"%b") % record.body.encode()
        self._written = len(self.events)
        return self._text

    def state(self) -> RunState:
        """A fresh one each time. Queries are not replayed, so they must not touch the state that is being driven."""
        return fold(self.run_id, self.events)

    def entries(self) -> list[Entry]:
        return history(self.run_id, self.events, [record.hash for record in Chain().seal(self.run_id, self.events)])

    def pack(self, snapshot: Snapshot, most: int) -> RawValue:
        head = snapshot.model_dump_json(exclude={"events"}, exclude_none=True).encode()
        return wire.raw(head if len(self.text) > most else b'%b,"events":[%b]}' % (head[:-1], bytes(self.text)))


async def query(handle: WorkflowHandle[Any, Any], name: str, *args: int, patience: float = 5) -> RawValue:
    """Asks three times, since Temporal hands a query to one worker only, even one that is frozen."""
    try:
        found: RawValue = await handle.query(
            name, args=args, result_type=RawValue, rpc_timeout=timedelta(seconds=patience)
        )
    except RPCError as error:
        if (
            error.status not in (RPCStatusCode.CANCELLED, RPCStatusCode.DEADLINE_EXCEEDED)
            or patience >= _LONGEST_PATIENCE
        ):
            raise
        return await query(handle, name, *args, patience=2 * patience)
    return found


async def read_blob(handle: WorkflowHandle[Any, Any], blob: int, size: int) -> bytes:
    slices = [await query(handle, "slice", blob, offset) for offset in range(0, size, wire.LARGE)]
    return b"".join(each.payload.data for each in slices)[:size]
