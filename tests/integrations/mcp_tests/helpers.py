"""What the tests share."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

from support.processes import PATIENCE

ROOT = Path(__file__).parents[3]
MEMORY_CONFIG = ROOT / "examples/agents/mcp_memory.toml"
AMENDS = [sys.executable, "-m", "amends"]
NEEDS_EXTRA = "needs the mcp extra: pip install '.[mcp]'"


def said(result):
    return "\n".join(block.text for block in result.content)


async def until(holds):
    give_up = time.monotonic() + 2 * PATIENCE
    while not holds():
        assert time.monotonic() < give_up, "it never came true"
        await asyncio.sleep(0.02)


def amends(*words, env=None, **options):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("AMENDS_")}
    command = [*AMENDS, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=clean | (env or {}), timeout=90, **options)


async def decide(*words, ledger):
    """A person's command, in a process of its own."""
    done = await asyncio.to_thread(amends, *words, "--ledger", ledger, "--by", "support")
    assert done.returncode == 0, done.stderr
