"""A run is finished by the code that made it, and never by a namesake."""

from functools import partial

import pytest

from amends import RunMismatch, Saga, compensable
from support.app import RUN
from support.ledgers import in_memory, on_durable_ledgers
from support.processes import die

BOOKS = []


@pytest.fixture(autouse=True)
def _empty_books():
    BOOKS.clear()


def charge(user: str, amount: int = 5) -> None:
    BOOKS.append(f"+{user}")


def refund(user: str) -> None:
    BOOKS.append(f"-{user}")


class Account:
    def __init__(self, user):
        self._user, self.calls = user, 0

    def refund(self) -> None:
        refund(self._user)

    def charge(self) -> None:
        self.calls += 1
        charge(self._user)

    @compensable(compensate=refund, name="charge")
    def decorated(self) -> None:
        self.charge()


def closure(user):
    return compensable(name="charge", compensate=lambda: refund(user))(lambda: charge(user))


def closure_over_a_record(user):
    customer = {"id": user, "visits": len(BOOKS)}
    return compensable(name="charge", compensate=lambda: refund(customer["id"]))(lambda: charge(customer["id"]))


def pinned(user):
    return compensable(name="charge", compensate=partial(refund, user))(partial(charge, user))


def bound(user):
    account = Account(user)
    return compensable(name="charge", compensate=account.refund)(account.charge)


def method(user):
    return Account(user).decorated


def definitions(*tools):
    return {"tools": tools, "sagas": [Saga("s").step("charge", tool) for tool in tools]}


def make(app, way_in, tool, run_id=RUN):
    if way_in == "saga":
        app.run(Saga("s").step("charge", tool), run_id=run_id)
    else:
        with app.scope(run_id):
            app.call(tool)


per_request = pytest.mark.parametrize("build", [closure, closure_over_a_record, pinned, bound, method])
either_way = pytest.mark.parametrize("way_in", ["saga", "scope"])


@in_memory
@per_request
@either_way
@pytest.mark.parametrize("starter_lists", [[], ["bob"]], ids=["nothing listed", "a namesake listed"])
def test_a_namesake_never_serves_a_run_but_its_own_code_does(boot, build, way_in, starter_lists):
    make(app := boot(**definitions(*map(build, starter_lists))), way_in, build("ann"))
    app.undo(RUN, by="ops")

    (report,) = boot(**definitions(build("bob"))).recover()
    assert (report.status, BOOKS) == ("needs_attention", ["+ann"])
    assert "other code" in report.todo[0].text

    (report,) = boot(**definitions(build("ann"))).recover()
    assert (report.status, BOOKS) == ("compensated", ["+ann", "-ann"])


@in_memory
@per_request
@either_way
def test_an_orchestrator_finishes_the_runs_that_it_drove_with_their_own_code(boot, build, way_in):
    app = boot(**definitions(build("bob")))
    for user in ("ann", "cy"):
        make(app, way_in, build(user), user)
    for user in ("ann", "cy"):
        app.undo(user, by="ops")
        app.recover()

    assert BOOKS == ["+ann", "+cy", "-ann", "-cy"]


@on_durable_ledgers
def test_the_first_request_after_a_restart_does_not_recover_another_customers_run(boot, crash, clock):
    def killed():
        with (app := boot()).scope():
            app.call(closure("ann"))
            die()

    crash(killed)
    make(app := boot(), "scope", closure("bob"), "bobs")
    clock.advance(60)
    app.recover()

    assert (app.report(RUN).status, BOOKS) == ("needs_attention", ["+bob"])


@in_memory
@either_way
def test_an_object_that_looks_like_the_listed_one_is_still_another(boot, way_in):
    listed = definitions(method("ann"))
    make(app := boot(**listed), way_in, method("ann"))
    app.undo(RUN, by="ops")

    assert [report.status for report in boot(**listed).recover()] == ["needs_attention"]


@in_memory
def test_another_function_under_a_listed_name_is_other_code(boot):
    listed = Saga("s").step("charge", charge, compensate=refund)
    other = Saga("s").step("charge", charge, compensate=lambda: BOOKS.append("voided"))
    (app := boot(sagas=[listed])).run(other, {"user": "ann"}, run_id=RUN)
    app.undo(RUN, by="ops")

    boot(sagas=[listed]).recover()
    assert BOOKS == ["+ann"]
    boot(sagas=[other]).recover()
    assert BOOKS == ["+ann", "voided"]


