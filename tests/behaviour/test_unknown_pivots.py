"""A run that is turned back while nobody knows whether its pivot happened."""

import pytest

from support.world import LOST_REPLY


@pytest.mark.parametrize(("decision", "effects"), [("happened", "+flight +pay"), ("leave", "+flight +pay -flight")])
def test_nothing_is_compensated_until_the_pivot_is_settled(app, world, decision, effects):
    world.script("pay", LOST_REPLY)
    with pytest.raises(RuntimeError), app.scope():
        app.call(world.tool("flight"))
        app.attempt(world.tool("pay", pivot=True))
        raise RuntimeError("the agent gave up")
    app.expect("needs_attention", "+flight +pay")

    app.decide("pay", decision)
    app.recover()
    assert world.effects == effects
