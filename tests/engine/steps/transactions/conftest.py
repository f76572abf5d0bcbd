import traceback

import pytest

from idempotency import open_store
from tests.engine.steps.transactions.shop import Shop


@pytest.fixture(params=["postgres", "pgbouncer", "mariadb", "sqlite"])
def kind(request):
    return request.param


@pytest.fixture(params=["sync", "async"])
def is_async(request):
    return request.param == "async"


@pytest.fixture
async def shop(request, kind, is_async, tmp_path):
    url = f"sqlite:///{tmp_path}/shop.db" if kind == "sqlite" else request.getfixturevalue(f"{kind}_url")
    shop = Shop(kind, url, is_async)
    yield shop
    for error in shop.errors:  # pytest shows this if the test has failed.
        traceback.print_exception(error)
    await shop.aclose()


@pytest.fixture
async def store(redis_url):
    store = open_store(redis_url, timeout=10)
    yield store
    await store.aclose()


@pytest.fixture
def lose_records(shared_redis):
    return lambda: shared_redis.call("FLUSHALL")
