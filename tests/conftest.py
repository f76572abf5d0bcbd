import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

from idempotency import open_store
from tests.support.databases import MariaDBServer, PgBouncer, PostgresServer
from tests.support.servers import RedisServer

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"A skipped test fails in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_url(shared_redis):
    """An empty Redis."""
    shared_redis.call("FLUSHALL")
    return shared_redis.url


@pytest.fixture
def own_redis(tmp_path):
    """A Redis that the test may freeze, kill, restart or reconfigure."""
    with RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always") as server:
        yield server


@pytest.fixture(scope="session")
def shared_postgres():
    with PostgresServer("fsync=off") as server:
        yield server


@pytest.fixture
def postgres_url(shared_postgres):
    """An empty PostgreSQL database."""
    shared_postgres.empty()
    return shared_postgres.url


@pytest.fixture
def own_postgres():
    """A PostgreSQL server that the test may freeze, kill, restart or reconfigure."""
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def shared_pgbouncer(shared_postgres):
    with PgBouncer(shared_postgres) as server:
        yield server


@pytest.fixture
def pgbouncer_url(shared_pgbouncer, postgres_url):
    """The database of `postgres_url`, reached through PgBouncer in transaction mode."""
    return shared_pgbouncer.url


@pytest.fixture(scope="session")
def shared_mariadb():
    with MariaDBServer() as server:
        yield server


@pytest.fixture
def mariadb_url(shared_mariadb):
    """An empty MariaDB database. The URL starts with `mysql://`, and names no driver."""
    shared_mariadb.empty()
    return shared_mariadb.url


@pytest.fixture(params=["memory", "sqlite", "redis"])
def store_url(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("redis_url")
    return "memory://" if request.param == "memory" else f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
async def store(store_url):
    # The long timeout keeps a busy machine from looking like an outage.
    store = open_store(store_url, prefix=f"test-{uuid.uuid4().hex[:8]}", timeout=10)
    yield store
    await store.aclose()
