"""What the pages show, and what their buttons do."""

import sqlite3
from contextlib import closing, suppress

import pytest

from amends import ApprovalRequired, Conflict, Failed, MemoryLedger, Orchestrator, OutcomeUnknown, Saga, compensable
from support.world import LOST_REPLY, REFUSED, World, raising

from .visitor import Visitor

MARKUP = "<script>alert(1)</script><img src=x>\"'&amp;{{ 7 * 7 }}"
GATED = Saga("gated").step("send", lambda text="": None, compensability="irreversible")


@pytest.fixture
def visitor(trips):
    return Visitor(trips.desk)


@pytest.fixture
def desk(clock):
    with Orchestrator(MemoryLedger(), clock=clock) as orchestrator:
        yield orchestrator


def test_an_approval_shows_its_fee_expiry_and_arguments_and_is_signed_by_the_login(trips, visitor):
    (todo,) = trips.book("fee").todo
    inbox = visitor.open()
    assert "Undo hotel?" in inbox.text and "Fee 40" in inbox.text and "nights 3" in inbox.text
    assert f"{todo.approval.expires_at:%Y-%m-%d %H:%M:%S} UTC" in inbox.text
    assert "cannot be undone" not in inbox.text
    assert inbox.decisions == ["approve", "reject"]

    after = visitor.press(inbox, "approve", note=" agreed\r\nby phone ", by="somebody else")
    assert "Recorded in fee" in after.text and "Nothing needs a person" in after.text
    assert trips.signed("fee") == ["compensation of hotel: approved by support (agreed\\nby phone)"]
    assert (trips.go_on("fee").status, trips.standing("fee")) == ("compensated", {})


def test_what_cannot_be_undone_says_so_and_can_be_rejected(trips, visitor):
    trips.book("ticket")
    inbox = visitor.open()
    assert "This cannot be undone." in inbox.text
    visitor.press(inbox, "reject")
    assert (trips.go_on("ticket").status, trips.standing("ticket")) == ("compensated", {})


@pytest.mark.parametrize(
    ("decision", "status", "left"),
    [("force", "compensated", []), ("compensated", "compensated", ["calendar"]), ("leave", "closed", ["calendar"])],
)
def test_a_conflict_shows_its_diff_and_only_the_decisions_that_fit(trips, visitor, decision, status, left):
    trips.book("conflict")
    page = visitor.open("run", id="conflict")
    assert "title Trip to Osaka Trip to Osaka, and dinner with the client" in page.text
    assert page.decisions == ["force", "compensated", "leave"]
    assert visitor.press(page, decision).decisions == []
    assert (trips.go_on("conflict").status, list(trips.standing("conflict"))) == (status, left)


def test_the_timeline_numbers_calls_in_the_order_they_were_made(trips, visitor):
    trips.book("fee")
    timeline, trail = visitor.open("run", id="fee").text.partition("Timeline")[2].split("Audit trail")
    for call in ("1 flight succeeded", "3 payment failed", "Undo hotel waiting", "Undo flight pending"):
        assert call in timeline
    assert all(entry.text in trail and entry.hash[:8] in trail for entry in trips.desk.history("fee"))
    visitor.press(visitor.open(), "approve")
    trips.go_on("fee")
    page = visitor.open("run", id="fee")
    assert "4 Undo hotel succeeded" in page.text and "5 Undo flight succeeded" in page.text


@pytest.mark.parametrize("result", ["flight-1", "NaN", "[" * 100_000], ids=["bare", "nan", "deep"])
def test_a_result_that_is_not_json_is_refused_and_what_was_typed_is_kept(desk, result):
    world, visitor = World(), Visitor(desk)
    world.script("flight", LOST_REPLY)
    desk.run(saga := world.saga("flight"), run_id="trip", check=False)

    refused = visitor.press(visitor.open(), "happened", result=result, note="rang the airline")
    assert refused.status == 409 and "is not JSON" in refused.text
    assert f">{result}</textarea>" in refused.response.text and ">rang the airline</textarea>" in refused.response.text

    visitor.press(refused, "happened", result=' "flight-1"\r\n')
    assert desk.run(saga, run_id="trip", check=False).status == "compensated"
    assert world.effects == "+flight -flight"


def test_a_decision_on_a_stale_page_is_refused_though_it_would_still_fit(desk):
    world, visitor = World(), Visitor(desk)
    world.always("hotel", REFUSED)
    world.always("undo flight", REFUSED)
    desk.run(world.saga("flight hotel"), run_id="trip", check=False)
    stale = visitor.open()
    desk.resolve("trip", "flight", "retry", by="finance")
    (report,) = desk.recover()

    refused = visitor.press(stale, "leave", note="not worth it")
    assert refused.status == 409 and "has changed" in refused.text and "not worth it" in refused.text
    assert desk.report("trip") == report
    visitor.press(refused, "leave")
    assert desk.report("trip").status == "closed"


