"""What a log handler gets."""

import logging

from support.app import RUN
from support.ledgers import in_memory


@in_memory
def test_a_record_has_its_fields_as_text_and_as_data(app, world, caplog):
    caplog.set_level(logging.INFO, logger="amends")
    app.play(world.saga("flight"))

    record = next(record for record in caplog.records if record.amends["event"] == "intent")
    assert (record.amends["run_id"], record.amends["step"]) == (RUN, "flight")
    assert record.getMessage().startswith(f"event='intent' run_id='{RUN}' step='flight'")
