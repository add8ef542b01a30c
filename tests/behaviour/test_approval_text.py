"""The text of an approval names every argument, however long another is."""

from amends import Saga

LONG = "Invoice text. " * 300


def wire(memo: str, lines: list[dict], tags: list[int], to: str, amount: int) -> None: ...


def test_each_argument_is_cut_by_itself(app):
    lines = [{"text": LONG, "account": f"account-{number}"} for number in range(3)]
    given = {"memo": LONG, "lines": lines, "tags": list(range(1_000)), "to": "ACME\nLTD", "amount": 987654}
    report = app.play(Saga("s").step("wire", wire, compensability="irreversible"), given)

    for text in (str(report), str(app.approvals()[0])):
        assert '99, and 900 more], "to": "ACME\\nLTD", "amount": 987654}' in text
        for number in range(3):
            assert f'" and 3,700 more characters, "account": "account-{number}"' in text
        assert LONG not in text
