"""A wrong definition is refused before any effect, naming the step and the cause."""

import inspect
import socket
import time

import pytest
from pydantic import BaseModel

import amends
from amends import (
    AmendsError,
    Compensation,
    DefinitionError,
    InvalidInput,
    Saga,
    compensable,
)
from support.ledgers import in_memory


@pytest.fixture
def ledger():
    return amends.MemoryLedger()


def act(city: str = "Osaka") -> str:
    return city


def undo() -> None:
    pass


def needs_town(town: str) -> None:
    pass


def shadows(result: str = "") -> str:
    return result


def generator():
    yield


async def async_generator():
    yield


def connect() -> socket.socket:
    raise NotImplementedError


UNDO = {"compensate": undo}
WRONG = {
    "no compensability": (act, {}, "compensab"),
    "unknown compensability": (act, {"compensability": "maybe"}, "maybe"),
    "automatic with nothing to call": (act, {"compensability": "automatic"}, "compensate"),
    "mitigable with nothing to call": (act, {"compensability": "mitigable"}, "correct"),
    "compensating the irreversible": (act, UNDO | {"compensability": "irreversible"}, "irreversible"),
    "compensating a read": (act, UNDO | {"compensability": "read_only"}, "read_only"),
    "both compensate and correct": (act, UNDO | {"correct": undo}, "correct"),
    "unknown option": (act, UNDO | {"retries": 3}, "retries"),
    "not a function": ("act", UNDO, "act"),
    "generator": (generator, UNDO, "generator"),
    "async generator": (async_generator, UNDO, "generator"),
    "generator as compensation": (act, {"compensate": generator}, "generator"),
    "result that cannot be stored": (connect, UNDO, "record"),
    "unfilled parameter": (needs_town, UNDO, "town.*flight"),
    "unfilled compensation parameter": (act, {"compensate": needs_town}, "town.*city"),
    "unfilled hook parameter": (act, UNDO | {"lookup": needs_town}, "town.*city"),
    "result before there is one": (act, UNDO | {"snapshot": lambda result: 1}, "result"),
    "snapshot that is never taken": (act, {"compensate": lambda snapshot: None}, "snapshot"),
    "shadowed name": (shadows, {"compensate": lambda result: None}, "result"),
    "result of an unknown call": (
        act,
        {"compensate": lambda result: None, "on_unknown": "compensate"},
        "result",
    ),
    "unknown dependency": (act, UNDO | {"depends_on": ["train"]}, "train.*flight"),
    "own dependency": (act, UNDO | {"depends_on": ["hotel"]}, "flight"),
    "unknown unrecorded": (act, UNDO | {"unrecorded": ["client"]}, "client"),
    "unprovided": (needs_town, UNDO | {"unrecorded": ["town"]}, "town.*provide"),
    "undecorated alternative": (act, UNDO | {"alternatives": [act]}, "compensable"),
    "defer in a saga": (act, UNDO | {"defer": True}, "defer"),
    "negative timeout": (act, UNDO | {"timeout": -1}, "timeout"),
    "timeout in words": (act, UNDO | {"timeout": "soon"}, "timeout"),
    "negative settle": (act, UNDO | {"settle": -1}, "settle"),
    "no attempts": (act, UNDO | {"retry": 0}, "retry"),
    "fails_on a name": (act, UNDO | {"fails_on": "SoldOut"}, "fails_on"),
    "unknown on_failure": (act, UNDO | {"on_failure": "ignore"}, "on_failure"),
    "unknown on_unknown": (act, UNDO | {"on_unknown": "retry"}, "on_unknown"),
    "key that is no hook": (act, UNDO | {"idempotency_key": "fixed"}, "idempotency_key"),
}


@pytest.mark.parametrize(("run", "options", "names"), WRONG.values(), ids=WRONG)
def test_a_wrong_step_is_refused_before_the_first_effect(app, world, run, options, names):
    with pytest.raises(DefinitionError, match=f"(?s){names}") as caught:
        app.play(world.saga("flight").step("hotel", run, **options))

    assert "hotel" in str(caught.value)
    assert (world.calls, app.runs()) == ([], [])


@pytest.mark.parametrize(
    "define",
    [
        lambda: Saga(""),
        lambda: Saga("trip", deadline=-1),
        lambda: Saga("trip", input=dict),
        lambda: Saga("trip").step("", act, **UNDO),
        lambda: Saga("trip").step("a", act, **UNDO).step("a", act, **UNDO),
        lambda: Saga("trip").step("a", act, compensate=Compensation(undo, window=-1)),
        lambda: Saga("trip").step("a", act, compensate=Compensation(undo, cost=-1)),
        lambda: Saga("trip").step("a", act, compensate=Compensation(undo, priority=1)),
        lambda: Saga("trip").step("a", act, compensate=Compensation(undo, version="etag")),
        lambda: compensable(**UNDO)(generator),
        lambda: compensable()(act),
    ],
)
def test_a_wrong_definition_is_refused_where_it_is_written(define):
    with pytest.raises(DefinitionError):
        define()


@pytest.mark.parametrize(
    "options", [{"lease": 0}, {"approval_ttl": -1}, {"auto_approve_cost": "some"}, {"tools": [act]}]
)
def test_a_wrong_orchestrator_option_is_refused(boot, options):
    with pytest.raises(DefinitionError):
        boot(**options)


