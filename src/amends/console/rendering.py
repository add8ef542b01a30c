"""Templates, and how values are put into them. Everything is escaped, and invisible characters are spelled out."""

import json
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from amends.adapters import printable, when
from amends.console.guard import keep_csrf_token
from amends.console.questions import is_question, undoing


def link(page: str, **query: object) -> str:
    """Builds a relative link. Ids go in the query, because a browser would read their slashes and dots as a path."""
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return f"{page}?{given}" if given else page


def _visible(value: object) -> object:
    """Spells out invisible characters. A right-to-left override, say, could make an account number read as another."""
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        return "\n".join(map(printable, value.replace("\r\n", "\n").split("\n")))
    return value


def _json(value: object) -> str:
    line = json.dumps(value, ensure_ascii=False)
    return line if len(line) <= 60 else json.dumps(value, ensure_ascii=False, indent=2)


def _duration(span: timedelta) -> str:
    seconds = span.total_seconds()
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{round(seconds / size, 1):g} {unit}"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"


_templates = Environment(
    loader=PackageLoader("amends.console"),
    autoescape=True,
    finalize=_visible,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(link=link, undoing=undoing, is_question=is_question)
_templates.filters.update(when=when, duration=_duration, json=_json)


def render(request: Request, template: str, code: int = 200, **values: Any) -> Response:
    scope = request.scope
    html = _templates.get_template(f"{template}.html").render(
        by=scope["amends.by"], csrf=scope["amends.csrf"], **values
    )
    response = HTMLResponse(html, code, {"cache-control": "no-store"})
    keep_csrf_token(request, response)
    return response
