"""The console as an ASGI application."""

from collections.abc import Collection
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from amends import AmendsError, DefinitionError, Orchestrator
from amends.console.guard import LOOPBACK, Guard, Login
from amends.console.pages import Pages, problem


def console(orchestrator: Orchestrator, *, login: Login | None = None, hosts: Collection[str] = LOOPBACK) -> Starlette:
    """Returns the console, to mount in your own application.

    `login(request)`, sync or async, is asked about every request. It returns the name under which that person's
    decisions are recorded, None to refuse them, or a response such as a redirect to your sign-in page.
    `hosts` are the names under which browsers reach it.
    """
    if not isinstance(orchestrator, Orchestrator):
        raise DefinitionError(f"console: give it an Orchestrator, not a {type(orchestrator).__name__}")
    if not callable(login):
        raise DefinitionError(
            "console: whoever reaches it can approve calls, so it needs login=, a function from the request to the"
            " name of the person who may decide, or None. For your own use on this machine, run `amends console`"
        )
    names = [hosts] if isinstance(hosts, str) else list(hosts or ())
    if not names or not all(isinstance(name, str) and name.strip() and not {*name} & {*"/*"} for name in names):
        raise DefinitionError(f"console: hosts must be exact names such as 'ops.example.com', not {hosts!r}")
    pages = Pages(orchestrator)
    # Every page is at one level and every link is relative, so no prefix or proxy needs to be known.
    return Starlette(
        routes=[
            Route("/", pages.inbox),
            Route("/runs", pages.runs),
            Route("/run", pages.run),
            Route("/decide", pages.decide, methods=["POST"]),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        ],
        middleware=[Middleware(Guard, login, names)],
        exception_handlers={AmendsError: problem, HTTPException: problem},
    )
