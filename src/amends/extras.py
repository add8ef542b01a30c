"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from amends.errors import AmendsError


class MissingExtra(AmendsError, ImportError):
    """Says how to install what is missing."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports that an extra provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        command = f"pip install '.[{extra}]'"
        message = f"{error.name} is not installed. It comes with amends[{extra}]: in a clone of amends, run {command}"
        raise MissingExtra(message, name=error.name) from error