@pytest.mark.parametrize("meanwhile", ["rejected", "expired"])
def test_an_approval_that_is_no_longer_pending_is_refused(desk, clock, meanwhile):
    visitor, (todo,) = Visitor(desk), desk.run(GATED, run_id="mail").todo
    stale = visitor.open()
    desk.reject(todo.approval.id, by="finance") if meanwhile == "rejected" else clock.advance(73 * 3600)
    assert visitor.press(stale, "approve").status == 409
    assert desk.run(GATED, run_id="mail", check=False).failed == ["send"]


def test_undo_is_offered_only_where_it_fits_and_for_the_run_as_it_was_shown(trips, visitor):
    for run_id in ("kept", "undone"):
        trips.book("ticket", run_id)
    stale = visitor.open("run", id="kept")
    visitor.press(stale, "approve")
    assert visitor.press(stale, "undo").status == 409
    assert trips.go_on("kept").status == "completed"
    assert visitor.open("run", id="kept").decisions == []

    assert visitor.press(visitor.open("run", id="undone"), "undo", note="plans changed").decisions == []
    assert (trips.go_on("undone").status, trips.standing("undone")) == ("compensated", {})


def test_an_approval_in_a_scope_that_is_still_open_is_in_the_inbox(desk):
    world = World()
    send, visitor = world.tool("send", compensability="irreversible"), Visitor(desk)
    with desk.scope("chat", context={"tenant": "acme"}):
        with suppress(ApprovalRequired):
            send("hello")
        inbox = visitor.open()
        assert "tenant acme" in inbox.text
        visitor.press(inbox, "approve")
        send("hello")
    assert world.effects == "+send"


def test_text_from_tools_models_and_people_stays_text(desk):
    @compensable(compensability="read_only", on_failure="skip", name=f"look {MARKUP}")
    def look(query: dict[str, str]) -> None:
        raise Failed(MARKUP)

    send = World().tool("send", compensability="irreversible")
    with desk.scope(MARKUP, context=MARKUP):
        with suppress(Failed):
            look({MARKUP: MARKUP})
        with suppress(ApprovalRequired):
            send(f"{MARKUP} pay \u202e0001")
    visitor = Visitor(desk, login=lambda _: MARKUP)
    inbox = visitor.open()
    assert "pay \\u202e0001" in inbox.text
    pages = [inbox, visitor.open("runs", saga=MARKUP), visitor.open("runs"), visitor.open("run", id=f"no {MARKUP}")]
    pages += [visitor.press(inbox, "approve", note=MARKUP) for _ in range(2)]
    for page in [*pages, visitor.open("run", id=MARKUP)]:
        assert MARKUP in page.text
        assert "<script>" not in page.response.text and "<img src=x" not in page.response.text


@pytest.mark.parametrize("run_id", ["a/b", "..", "x?y=1&z#w", "大阪 100%", " padded ", "two\nlines", "a+b:1"])
def test_any_run_id_can_be_opened_and_decided(desk, run_id):
    desk.run(GATED, run_id=run_id)
    visitor = Visitor(desk)
    (address,) = (url for _, url in visitor.open("runs").links if url.path.endswith("/run"))
    visitor.press(visitor.open(address), "approve")
    assert desk.run(GATED, run_id=run_id).status == "completed"


def test_runs_are_filtered_and_paged(desk, clock):
    quick = Saga("quick").step("read", lambda: None, compensability="read_only")
    for number in range(60):
        desk.run(GATED if number % 2 else quick, run_id=str(number))
        clock.advance(600)
    visitor = Visitor(desk)

    def listed(**filters):
        pages = [visitor.open("runs", **filters)]
        while pages[-1].older:
            pages.append(visitor.open(*pages[-1].older))
        assert all(len(page.runs) <= 25 for page in pages)
        return [int(run_id) for page in pages for run_id in page.runs]

    assert listed() == list(range(59, -1, -1))
    assert listed(status="Waiting ") == list(range(59, 0, -2))
    assert listed(saga=" quick", since="hour") == [58, 56, 54]
    assert listed(saga="quick", status="waiting") == []
    assert "Audit trail" in visitor.open("run", id=" 7 ").text


def test_every_approval_can_be_reached_and_none_is_buried_by_runs_that_ask_nothing(desk, clock):
    for number in range(25):
        desk.run(GATED, run_id=f"asks-{number:02}")
    clock.advance(1)
    for _ in range(60):
        with desk.scope() as scope:
            scope.suspend()
    visitor = Visitor(desk)
    pages = [visitor.open()]
    assert pages[0].runs
    while pages[-1].older:
        pages.append(visitor.open(pages[-1].older[0]))
    assert [run_id for page in pages for run_id in page.runs] == [f"asks-{n:02}" for n in range(24, -1, -1)]


