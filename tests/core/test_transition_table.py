"""The table of an attempt's states, and the diagram that the manual draws from it."""

from pathlib import Path
from typing import get_args

from amends.core.attempts import NEWS_OF, TRANSITIONS, Attempt, News, State
from amends.core.events import Ending


def diagram():
    arrows = {}
    for (state, news), (after, _) in TRANSITIONS.items():
        if after != state:
            arrows.setdefault((state, after), []).append(news)
    lines = [f"{state} --> {after}: {', '.join(news)}" for (state, after), news in arrows.items()]
    return "\n    ".join(["stateDiagram-v2", "[*] --> running", *lines])


def test_the_manuals_diagram_is_the_table():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    assert f"```mermaid\n{diagram()}\n```" in page, f"docs/architecture.md should have:\n{diagram()}"


def after(state, news):
    attempt = Attempt(1, "key", "worker", 2, 0.0, 30.0, state=state)
    attempt.hear(news, 1.0)
    return attempt.state


def test_a_success_is_believed_however_late_it_comes():
    assert {after(state, "returned") for state in get_args(State)} == {"applied"}


def test_no_news_takes_back_an_effect_that_was_seen():
    assert {after("applied", news) for news in get_args(News)} == {"applied"}


def test_only_its_own_refusal_rules_out_an_attempt_that_is_still_running():
    for state in ("running", "overdue"):
        assert [news for news in get_args(News) if after(state, news) == "not_applied"] == ["refused"]


def test_every_ending_of_a_call_is_news_for_a_running_attempt():
    assert all(after("running", NEWS_OF[ending]) != "running" for ending in get_args(Ending))
