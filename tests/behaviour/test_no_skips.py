"""CI can insist that every test runs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_a_skip_is_a_failure_when_skips_are_forbidden(tmp_path):
    shutil.copy(TESTS / "conftest.py", tmp_path)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('not_installed')\n")
    (tmp_path / "test_functions.py").write_text(
        "import pytest\n"
        "def test_called(): pytest.skip('needs a server')\n"
        "@pytest.mark.skip\n"
        "def test_marked(): pass\n"
        "def test_runs(): pass\n"
    )
    environment = {"AMENDS_NO_SKIPS": "1", "PYTHONPATH": str(TESTS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)

    assert "1 failed, 1 passed, 2 errors" in done.stdout
    assert "needs a server" in done.stdout