def test_the_inbox_does_not_claim_to_be_empty_when_it_has_not_read_every_run(desk, clock):
    world = World()
    world.script("flight", LOST_REPLY)
    with desk.scope("buried") as scope:
        with suppress(OutcomeUnknown):
            world.tool("flight")()
        scope.suspend()
    clock.advance(1)
    for _ in range(60):
        desk.start(GATED)
    visitor = Visitor(desk)
    inbox = visitor.open()
    assert "Nothing needs a person" not in inbox.text
    assert "Did flight happen?" in visitor.open(*inbox.older).text


@pytest.mark.parametrize(
    ("faults", "options", "says", "decisions"),
    [
        ({}, {"hotel": {"on_failure": "ask"}}, "hotel failed", ["retry", "happened", "leave"]),
        ({"undo flight": LOST_REPLY}, {}, "whether undoing flight worked", ["retry", "compensated", "leave"]),
        (
            {"undo flight": raising(lambda: Conflict("it has moved on"))},
            {},
            "it has moved on",
            ["force", "compensated", "leave"],
        ),
        ({}, {"flight": {"undo": {"check": lambda: False}}}, "is blocked", ["force", "compensated", "leave"]),
    ],
)
def test_each_kind_of_question_is_put_with_its_own_decisions(desk, faults, options, says, decisions):
    world = World()
    for service, fault in {"hotel": REFUSED, **faults}.items():
        world.always(service, fault)
    desk.run(world.saga("flight hotel", **options), check=False)
    inbox = Visitor(desk).open()
    assert says in inbox.text and inbox.decisions == decisions


def test_a_run_that_stopped_past_its_pivot_can_be_carried_on(desk):
    world, visitor = World(), Visitor(desk)
    ticket = world.tool("ticket", compensability="irreversible", approval=False)
    with suppress(RuntimeError), desk.scope("chat"):
        ticket()
        raise RuntimeError("the model went away")
    page = visitor.open("run", id="chat")
    assert "Carry on" in page.text and page.decisions == ["retry", "leave"]
    visitor.press(page, "retry")
    assert desk.report("chat").status == "completed"


def test_a_run_whose_saga_is_missing_says_so_and_offers_nothing(desk, clock):
    desk.start(GATED)
    other = Saga("other").step("read", lambda: None, compensability="read_only")
    with Orchestrator(desk.ledger, sagas=[other], clock=clock) as deployed:
        inbox = Visitor(deployed).open()
    assert "lacks its definition" in inbox.text and "gated" in inbox.text and inbox.decisions == []


@pytest.mark.parametrize("page", ["", "runs", "run?id=0"])
def test_a_page_reads_no_more_of_a_large_ledger_than_of_a_small_one(page):
    class Counting(MemoryLedger):
        reads = 0

        def read(self, run_id):
            self.reads += 1
            return super().read(run_id)

    reads = []
    for size in (60, 180):
        with Orchestrator(ledger := Counting()) as desk:
            for number in range(size):
                desk.run(GATED, run_id=str(number))
            ledger.reads = 0
            assert Visitor(desk).open(page).status == 200
            reads.append(ledger.reads)
    assert reads[0] == reads[1] > 0


@pytest.mark.parametrize(
    ("address", "status", "cause"),
    [
        ("run?id=nothing", 404, "no run 'nothing'"),
        ("run?id=%00", 404, "no run"),
        ("runs?status=done", 400, "choose from: running"),
        ("runs?since=ever", 400, "choose from: hour"),
        ("runs?before=nothing", 404, "no run 'nothing'"),
        ("?tray=none", 400, "choose from: approvals"),
        ("?recorded=x&revision=y", 404, "no run 'x'"),
        ("elsewhere", 404, "Not Found"),
    ],
)
def test_a_wrong_address_is_told_its_cause(desk, address, status, cause):
    page = Visitor(desk).open(address)
    assert page.status == status and cause in page.text


def test_a_corrupt_run_is_named_and_hides_no_other(trips, visitor):
    trips.book("fee")
    trips.book("conflict")
    with closing(sqlite3.connect(trips.ledger)) as db, db:
        db.execute("UPDATE events SET body = replace(body, 'dinner', 'supper')")
    inbox = visitor.open()
    assert "This run fails its hash chain" in inbox.text and inbox.decisions == ["approve", "reject"]
    page = visitor.open("run", id="conflict")
    assert page.status == 500 and "fails its hash chain at event" in page.text
