"""The check on a framework's private names, for the few things that it offers no public way to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from amends.extras import MissingExtra


@contextmanager
def private_names(extra: str) -> Iterator[None]:
    """Wraps the code that imports or looks up private names.

    A version that lacks one is then refused at import, and not on the day that a paused run resumes.
    """
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise MissingExtra(
            f"amends[{extra}] does not support the installed version of its framework ({error})."
            f" To get one that it does, in a clone of amends, run pip install '.[{extra}]'"
        ) from error