def test_a_step_that_could_never_be_compensated_needs_an_outright_pivot(app, world):
    ticket = {"compensability": "irreversible", "approval": False}
    with pytest.raises(DefinitionError, match="pivot=True"):
        world.saga("ticket hotel", ticket=ticket)

    app.play(world.saga("ticket hotel", ticket=ticket | {"pivot": True}))
    app.expect("completed", "+ticket +hotel")


@pytest.mark.parametrize("options", [{"lookup": needs_town}, {"args": dict}])
def test_a_wrong_tool_is_refused_before_its_first_effect(app, world, options):
    with pytest.raises(DefinitionError), app.scope():
        app.call(world.tool("hotel", **options))
    assert world.calls == []


def test_two_different_tools_cannot_be_registered_under_one_name(boot, world):
    other = compensable(name="hotel", **UNDO)(act)
    with pytest.raises(DefinitionError, match="hotel"):
        boot(tools=[world.tool("hotel"), other])


class Trip(BaseModel):
    item: str
    nights: int = 1


@pytest.mark.parametrize("given", [None, {}, {"item": 7}, {"item": "a", "nights": "many"}, "Osaka"])
def test_bad_input_is_refused_before_anything_is_recorded(app, world, given):
    with pytest.raises(InvalidInput):
        app.play(world.saga("flight", Saga("trip", input=Trip)), given)
    assert (world.calls, app.runs()) == ([], [])


def test_input_that_does_not_fit_a_later_step_is_refused_before_the_first(app, world):
    def hotel(nights: int) -> None:
        pass

    with pytest.raises(InvalidInput, match="nights"):
        app.play(world.saga("flight").step("hotel", hotel, **UNDO), {"nights": "many"})
    assert world.calls == []


def test_step_returns_a_new_saga(app, world):
    short = world.saga("flight")
    world.saga("hotel", short)

    assert list(app.play(short).steps) == ["flight"]


def test_sagas_that_extend_one_saga_do_not_see_each_others_steps():
    sagas = [Saga("trip")]
    for number in range(20):
        sagas.append(sagas[-1].step(f"s{number}", act, **UNDO))

    for length, saga in enumerate(sagas):
        branch = saga.step("own", act, **UNDO).step(f"s{length}", act, **UNDO)
        assert list(branch.tools) == [*(f"s{number}" for number in range(length)), "own", f"s{length}"]
        assert len(saga.tools) == length
    with pytest.raises(DefinitionError, match="already taken"):
        sagas[-1].step("s0", act, **UNDO)


def test_step_keywords_override_the_decorators_options(app, world):
    hotel = world.tool("hotel", approval=True, idempotency_key=lambda: "key-1")
    app.play(Saga("trip").step("stay", hotel, approval=False))

    app.expect("completed", "+hotel", succeeded="stay")
    assert world.keys() == ["key-1"]


def test_a_decorated_function_looks_like_the_original(runner):
    def plain(city: str, /, nights: int = 1, *, late: bool = False) -> str:
        """Book a hotel."""

    async def coroutine(city: str) -> str:
        """Book a hotel."""

    original = plain if runner == "sync" else coroutine
    tool = compensable(**UNDO)(original)

    assert inspect.isfunction(tool)
    assert inspect.iscoroutinefunction(tool) == (runner == "async")
    assert inspect.signature(tool) == inspect.signature(original)
    for attribute in ("__name__", "__doc__", "__annotations__"):
        assert getattr(tool, attribute) == getattr(original, attribute)


def test_every_error_is_an_amends_error():
    errors = [e for e in vars(amends).values() if isinstance(e, type) and issubclass(e, Exception)]
    assert DefinitionError in errors
    assert all(issubclass(error, AmendsError) for error in errors)


def test_none_does_not_switch_an_approval_off():
    with pytest.raises(DefinitionError, match="approval must be"):
        Saga("s").step("wire", lambda: None, compensability="irreversible", approval=None)


def test_a_version_that_the_result_lacks_is_refused():
    class Charge(BaseModel):
        amount: int

    def pay() -> Charge: ...

    with pytest.raises(DefinitionError, match="'etag'; its result has amount"):
        Saga("s").step("pay", pay, compensate=Compensation(lambda: None, reread=pay, version="etag"))


@in_memory
@pytest.mark.parametrize("option", [{"sagas": Saga("s")}, {"tools": len}, {"provide": len}, {"clock": time.time}])
def test_an_option_of_the_wrong_kind_is_named(boot, option):
    with pytest.raises(DefinitionError, match=next(iter(option))):
        boot(**option)


@in_memory
def test_an_argument_of_the_wrong_kind_is_named(app):
    with pytest.raises(InvalidInput, match="saga's name"):
        app.runs(saga=Saga("s"))
    with pytest.raises(DefinitionError, match="stop must be an event"):
        app.work(lambda: True)


@in_memory
@pytest.mark.parametrize("name", ["policy", "approver", "on_event", "on_attention"])
def test_an_observer_that_could_never_be_called_is_refused(boot, name):
    with pytest.raises(DefinitionError, match=f"'{name}' must take one argument"):
        boot(**{name: lambda: None})
