"""Starts the servers, plays every story against them, and stops them."""

import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from amends import Orchestrator
from examples.travel_booking.show import heading, show

from . import INSTALL, PACKAGES
from .servers import start_servers


def main() -> None:
    if missing := [name for name in PACKAGES if not find_spec(name)]:
        sys.exit(f"This example needs {', '.join(missing)}. Run: {INSTALL}")
    from .stories import STORIES
    from .traveller import Traveller

    with tempfile.TemporaryDirectory() as folder, start_servers(Path(folder)) as servers:
        for story in STORIES:
            heading(str(story.__doc__))
            with (
                Traveller(servers, story.__name__) as traveller,
                Orchestrator(Path(folder, f"{story.__name__}.db")) as orchestrator,
            ):
                for report in story(orchestrator, traveller):
                    show(report, traveller)


if __name__ == "__main__":
    main()
