"""Takes over a run that another owner began, and continues it."""

from collections.abc import Container
from contextlib import suppress

from amends.core import events as ev
from amends.core.spec import PATIENCE
from amends.engine.attempt import give_up_for_lost
from amends.engine.drive import cut_off, drive, unblock
from amends.engine.hooks import Stale
from amends.engine.requests import Procedure
from amends.engine.run import Run


def take_over(run: Run, dead: Container[str]) -> Procedure[None]:
    """Records the attempts of former owners as lost. `dead` are the workers that are known to have stopped."""
    unblock(run)
    while lost := [call for call in run.state.in_flight if call not in run.detached and call[0] not in run.busy]:
        with suppress(Stale):
            yield from give_up_for_lost(run, *lost[0], dead)


def resume(
    run: Run, dead: Container[str] = (), *, for_caller: bool, patience: float = PATIENCE, ask_again: bool = False
) -> Procedure[None]:
    """Takes a run over and drives it. Only a caller resumes paused steps, and it always has lookups asked again."""
    if for_caller and run.scheduler.current().paused:
        run.emit(ev.Entered(at=run.now), fact=True)
    yield from take_over(run, dead)
    if run.state.phase == "open":
        cut_off(run, "its process stopped")
    yield from drive(run, patience, ask_again=ask_again or for_caller)
