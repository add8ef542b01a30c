"""The moments at which Python runs a signal handler, as a profile function sees them."""


def can_take_a_signal(event: str, argument: object) -> bool:
    """Python runs a handler as a function begins, or as one written in C returns.

    Python 3.14 also runs one just after `with lock:` has taken the lock, and then never releases it, in any program
    (https://github.com/python/cpython/issues/148874). That moment is left out. Earlier versions do not report it.
    """
    return event == "call" or (event == "c_return" and getattr(argument, "__name__", "") != "__enter__")
