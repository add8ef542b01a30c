"""`amends console` in headless Chromium, on the travel example."""

import os
import shutil
import threading
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from amends import Orchestrator, Saga
from support.processes import eventually
from support.world import LOST_REPLY, World

from .visitor import served

if os.environ.get("AMENDS_TEST_SERVERS") != "1":
    pytest.skip("these need `chromium` on PATH; set AMENDS_TEST_SERVERS=1 to run them", allow_module_level=True)
playwright = pytest.importorskip("playwright.sync_api", reason="these need playwright: pip install '.[dev]'")
expect = playwright.expect
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>Osaka</b>"
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
def browser():
    """One for each test, as Playwright holds the thread's event loop for as long as it runs."""
    program = shutil.which("chromium")
    assert program, "AMENDS_TEST_SERVERS is set, but there is no `chromium` on PATH"
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def server(trips):
    with served(trips.ledger) as server:
        yield server


@pytest.fixture
def address(server):
    return server[0]


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    yield page
    assert not errors


def test_a_fee_is_approved_and_a_conflict_settled(trips, address, page):
    trips.book("fee", city=MARKUP)
    trips.book("conflict", city=MARKUP)
    page.goto(address)
    fee, conflict = (page.get_by_role("article", name=title) for title in ("Undo hotel?", "changed calendar"))
    expect(fee).to_contain_text(MARKUP)
    expect(fee).to_contain_text("(in 3 days)")
    expect(conflict.get_by_role("cell").nth(1)).to_have_text(f"Trip to {MARKUP}, and dinner with the client")
    expect(page.locator("main img")).to_have_count(0)
    expect(page).to_have_title("(2) Inbox · amends")

    fee.get_by_label("Note").fill("cheaper than the room")
    fee.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("status")).to_contain_text("approved by support (cheaper than the room)")
    assert (trips.go_on("fee").status, trips.standing("fee")) == ("compensated", {})

    conflict.get_by_role("link", name="conflict").click()
    page.get_by_role("button", name="Go ahead anyway").click()
    expect(page.locator("#head .status")).to_have_text("compensating")
    page.locator("summary", has_text="flight").first.click()
    assert (trips.go_on("conflict").status, trips.standing("conflict")) == ("compensated", {})
    expect(page.locator("#head .status")).to_have_text("compensated")
    expect(page.locator("details[open]")).to_contain_text(MARKUP)
    expect(page.locator(".trail tbody tr")).to_have_count(len(trips.desk.history("conflict")))


def test_the_inbox_keeps_current_around_what_is_being_typed(trips, server, page):
    address, process = server
    page.goto(address)
    expect(page.locator("main")).to_contain_text("Nothing needs a person")
    (untouched,) = trips.book("ticket", "untouched").todo
    (todo,) = trips.book("fee").todo
    card = page.get_by_role("article", name="Undo hotel?")
    card.get_by_label("Note").click()
    page.keyboard.type("half a ")

    trips.book("ticket", "newer")
    trips.desk.reject(untouched.approval.id, by="finance")
    expect(page.locator("article a")).to_have_text(["newer", "fee"])
    page.keyboard.type("thought")
    expect(card.get_by_label("Note")).to_have_value("half a thought")
    expect(page.locator("main")).not_to_contain_text("Nothing needs a person")

    trips.desk.approve(todo.approval.id, by="finance")
    expect(card.get_by_role("button", name="Approve")).to_be_disabled()
    expect(card.get_by_text("decided elsewhere")).to_be_visible()
    page.keyboard.type(", kept")
    expect(card.get_by_label("Note")).to_have_value("half a thought, kept")

    process.kill()
    expect(page.get_by_text("This page is not being updated")).to_be_visible()


def test_a_click_does_not_land_on_a_question_that_has_just_moved_under_it(trips, address, page):
    trips.book("ticket", "read")
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    page.goto(address)
    page.get_by_role("button", name="Approve").click(trial=True)  # waits until it takes clicks
    box = page.get_by_role("button", name="Approve").bounding_box()
    trips.book("ticket", "unread")
    page.clock.run_for(2_000)
    expect(page.locator("article a")).to_have_text(["unread", "read"])
    assert page.get_by_role("button", name="Approve").first.bounding_box() == box
    page.mouse.click(box["x"] + 5, box["y"] + 5)

    page.clock.run_for(1_000)
    page.get_by_role("button", name="Reject").first.click()
    expect(page.get_by_role("status")).to_contain_text("Recorded")
    assert trips.signed("unread") == ["ticket: rejected by support"]


