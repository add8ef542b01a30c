"""The library's logs, which carry ids and states, and never arguments, results or the text of a user's error."""

import logging
from collections.abc import MutableMapping
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from structlog.stdlib import BoundLogger

logger = logging.getLogger("amends")
logger.addHandler(logging.NullHandler())


@cache
def _unbound() -> "BoundLogger":
    import structlog  # It is slow to import, and most programs never log anything here.

    render = structlog.processors.KeyValueRenderer(key_order=["event", "run_id"], drop_missing=True)

    def to_record(wrapped: object, level: str, fields: MutableMapping[str, Any]) -> dict[str, Any]:
        """Gives a handler both the line of text and, as the record's attribute `amends`, its fields."""
        exc_info = fields.pop("exc_info", None)
        return {"msg": render(wrapped, level, dict(fields)), "extra": {"amends": fields}, "exc_info": exc_info}

    return structlog.stdlib.BoundLogger(logger, [structlog.stdlib.filter_by_level, to_record], {})


def get_logger(**context: object) -> "BoundLogger":
    """Returns a logger that adds `context`, such as a run's id, to each line. It ignores structlog's global setup."""
    return _unbound().bind(**context)


def log(level: int, event: str, **fields: object) -> None:
    """Logs from a busy path, where nothing may be spent on a line that nobody reads."""
    if logger.isEnabledFor(level):
        _unbound().log(level, event, **fields)
