import json
import sqlite3
from contextlib import closing
from pathlib import Path


def tamper(statement):
    with closing(sqlite3.connect("ledger.db")) as db, db:
        db.execute(statement)


def test_verify_finds_an_edited_event(desk):
    desk.trip("a"), desk.trip("b", guest="honest")
    assert desk.ok("verify") == "Verified 2 runs.\n"
    tamper("UPDATE events SET body = replace(body, 'honest', 'edited')")
    result = desk("verify")
    assert (result.status, result.out, "'b'" in result.err) == (1, "", True)
    assert json.loads(desk.ok("verify", "a", "--json")) == {"verified": 1}


def test_an_export_is_private_and_shows_up_a_deleted_run(desk):
    desk.trip("a", guest="旅"), desk.trip("b")
    desk.ok("export", "-o", "kept.jsonl")
    assert Path("kept.jsonl").stat().st_mode & 0o777 == 0o600
    assert Path("kept.jsonl").read_text(encoding="utf-8") == desk.ok("export")
    assert {json.loads(line)["run_id"] for line in desk.ok("export", "a").splitlines()} == {"a"}
    Path("resaved.jsonl").write_text(desk.ok("export"), encoding="utf-8-sig", newline="\r\n")
    desk.ok("verify", "--against", "resaved.jsonl")
    tamper("DELETE FROM runs WHERE run_id = 'b'")
    assert "'b' is in the export, but has gone" in desk("verify", "--against", "kept.jsonl").err


def test_prune_drops_only_old_finished_runs(desk):
    desk.trip("done"), desk.trip("lost", "lost")
    assert "Pruned 0 runs" in desk.ok("prune", "--before", "90d")
    assert "Pruned 1 run " in desk.ok("prune", "--before", "0s")
    assert list(desk.revisions) == ["lost"]
    assert "was pruned" in desk("show", "done").err