@pytest.mark.parametrize("scripts", [True, False])
def test_the_second_half_of_a_double_click_does_not_approve_the_next_call(trips, address, browser, scripts):
    for run_id in ("unread", "second", "first"):
        trips.book("ticket", run_id)
    page = browser.new_page(viewport={"width": 1280, "height": 2400}, java_script_enabled=scripts)
    page.goto(address)
    approve = page.get_by_role("button", name="Approve").first
    approve.click()
    expect(page.locator("article a")).to_have_text(["second", "unread"])
    approve.click(trial=True)
    box = approve.bounding_box()

    devtools = page.context.new_cdp_session(page)
    devtools.send("Animation.enable")
    devtools.send("Animation.setPlaybackRate", {"playbackRate": 0})  # no time passes on the next page
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    expect(page.locator("article a")).to_have_text(["unread"])
    assert approve.bounding_box() == box
    page.mouse.click(box["x"] + 5, box["y"] + 5, click_count=2)

    devtools.send("Animation.setPlaybackRate", {"playbackRate": 1})
    page.get_by_role("button", name="Reject").click()
    expect(page.locator("main")).to_contain_text("Nothing needs a person")
    assert trips.signed("second") == ["ticket: approved by support"]
    assert trips.signed("unread") == ["ticket: rejected by support"]


def test_going_back_puts_no_typed_text_into_another_question(trips, address, page):
    world = World()
    world.always("flight", LOST_REPLY)
    for run_id in ("other", "answered"):
        trips.desk.run(world.saga("flight"), run_id=run_id, check=False)
    page.goto(address)
    card = page.get_by_role("article").filter(has_text="answered")
    card.get_by_label("Result").fill('"flight-2"')
    card.get_by_label("Note").fill("rang the airline")
    card.get_by_role("button", name="It happened").click()
    expect(page.get_by_role("status")).to_contain_text("Recorded")

    page.go_back()
    other = page.get_by_role("article").filter(has=page.get_by_role("link", name="other"))
    other.get_by_role("button", name="It happened").click(trial=True)
    assert [field.input_value() for field in other.locator("textarea").all()] == ["", ""]


@dataclass
class Ticket:
    number: int


def test_a_wrong_result_is_refused_or_corrected_past_a_pivot(trips, address, page):
    def issue() -> Ticket:
        raise ConnectionResetError

    def mail(ticket: Ticket) -> None:
        mailed.append(ticket)

    def go_on():
        with Orchestrator(trips.ledger) as worker:
            return worker.run(saga, run_id="trip", check=False).status

    saga = Saga("trip").step("ticket", issue, compensability="irreversible", approval=False, settle=0)
    saga, mailed = saga.step("mail", mail, compensability="irreversible", approval=False), []
    go_on()
    page.goto(address)
    for result, why in (("", "mail needs its result"), ('{"id": 7}', "lacks number")):
        page.get_by_label("Result").fill(result)
        page.get_by_role("button", name="It happened").click()
        expect(page.get_by_role("alert")).to_contain_text(why)
    page.get_by_label("Result").fill('{"number": "seven"}')
    page.get_by_role("button", name="It happened").click()
    expect(page.get_by_role("status")).to_contain_text("Recorded")
    assert (go_on(), mailed) == ("needs_attention", [])

    page.goto(address)
    page.get_by_role("link", name="Correct the result of ticket").click()
    page.locator("#results summary").click()
    page.locator("#results").get_by_label("Result as JSON").fill('{"number": 7}')
    page.get_by_role("button", name="Record this result").click()
    expect(page.get_by_role("status")).to_contain_text("corrected its result")
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_role("status")).to_contain_text("chose retry")
    assert (go_on(), mailed) == ("completed", [Ticket(7)])


def test_the_keyboard_is_enough_and_enter_in_a_note_decides_nothing(trips, address, page):
    trips.book("ticket")
    page.goto(address)
    for key in ("Tab", "Enter", "Tab", "Tab", "n", "Enter", "o", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    eventually(lambda: trips.signed("ticket"))
    assert trips.signed("ticket") == ["ticket: rejected by support (n\\no)"]


def test_every_page_fits_a_phone_and_works_without_scripts(trips, address, browser):
    long = "x" * 200
    trips.book("fee", long, city=long)
    trips.book("conflict", city=long)
    page = browser.new_page(viewport={"width": 320, "height": 640}, java_script_enabled=False)
    for path in ("runs", f"run?id={long}", "run?id=conflict", ""):
        page.goto(address + path)
        page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
        assert page.evaluate("document.documentElement.scrollWidth") <= 320, path
    page.get_by_role("button", name="Leave it").click()
    expect(page.get_by_role("status")).to_contain_text("support chose leave")
    assert trips.desk.report("conflict").status == "closed"


def test_the_same_form_on_another_origin_changes_nothing(trips, address, page, tmp_path):
    trips.book("fee")
    page.goto(address)
    (site := tmp_path / "site").mkdir()
    (site / "index.html").write_text(f'<base href="{address}">{page.locator("form").evaluate("f => f.outerHTML")}')
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{other.server_port}/")
            page.get_by_role("button", name="Approve").click()
            expect(page.locator("body")).to_contain_text("came from another site")
        finally:
            other.shutdown()
    assert trips.signed("fee") == []
