"""Printing: what amends says, and below it what the services themselves hold."""

from textwrap import indent

from amends import Report


def heading(text: str) -> None:
    print(f"{text}\n{'=' * len(text)}\n", flush=True)


def show(report: Report, services: object) -> None:
    print(f"{report}\n\nWhat the services hold:\n{indent(str(services), '  ')}\n", flush=True)
