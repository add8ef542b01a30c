"""What the integrations share, and needs no agent loop in more than one mode."""

import pytest

from amends import DefinitionError, LedgerError, MemoryLedger, Orchestrator, SagaFailed
from amends.testing import bare
from frameworks.rig import call
from support.world import REFUSED, Fault

pytestmark = pytest.mark.parametrize("mode", ["sync"])
READ_ONLY = {"compensability": "read_only"}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"flight": READ_ONLY}, "nothing says how to undo hotel"),
        (None, "nothing says how to undo flight, hotel"),
        ({"flight": READ_ONLY, "hotle": READ_ONLY}, "no tool 'hotle'; did you mean 'hotel'"),
        ({"flight": READ_ONLY, "hotel": {}}, "tool 'hotel': say how it is undone"),
        ({"flight": READ_ONLY, "hotel": {"compensat": print}}, "no option 'compensat'"),
        ({"flight": READ_ONLY, "hotel": print}, "options of 'hotel' must be a dict"),
        ({"flight": READ_ONLY, "hotel": {"compensate": lambda city: None}}, "names 'city', which nothing fills"),
        ({"flight": READ_ONLY, "hotel": None, "car": READ_ONLY}, "'car' is already decorated"),
    ],
)
def test_protect_refuses(rig, travel, options, complaint):
    tools = [rig.tool(each) for each in (travel.plain("flight"), travel.plain("hotel"), travel.tool("car"))]

    with pytest.raises(DefinitionError, match=complaint):
        rig.integration.protect(tools, options)


def test_protect_leaves_the_original_tool_alone(rig, orchestrator):
    def weather() -> str:
        """Look outside."""
        return "fine"

    original = rig.tool(weather)
    rig.integration.protect([original], {"weather": READ_ONLY})

    chat = rig.talk(scope := orchestrator.scope(), [original], call("weather"))

    assert (chat.told, scope.report.steps) == ({"weather": "fine"}, {})


def test_the_report_message_tells_a_model_what_was_undone_and_holds_no_command(rig, travel, orchestrator):
    travel.world.script("car", REFUSED)
    travel.world.always("undo hotel", REFUSED)
    with pytest.raises(SagaFailed) as failure:
        rig.talk(orchestrator.scope(), travel.tools, call("flight"), call("hotel"), call("car"))
    report = failure.value.report

    text = rig.reads(rig.integration.report_message(report))

    assert "Undone:\n  - flight" in text
    assert "hotel: still stands" in text
    commands = report.todo[0].commands.values()
    assert commands
    assert not any(command in text for command in commands)


def test_trouble_with_the_ledger_stops_the_agent(rig, travel):
    class Breaking(MemoryLedger):
        broken = False

        def write(self, writes, now):
            if self.broken:
                raise LedgerError("the disk is full")
            return super().write(writes, now)

    ledger = Breaking()
    travel.world.script("flight", Fault(then=lambda: setattr(ledger, "broken", True)))
    asked_again = AssertionError("the model was asked to go on")

    with Orchestrator(ledger) as orchestrator, pytest.raises(Exception, match="the disk is full") as raised:
        rig.talk(orchestrator.scope(), travel.tools, call("flight"), asked_again)

    assert asked_again not in (raised.value, raised.value.__context__)


def test_an_agent_can_be_unit_tested_with_no_ledger(rig, travel):
    with bare():
        chat = rig.run(travel.tools, [[call("mail")]], None, {})

    assert (chat.told, travel.world.effects) == ({"mail": "mail-1"}, "+mail")


def test_protect_takes_a_name_for_the_step(rig, travel, orchestrator):
    options = {"flight": {"compensate": travel.world.undo("flight"), "name": "fly"}}
    tools = rig.integration.protect([rig.tool(travel.plain("flight"))], options)

    rig.talk(scope := orchestrator.scope(), tools, call("flight"))

    assert (travel.world.effects, scope.report.succeeded) == ("+flight", ["fly"])
