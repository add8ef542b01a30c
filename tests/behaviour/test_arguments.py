"""Arguments go by name; clients are provided, never stored."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from pydantic import BaseModel, SecretStr

from amends import (
    AmendsError,
    KeyReused,
    MemoryLedger,
    NoActiveRun,
    Orchestrator,
    Saga,
    SagaFailed,
    compensable,
    current,
)
from support.app import RUN
from support.ledgers import in_memory
from support.steps import READ
from support.world import BUSY, LOST_REPLY, REFUSED


class Trip(BaseModel):
    city: str
    day: date


@in_memory
@pytest.mark.parametrize("model", [None, Trip])
def test_a_parameter_is_an_earlier_result_else_an_input_field_else_its_default(app, model):
    def city(city: str) -> str:
        return city.upper()

    def book(city: str, /, day: date, *, nights: int = 2) -> str:
        return f"{city} {day:%d %B} {nights}"

    saga = Saga("trip", input=model).step("city", city, **READ).step("book", book, **READ)
    report = app.play(saga, {"city": "Osaka", "day": "2027-03-01"})

    assert report.steps["book"].result == "OSAKA 01 March 2"


@in_memory
def test_args_builds_the_arguments_and_makes_a_dependency(app, world):
    hotel = {"args": lambda flight, city: {"item": f"{city} after {flight}"}}
    world.script("hotel", LOST_REPLY)
    saga = world.saga("flight").step("hotel", world.tool("hotel"), **hotel)
    app.play(saga, {"city": "Osaka"})

    report = app.expect("needs_attention", "+flight +hotel", unresolved="flight hotel")
    assert report.steps["hotel"].arguments == {"item": "Osaka after flight-1"}


@in_memory
@pytest.mark.parametrize("args", [lambda: 1 / 0, lambda: {"item": 7}, lambda: {"town": ""}, list])
def test_arguments_that_go_wrong_mid_run_fail_the_step_before_its_call(app, world, args):
    app.play(world.saga("flight").step("hotel", world.tool("hotel"), args=lambda: args()))

    app.expect("compensated", "+flight -flight", failed="hotel")


@in_memory
def test_a_hook_gets_what_it_names(app, world):
    seen = []

    def cancel(report, snapshot, item, result) -> None:
        seen.append((item, result, snapshot, report.steps["hotel"].status))

    flight = {"compensate": cancel, "snapshot": lambda item: f"before {item}"}
    world.script("hotel", REFUSED)
    app.play(world.saga("flight hotel", flight=flight), {"item": "Osaka"})

    assert seen == [("Osaka", "flight-1", "before Osaka", "failed")]


@in_memory
def test_current_describes_the_call(app, world):
    seen = []
    world.script("hotel", BUSY)
    saga = world.saga("hotel", hotel={"check": lambda: seen.append(current())})
    app.play(saga, context={"tenant": "acme"})

    assert [(c.run_id, c.step, c.key, c.attempt, c.context) for c in seen] == [
        (RUN, "hotel", world.keys()[0], attempt, {"tenant": "acme"}) for attempt in (1, 2)
    ]
    with pytest.raises(NoActiveRun):
        current()


def test_default_keys_are_uuids_that_differ_even_when_a_run_id_is_used_elsewhere(world):
    world.always("hotel", REFUSED)
    for _ in range(2):
        with Orchestrator(MemoryLedger()) as orchestrator:
            orchestrator.run(world.saga("flight hotel"), run_id=RUN, check=False)

    keys = world.keys()
    assert [str(uuid.UUID(key)) for key in keys] == keys
    assert len(set(keys)) == 6


@pytest.mark.parametrize("first", ["succeeded", "unknown", "compensated", "failed"])
def test_a_custom_key_is_refused_if_it_may_have_had_an_effect(app, world, first):
    saga = world.saga("pay hotel", pay={"idempotency_key": lambda item: f"order-{item}"})
    if first != "succeeded":
        name = "hotel" if first == "compensated" else "pay"
        world.script(name, LOST_REPLY if first == "unknown" else REFUSED)
    app.play(saga, {"item": "7"}, run_id="earlier")

    if first == "failed":
        assert app.run(saga, {"item": "7"}).status == "completed"
    else:
        with pytest.raises(SagaFailed) as caught:
            app.run(saga, {"item": "7"})
        assert isinstance(caught.value.__cause__, KeyReused)
    assert world.effects.count("+pay") == 1
    assert set(world.keys("pay")) == {"order-7"}


def test_a_custom_key_is_refused_in_another_scope_but_free_for_another_tool(app, world):
    pay, mail = (world.tool(name, idempotency_key=lambda: "order-7") for name in ("pay", "mail"))
    with app.scope("earlier"):
        app.call(pay)
    with app.scope(atomic=False):
        assert isinstance(app.attempt(pay), KeyReused)
        app.call(mail)

    assert world.effects == "+pay +mail"


@in_memory
@pytest.mark.parametrize("key", [None, "", 7], ids=repr)
def test_a_custom_key_must_be_a_string(app, world, key):
    app.play(world.saga("pay", pay={"idempotency_key": lambda: key}))

    app.expect("compensated", "", failed="pay")


class Client:
    """Not something that can be stored."""

    def __init__(self, tenant="acme"):
        self.tenant, self.rooms = tenant, []

    def release(self, result: str) -> None:
        self.rooms.remove(result)

    @compensable(compensate=release)
    def reserve(self, room: str) -> str:
        self.rooms.append(room)
        return room


def test_a_worker_rebuilds_a_tenants_client_from_the_context(boot):
    clients = {name: Client(name) for name in ("acme", "zenith")}
    provide = {"client": lambda context: clients[context["tenant"]]}

    def book(client: Client, room: str) -> None:
        client.rooms.append(room)

    def cancel(client: Client, room: str) -> None:
        client.rooms.remove(room)

    saga = Saga("s").step("book", book, compensate=cancel, unrecorded=["client"])
    report = boot(provide=provide).play(saga, {"room": "4"}, context={"tenant": "zenith"})
    assert report.steps["book"].arguments == {"room": "4"}
    assert (clients["acme"].rooms, clients["zenith"].rooms) == ([], ["4"])

    (worker := boot(sagas=[saga], provide=provide)).undo(RUN, by="ops")
    worker.recover()
    assert (worker.report(RUN).status, clients["zenith"].rooms) == ("compensated", [])


def test_a_provider_that_fails_makes_no_step_unknown(boot, world):
    saga = world.saga("flight hotel", hotel={"unrecorded": ["item"]})
    report = boot(provide={"item": lambda context: 1 / 0}).play(saga)

    assert "hotel" not in world.calls
    assert report.steps["hotel"].status != "unknown"


@pytest.mark.parametrize("way_in", ["saga", "scope"])
def test_a_method_is_compensated_on_its_own_object(app, world, way_in):
    client = Client()
    if way_in == "saga":
        world.script("hotel", REFUSED)
        app.play(world.saga("hotel", Saga("s").step("reserve", client.reserve)), {"room": "4"})
    else:
        with app.scope() as scope:
            app.call(client.reserve, "4")
            assert client.rooms == ["4"]
            scope.abort("no")

    report = app.expect("compensated", "", compensated="reserve")
    assert (client.rooms, report.steps["reserve"].arguments) == ([], {"room": "4"})


@pytest.mark.parametrize("self_from", ["tools", "provide"])
def test_a_method_is_compensated_after_a_restart(boot, self_from):
    client = Client()
    with (app := boot()).scope():
        app.call(client.reserve, "4")
    if self_from == "tools":
        worker = boot(tools=[client.reserve])
    else:
        worker = boot(tools=[Client.reserve], provide={"self": lambda context: client})
    worker.undo(RUN, by="ops")
    worker.recover()

    assert (worker.report(RUN).status, client.rooms) == ("compensated", [])


@in_memory
def test_one_run_uses_one_self_for_a_tool(app):
    one, other = Client(), Client()
    with app.scope(atomic=False):
        app.call(one.reserve, "4")
        with pytest.raises(AmendsError, match="self"):
            app.call(other.reserve, "5")
    assert other.rooms == []


@in_memory
def test_each_run_is_compensated_on_the_object_that_it_used(app):
    one, other = Client(), Client()
    with app.scope("one") as scope:
        app.call(one.reserve, "4")

        def second_tenant():
            with app.orchestrator.scope("other"):
                other.reserve("4")

        with ThreadPoolExecutor() as pool:
            pool.submit(second_tenant).result()
        scope.abort("no")

    assert (one.rooms, other.rooms) == ([], ["4"])


def test_a_secret_argument_is_passed_on_but_never_stored(app):
    seen = []

    @compensable(compensate=lambda: None)
    def log_in(user: str, password: SecretStr) -> None:
        seen.append(password.get_secret_value())

    with app.scope():
        app.call(log_in, "ops", SecretStr("hunter2"))

    assert (seen, app.step("log_in").arguments) == (["hunter2"], {"user": "ops"})
    assert "hunter2" not in repr(app.history(RUN))


def test_a_compensations_key_is_its_own_and_follows_from_a_custom_key(world):
    world.always("hotel", REFUSED)
    for _ in range(2):
        with Orchestrator(MemoryLedger()) as orchestrator:
            orchestrator.run(world.saga("pay hotel", pay={"idempotency_key": lambda: "order-7"}), check=False)

    first, second = world.keys("undo pay")
    assert first == second != "order-7"


def test_of_runs_that_race_for_one_custom_key_one_has_the_effect(boot, world):
    saga = world.saga("pay", pay={"idempotency_key": lambda: "order-7"})
    with ThreadPoolExecutor(8) as pool:
        reports = list(pool.map(lambda app: app.run(saga, check=False), [boot(), boot()] * 4))

    assert sorted(report.status for report in reports) == ["compensated"] * 7 + ["completed"]
    assert world.calls == ["pay"]
