"""Deliveries that span an upgrade, with the first release running beside today's code on one Redis."""

import uuid

import httpx
import pytest

from tests.http.tools import replayed
from tests.support.released import serve_released  # noqa: F401
from tests.support.servers import Uvicorn

APP = "tests.http.routing.served:app"


@pytest.fixture(scope="module")
def workers(serve_released, shared_redis, tmp_path_factory):  # noqa: F811
    runs = tmp_path_factory.mktemp("upgrade") / "runs"
    env = {"STORE": shared_redis.url, "RUNS": str(runs)}
    with serve_released(APP, env=env) as old, Uvicorn(APP, env=env) as new:
        yield {"old": old.url, "new": new.url}, runs


@pytest.mark.parametrize(
    "deliveries",
    [
        ("old /hook", "new /hook"),
        ("old /api/hook", "new /api/hook"),
        ("new /hook", "old /hook"),
        ("new /api/hook", "old /api/hook"),
        ("old /hook", "new /api/hook"),
        ("old /api/hook", "new /hook"),
    ],
    ids=" then ".join,
)
def test_delivery_runs_once(workers, deliveries):
    (urls, runs), delivery = workers, uuid.uuid4().hex
    for worker, path in map(str.split, deliveries):
        response = httpx.post(urls[worker] + path, headers={"Delivery": delivery}, timeout=60, trust_env=False)
    assert replayed(response)
    assert runs.read_text().count(delivery) == 1
