"""Writes the files beside it. Run it with the first release (commit 56f411f) and this folder's tests on the path:

PYTHONPATH=RELEASE/src:tests:tests/integrations python tests/integrations/frameworks/format_1/write.py
"""

import pickle
import shutil
import tempfile
from pathlib import Path

from frameworks.rig import FRAMEWORKS, call, rig_for
from frameworks.travel import Travel

from amends import Orchestrator
from amends.testing import FakeClock

here, travel, chats = Path(__file__).parent, Travel(Path(tempfile.mkdtemp()), False), {}
with Orchestrator(travel.ledger, clock=FakeClock()) as orchestrator:
    for framework in FRAMEWORKS:
        turn = [call("flight", "call_0"), call("payment", "call_1")]
        chats[framework] = rig_for(framework, "sync").talk(orchestrator.scope(framework), travel.tools, turn)
shutil.copy(travel.ledger, here / "ledger.sqlite")
(here / "chats.pickle").write_bytes(pickle.dumps(chats))
shutil.rmtree(travel.folder)
