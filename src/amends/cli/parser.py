"""Parsing a command line in which options come anywhere, and an id may look like one."""

import argparse
from typing import NoReturn

from amends.ledger.location import without_passwords
from amends.report.text import printable

_LITERAL = "\0"  # hides a leading dash from argparse; no real argument can hold it


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = without_passwords(message.replace(_LITERAL, ""))
        self.exit(2, f"amends: {printable(message)} (see {self.prog} --help)\n")

    def parse_command(self, words: list[str], literals: int) -> argparse.Namespace:
        """After `--` come that many plain words, and any more up to an option. So a pasted command can be added to."""
        if "--" in words:
            start = words.index("--")
            words = [*words[:start], *words[start + 1 :]]
            for at in range(start, len(words)):
                if at >= start + literals and words[at].partition("=")[0] in self._option_string_actions:
                    break
                words[at] = _LITERAL + words[at] if words[at].startswith("-") else words[at]
        found = self.parse_intermixed_args(words)
        for name in (action.dest for action in self._get_positional_actions()):
            value = getattr(found, name)
            if isinstance(value, list):
                setattr(found, name, [each.removeprefix(_LITERAL) for each in value])
            elif value is not None:
                setattr(found, name, value.removeprefix(_LITERAL))
        return found
