"""Book a trip while things go wrong. With no arguments, play the four cases that need nobody."""

import argparse
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from amends import AmendsError

from .demo import play
from .faults import FAULTS

COMMAND = "python -m examples.travel_booking"
TOUR = ["none", "declined", "lost-reply", "crash"]
NEXT = f"""\
Next, three cases that wait for your decision (first run `. .venv/bin/activate`):
  {COMMAND} --fault fee
  {COMMAND} --fault conflict
  {COMMAND} --fault ticket
The same trip, as an agent's tool calls:
  {COMMAND}.agent"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=COMMAND,
        description=__doc__,
        epilog="faults:\n" + "\n".join(f"  {name:<11} {f.story}" for name, f in FAULTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--fault", choices=FAULTS, help="play only this case")
    parser.add_argument(
        "--folder",
        type=Path,
        help="keep the ledger and the services' files in FOLDER/FAULT, and go on from what is there",
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    folder = (arguments.folder or Path(tempfile.mkdtemp(prefix="trip-"))).absolute()
    try:
        for fault in [arguments.fault] if arguments.fault else TOUR:
            play(fault, folder / fault)
    except KeyboardInterrupt:
        again = shlex.join(["--fault", fault, "--folder", str(folder)])
        sys.exit(f"\nStopped. The run is in the ledger; to go on with it:\n  {COMMAND} {again}")
    except (AmendsError, OSError) as error:
        sys.exit(f"error: {error}")
    if not arguments.folder:
        shutil.rmtree(folder)
    if not arguments.fault:
        print(NEXT)


if __name__ == "__main__":
    main()
