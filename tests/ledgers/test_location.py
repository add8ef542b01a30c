"""What users type for a ledger, as far as that needs no server."""

import subprocess
import sys
from pathlib import Path

import pytest

from amends import LedgerError, Orchestrator
from amends.cli import main
from amends.ledger.location import without_passwords


@pytest.mark.parametrize(
    "location",
    [
        "host=127.0.0.1 dbname=trips password=s3cr3t",
        "postgresql:amends:s3cr3t@127.0.0.1",
        Path("postgresql://amends:s3cr3t@127.0.0.1/trips"),
        '"postgresql://amends:s3cr3t@127.0.0.1/trips"',
        "mysql://amends:s3cr3t@127.0.0.1/trips",
    ],
)
def test_what_was_meant_for_a_server_makes_no_file_and_is_not_quoted(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LedgerError, match="postgresql://host/database") as raised:
        Orchestrator(location)
    assert "s3cr3t" not in str(raised.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("words", [["a.db", "b.db"], ["postgresql://amends:s3cr3t@127.0.0.1/trips", "b.db"]])
def test_copy_says_which_way_it_goes(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["copy", *words]) == 1
    assert "from SQLite to PostgreSQL" in (said := capsys.readouterr().err)
    assert "s3cr3t" not in said
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://app:s3cr3t@127.0.0.1/trips", "postgresql://app:***@127.0.0.1/trips"),
        ("postgresql://app:s3/cr@3t@127.0.0.1/trips", "postgresql://app:***@127.0.0.1/trips"),
        ("postgresql://127.0.0.1:5?password=s3@cr3t&user=app", "postgresql://127.0.0.1:5?password=***&user=app"),
        ("postgresql://app@127.0.0.1:5/trips", "postgresql://app@127.0.0.1:5/trips"),
    ],
)
def test_a_message_loses_its_passwords_and_nothing_else(url, shown):
    assert without_passwords(f"what is {url} for, me@home?") == f"what is {shown} for, me@home?"


def test_without_the_extra_the_command_loads_and_a_url_says_what_to_install():
    program = "import sys; sys.modules['psycopg'] = None; from amends.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "runs", "--ledger", "postgresql://127.0.0.1/trips"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "amends[postgres]" in done.stderr
