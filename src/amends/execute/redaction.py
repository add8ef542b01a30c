"""Taking secrets out of error text, before it is stored or shown."""

import json
import re
from collections.abc import Iterable

MASK = "***"
_SHORTEST_PART = 8  # Text of this length is masked even in the middle of a word.
_LONGEST_ENCODED = 2_000  # Longer text is looked for only as it is and as `repr` writes it.

_PASSWORD = re.compile(r"(://[^\s:/@\[]*:)(?!\d+(?:[/?#\s'\",)]|$))\S{0,1000}@")
_TOKEN_AS_USER = re.compile(r"(https?://)[^\s:/?#@]+(?=:?@)", re.IGNORECASE)
_WORD = re.compile(r'[^\s"<>]+')


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Masks these secrets, however they are escaped, and each URL's password and query values."""
    patterns = [_pattern(secret) for secret in sorted(secrets, key=len, reverse=True) if len(secret) <= len(text)]
    if patterns:
        text = re.sub("|".join(patterns), MASK, text)
    if "@" in text:
        text = _PASSWORD.sub(rf"\1{MASK}@", _TOKEN_AS_USER.sub(rf"\1{MASK}", text))
    return _WORD.sub(_without_query_values, text) if "?" in text else text


def _without_query_values(word: re.Match[str]) -> str:
    address, _, rest = word[0].partition("?")
    query = rest.rstrip("')]},.;:\\")  # That punctuation belongs to the sentence.
    if not query or "/" not in address:
        return word[0]
    pairs = (pair.partition("=") for pair in query.split("&"))
    masked = "&".join(f"{name}={MASK}" if value.strip("=") else MASK for name, _, value in pairs)
    return f"{address}?{masked}{rest[len(query) :]}"


def _pattern(secret: str) -> str:
    if len(secret) > _LONGEST_ENCODED:
        return f"{re.escape(secret)}|{re.escape(repr(secret)[1:-1])}"
    pattern = "".join(map(_spellings, secret))
    # A short secret is masked only as a whole word, or the gaps in other words would give it away.
    return pattern if len(secret) >= _SHORTEST_PART else rf"(?:(?<![^\W_])|(?<=%[0-9A-F]{{2}})){pattern}(?![^\W_])"


def _spellings(character: str) -> str:
    """Returns a pattern for every way to write a character, since clients differ in which ones they encode."""
    if character.isascii() and character.isalnum():
        return character
    data = character.encode(errors="backslashreplace")
    percent = "".join(f"%{byte:02X}" for byte in data)
    ways = {character, percent, percent.lower(), repr(data)[2:-1], ascii(character)[1:-1], json.dumps(character)[1:-1]}
    ways |= {" ": {"+"}, "'": {"\\'"}, "/": {"\\/"}}.get(character, set())
    return f"(?:{'|'.join(map(re.escape, sorted(ways, key=len, reverse=True)))})"
