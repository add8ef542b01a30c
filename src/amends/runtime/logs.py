"""Logs carry ids and states, never arguments, results or the text of a user's error."""

import logging
from functools import cache
from typing import Any

logger = logging.getLogger("amends")
logger.addHandler(logging.NullHandler())


@cache
def _structured() -> Any:
    import structlog  # on first use: it is slow to import, and most programs never enable these logs

    renderer = structlog.processors.KeyValueRenderer(key_order=["event", "run_id"], drop_missing=True)
    return structlog.wrap_logger(logger, [renderer], structlog.stdlib.BoundLogger).bind()


def log(level: int, event: str, **fields: object) -> None:
    if logger.isEnabledFor(level):
        _structured().log(level, event, **fields)
