"""A stored value finds its class again in another process or release, and imports nothing."""

import subprocess
import sys
from decimal import Decimal

import pytest

from amends.values.codec import Unstorable, codec_for, untyped
from support.models import Contact, Seat, WorkContact


@pytest.mark.parametrize(
    ("annotation", "value", "written"),
    [
        (bytes, b"\xff\xfe", "__4="),
        (dict[int, Decimal], {1: Decimal("0.10")}, {"1": "0.10"}),
        (Contact, Contact(email="a", phone=None), {"email": "a", "phone": None}),
        (set[int], {8, 0}, [0, 8]),
    ],
    ids=repr,
)
def test_a_value_of_format_1_loads_by_its_annotation_and_equals_its_tagged_form(annotation, value, written):
    codec = codec_for(annotation)

    assert codec.load(written) == value
    assert untyped().load(written) == written
    assert codec.matches(written, codec.store(value), format=1)
    assert untyped().matches(written, untyped().store(value), format=1)


def renamed(stored, name):
    return {**stored, "class": name}


def test_an_annotation_supplies_a_renamed_class_but_never_a_base_class():
    contact = codec_for(Contact).load(renamed(untyped().store(Contact(email="a")), "shop:Address"))
    assert (type(contact), contact.model_fields_set) == (Contact, {"email"})

    with pytest.raises(Unstorable, match=r"shop\.Office, is not loaded"):
        codec_for(Contact).load(renamed(untyped().store(WorkContact()), "shop:Office"))
    with pytest.raises(Unstorable, match=r"shop\.Address, is not loaded"):
        codec_for(list).load([renamed(untyped().store(Contact()), "shop:Address")])


@pytest.mark.parametrize("name", ["this:Seat2", "subprocess:Popen"])
def test_a_stored_name_imports_nothing_and_finds_only_a_class_of_its_kind(name):
    with pytest.raises(Unstorable, match="is not loaded"):
        untyped().load(renamed(untyped().store(Seat(1, Decimal(2))), name))
    assert "this" not in sys.modules


SHOP = """
import dataclasses
from amends import Orchestrator, Saga

@dataclasses.dataclass
class Ticket:
    seats: set

def build():
    @dataclasses.dataclass
    class Receipt:
        ticket: Ticket

    cancel = lambda result: print(type(result) is Receipt, result.ticket == Ticket({7}))
    return Saga("s").step("book", lambda: Receipt(Ticket({7})), compensate=cancel)

saga = build()
orchestrator = Orchestrator("ledger.db", sagas=[saga])
if __name__ == "__main__":
    orchestrator.run(saga, run_id="r")
"""


def test_a_worker_finds_the_classes_of_a_script_that_it_imports(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    worker = "from shop import orchestrator as o; o.undo('r', by='ops'); o.recover()"
    subprocess.run([sys.executable, "shop.py"], cwd=tmp_path, check=True)

    assert subprocess.check_output([sys.executable, "-c", worker], cwd=tmp_path, text=True).split() == ["True"] * 2
