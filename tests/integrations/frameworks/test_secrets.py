"""A model is told of a tool's error without the secrets that it quotes."""

import pytest

from amends import Failed, compensable
from frameworks.rig import call


@pytest.mark.parametrize("error", [Failed, RuntimeError])
def test_the_model_hears_no_secret(rig, orchestrator, error):
    @compensable(compensability="read_only", unrecorded=["key"])
    def book(key: str = "sk_live_1234") -> str:
        """Book a room."""
        raise error(f"{key} was refused at https://hotel.example/book?session=s-99")

    chat = rig.talk(orchestrator.scope(), [book], call("book"))

    assert "*** was refused at https://hotel.example/book?session=***" in chat.told["book"]
