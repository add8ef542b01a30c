"""Reading pages and pressing their buttons without a browser, and the console as a process."""

import asyncio
import signal
import subprocess
import sys
from contextlib import contextmanager
from html.parser import HTMLParser

import httpx
import pytest

for _module in ("starlette", "jinja2", "uvicorn"):
    pytest.importorskip(_module, reason="the console needs its extra: pip install '.[console]'")

from starlette.applications import Starlette  # noqa: E402
from starlette.routing import Mount  # noqa: E402

from amends.console import console  # noqa: E402

COMMAND = [sys.executable, "-m", "amends", "console"]


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.response, self.status = response, response.status_code
        self.tags, self.links, self.forms, self._words = set(), [], [], []
        self.feed(response.text)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.add(tag)
        self._words.append(" " if tag in ("dd", "dt", "td", "th") else "")
        if address := attrs.get("href") or attrs.get("src"):
            self.links.append((attrs.get("rel"), self.response.url.join(address)))
        if tag == "form":
            self.forms.append({"url": self.response.url.join(attrs["action"]), "fields": {}, "decisions": []})
        elif tag == "input" and attrs.get("type") == "hidden":
            self.forms[-1]["fields"][attrs["name"]] = attrs["value"]
        elif tag == "button" and "name" in attrs:
            self.forms[-1]["decisions"].append(attrs["value"])

    def handle_data(self, data):
        self._words.append(data)

    @property
    def decisions(self):
        return [decision for form in self.forms for decision in form["decisions"]]

    @property
    def runs(self):
        return [url.params["id"] for _, url in self.links if url.path.endswith("/run")]

    @property
    def older(self):
        return [url for rel, url in self.links if rel == "next"]

    def submission(self, decision, **fields):
        """The address and the fields that the first such button sends."""
        form = next(form for form in self.forms if decision in form["decisions"])
        return form["url"], {**form["fields"], "decision": decision, **fields}


class Visitor:
    """Keeps its cookies. The console is mounted under /ops in an application of its user's."""

    def __init__(self, orchestrator, base="http://localhost/ops/", **options):
        app = Starlette(routes=[Mount("/ops", console(orchestrator, **{"login": lambda _: "support", **options}))])
        self.client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=base, follow_redirects=True)

    def open(self, url="", **query):
        return Page(asyncio.run(self.client.get(url, params=query or None)))

    def send(self, url, fields, method="POST", headers=None):
        return Page(asyncio.run(self.client.request(method, url, data=fields, headers=headers)))

    def press(self, page, decision, **fields):
        return self.send(*page.submission(decision, **fields))


@contextmanager
def served(ledger, *options):
    """Runs `amends console`, and yields its address and its process."""
    command = [*COMMAND, "--ledger", str(ledger), "--by", "support", *options]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
    ) as process:
        try:
            address = process.stdout.readline().strip()
            assert address, process.stderr.read()
            yield address, process
        finally:
            process.kill()
