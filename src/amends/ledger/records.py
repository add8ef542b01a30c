"""Converts an event to the text that a ledger stores, and back.

A record's first line is the event without the user's values, and only that line is hashed into the chain. The values
follow on a second line with a salt that nobody can predict, and the first line holds that line's digest. So the values
can be erased while the chain still verifies, and what remains does not let anyone guess them.
"""

from collections.abc import Iterable
from hashlib import sha256
from typing import get_args

import msgspec
from msgspec.structs import replace

from amends.core import events as ev
from amends.ledger import format_1

_MARK = b'{"format":%d,' % ev.FORMAT_VERSION
_WITH_VALUES = _MARK + b'"values":"'
_DIGEST = slice(len(_WITH_VALUES), len(_WITH_VALUES) + 64)
_AFTER_SALT = len('["",') + 32

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(ev.AnyEvent).decode
_blanks: dict[type, dict[str, object]] = {
    kind: {
        field.name: {} if field.default is msgspec.NODEFAULT else field.default
        for field in msgspec.structs.fields(kind)
        if field.name in kind.VALUES
    }
    for kind in get_args(ev.AnyEvent)
}


class UnknownEvent(ValueError):
    """A record has a format, an event or a field that this release does not know."""


def encode(event: ev.Event, secret: bytes) -> tuple[bytes, bytes]:
    """Returns the line that is chained, and the line of values or nothing. The salt derives from `secret`."""
    values = {}
    for name in event.VALUES:
        if (value := getattr(event, name)) is not None:
            values[name] = value
    if not values:
        return _MARK + _encode(event)[1:], b""
    line = _encode((sha256(secret).hexdigest()[:32], values))
    rest = _encode(replace(event, **_blanks[type(event)]))
    return b'%b%b",%b' % (_WITH_VALUES, sha256(line).hexdigest().encode(), rest[1:]), line


def values_fit(chained: bytes, values: bytes) -> bool:
    """Whether a record has exactly the values whose digest is chained."""
    if not chained.startswith(_WITH_VALUES):
        return not values or _is_newer(chained)  # `decode` refuses a newer record, and says why.
    return chained[_DIGEST] == sha256(values).hexdigest().encode()


def _is_newer(chained: bytes) -> bool:
    return chained.startswith(b'{"format":') and not chained.startswith(_MARK)


def decode(bodies: Iterable[bytes]) -> list[ev.Event]:
    """Reads a run's records, in order. A run that began in format 1 may go on in this one."""
    events: list[ev.Event] = []
    try:
        for body in bodies:
            chained, _, values = body.partition(b"\n")
            if values and chained.startswith(_MARK):
                events.append(_decode(b"%b,%b" % (values[_AFTER_SALT:-2], chained[_DIGEST.stop + 2 :])))
            elif chained.startswith(_MARK):
                events.append(_decode(b"{" + chained[len(_MARK) :]))
            elif _is_newer(chained):
                raise UnknownEvent("it is in a newer format")
            else:
                events.append(format_1.upgrade(msgspec.json.decode(chained), events))
    except (msgspec.MsgspecError, KeyError, TypeError) as error:
        raise UnknownEvent(str(error)) from error
    return events
