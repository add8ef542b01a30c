import subprocess
import sys

import pytest


@pytest.mark.parametrize("words", [["init"], ["--config", "rules.toml"]])
def test_the_command_says_how_to_install_its_extra(words):
    without = "import sys; sys.modules['mcp'] = None; from amends.cli import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", without, "mcp", *words, "--", "server"], capture_output=True, text=True
    )
    assert done.returncode == 1 and "pip install '.[mcp]'" in done.stderr and "Traceback" not in done.stderr
