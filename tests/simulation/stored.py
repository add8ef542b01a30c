"""Reads the ledger's records as JSON. The checker uses only the few fields that are named here."""

import json


def events_of(write):
    """Each event has `type`, `at` and `kind`, and one about a step has `step`.

    An `intent` has `key`, `attempt`, `worker` and perhaps `arguments`. An `outcome` has `attempt`, `outcome` and
    perhaps `result`. A `looked_up` has `answer` and perhaps `result`. Either may have `after`, a reading of the target.
    A `resolved` has `problem` and `decision`. A `step_added` has `tool` and `arguments`.
    """
    return [_event(record.body) for record in write.records]


def _event(body):
    chained, _, values = body.partition("\n")
    return {"kind": "action", **json.loads(chained), **(json.loads(values)[1] if values else {})}
