"""The console on its own: on loopback, for whoever holds its random address."""

import secrets
import socket
from collections.abc import Callable
from contextlib import suppress

from amends import InvalidInput, Orchestrator
from amends.adapters import needs_extra

with needs_extra("console"):
    import uvicorn
    from starlette.requests import Request
    from starlette.responses import PlainTextResponse, Response
    from starlette.routing import Mount, Router

    from amends.console.app import console
    from amends.console.guard import is_token

_NO_TOKEN = "Open the whole address that `amends console` printed. It is a new one at each start."


def serve(orchestrator: Orchestrator, *, by: str, port: int, announce: Callable[[str], object]) -> None:
    """Serves until interrupted. `announce` gets the address once it takes connections."""
    # The token is in the path, because a browser would also hand a cookie to any other user's server on this host.
    token = secrets.token_urlsafe(24)
    refusal = PlainTextResponse(_NO_TOKEN, 403)

    def login(request: Request) -> str | Response:
        return by if is_token(request.path_params["token"], token) else refusal

    app = Router([Mount("/{token}", console(orchestrator, login=login))], default=refusal)
    config = uvicorn.Config(app, log_level="warning", access_log=False, proxy_headers=False, lifespan="off", ws="none")
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InvalidInput(f"port {port} cannot be used: {error.strerror}; choose another with --port") from None
    with listener, suppress(KeyboardInterrupt):
        announce(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/")
        uvicorn.Server(config).run([listener])
