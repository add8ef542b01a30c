import pytest

from support.ledgers import WITH_SERVERS

# Without servers, test_conformance.py reports one skip for all of these.
collect_ignore_glob = [] if WITH_SERVERS else ["test_postgres_*.py"]


@pytest.fixture
def runner():
    """A ledger is called in the same way under both runners."""
    return "sync"


@pytest.fixture
def ledger(server, schema):
    return server.url(schema=schema)