@in_memory
@pytest.mark.parametrize("starter_lists_it", [False, True])
def test_a_saga_rebuilt_from_the_same_functions_goes_on_after_a_deploy_rewrites_them(boot, starter_lists_it):
    def build():
        return Saga("s").step("charge", charge, compensate=lambda user: refund(user))

    boot(sagas=[build()] if starter_lists_it else []).start(build(), {"user": "ann"}, run_id=RUN)
    rewritten = Saga("s").step("charge", lambda user: BOOKS.append(f"new {user}"), compensate=refund)
    (report,) = boot(sagas=[rewritten]).recover()

    assert (report.status, BOOKS) == ("completed", ["new ann"])


@in_memory
@either_way
def test_a_deploy_may_reconfigure_a_listed_definition(boot, way_in):
    tool = closure("old key")
    make(app := boot(**definitions(tool)), way_in, tool)
    app.undo(RUN, by="ops")
    boot(**definitions(closure("new key"))).recover()

    assert BOOKS == ["+old key", "-new key"]


@in_memory
def test_run_uses_the_saga_that_it_is_given(boot):
    boot().start(Saga("s").step("charge", closure("ann")), run_id=RUN)
    report = boot(**definitions(closure("bob"))).run(Saga("s").step("charge", closure("ann")), run_id=RUN)

    assert (report.status, BOOKS) == ("completed", ["+ann"])


@in_memory
@pytest.mark.parametrize(
    ("brings_it", "status", "books"), [(True, "compensated", ["+ann", "-ann"]), (False, "needs_attention", ["+ann"])]
)
def test_a_scope_that_is_entered_again_uses_only_the_tools_that_it_is_given(boot, brings_it, status, books):
    with (app := boot()).scope() as scope:
        app.call(closure("ann"))
        scope.suspend()
    with (app := boot(tools=[closure("bob")])).scope(replay=True) as scope:
        if brings_it:
            app.call(closure("ann"))
        scope.abort()

    assert (scope.report.status, BOOKS) == (status, books)


@in_memory
def test_a_saga_built_for_each_request_serves_only_its_own_run(app):
    def saga_for(user):
        return Saga("s").step("pay", lambda: made.append(f"+{user}"), compensate=lambda: made.append(f"-{user}"))

    made = []
    for user in ("a", "b", "c"):
        app.start(saga_for(user), run_id=user)
    app.recover()
    app.undo("b", by="ops")
    app.recover()
    assert sorted(made) == ["+a", "+b", "+c", "-b"]


@in_memory
@pytest.mark.parametrize("undone", ["a", "b", "c"])
def test_a_tool_built_for_each_request_undoes_only_its_own_run(app, undone):
    def tool_for(user):
        return compensable(name="pay", compensate=lambda: refunded.append(user))(lambda: None)

    refunded = []
    for user in ("a", "b", "c"):
        with app.scope(user):
            app.call(tool_for(user))
    app.undo(undone, by="ops")
    app.recover()
    assert refunded == [undone]


@in_memory
@per_request
def test_run_refuses_another_customers_saga(boot, build):
    boot().start(Saga("s").step("charge", build("ann")), run_id=RUN)
    with pytest.raises(RunMismatch, match="other text or ids"):
        boot().run(Saga("s").step("charge", build("bob")), run_id=RUN)
    boot().run(Saga("s").step("charge", build("ann")), run_id=RUN)

    assert BOOKS == ["+ann"]


@in_memory
@per_request
def test_a_scope_refuses_another_customers_tool(app, build):
    with app.scope() as scope:
        app.call(build("ann"))
        scope.suspend()
    with pytest.raises(RunMismatch, match="other text or ids"), app.scope(replay=True):
        app.call(build("bob"))

    assert BOOKS == ["+ann", "-ann"]


@in_memory
def test_a_tool_rebuilt_around_a_store_that_has_grown_is_the_same(app):
    def build():
        return compensable(name="book", compensate=lambda: rooms.clear())(lambda: rooms.update(second="ann"))

    rooms = {"first": "cy"}
    for _ in range(2):
        with app.scope(replay=True) as scope:
            app.call(build())
            scope.suspend()

    assert scope.report.succeeded == ["book"]


@in_memory
@pytest.mark.parametrize(("library", "kind"), [("httpx", "Client"), ("requests", "Session")])
def test_a_token_in_a_captured_clients_headers_tells_customers_apart(boot, library, kind):
    def build(token):
        client = getattr(pytest.importorskip(library, reason=f"this needs {library}"), kind)()
        client.headers["Authorization"] = token
        return compensable(name="charge", compensate=lambda: refund(client.headers["Authorization"]))(lambda: None)

    make(app := boot(), "scope", build("ann"))
    app.undo(RUN, by="ops")
    for token in ("house", "ann"):
        boot(tools=[build(token)]).recover()

    assert BOOKS == ["-ann"]
