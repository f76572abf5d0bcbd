"""What the middleware and the dependency must not touch."""

import pytest
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient

from idempotency import IdempotencyMiddleware, Policy
from idempotency.fastapi import Idempotent, extend_openapi


def shop():
    app, child = FastAPI(dependencies=[Depends(Idempotent(Policy(required=True)))]), FastAPI()
    app.runs = []
    app.post("/pay")(lambda: app.runs.append("pay"))
    app.api_route("/search", methods=["QUERY"], include_in_schema=False)(lambda: app.runs.append("search"))
    child.post("/refund")(lambda: None)
    app.mount("/v2", child)
    return app


@pytest.mark.parametrize("path", ["/openapi.json", "/v2/openapi.json"])
def test_schema_is_left_alone_on_request(path):
    client = TestClient(IdempotencyMiddleware(shop(), store="memory://", openapi=False))
    assert client.get(path).json() == TestClient(shop()).get(path).json()


def test_requests_are_protected_although_the_schema_is_left_alone():
    app = shop()
    app.add_middleware(IdempotencyMiddleware, store="memory://", openapi=False)
    for _ in range(2):
        TestClient(app).post("/pay", headers={"Idempotency-Key": "k"})
    assert app.runs == ["pay"]
    assert app.openapi() == shop().openapi()


def test_schema_can_still_be_extended_by_hand():
    app = shop()
    app.add_middleware(IdempotencyMiddleware, store="memory://", openapi=False)
    extend_openapi(app)
    assert "IdempotencyProblem" in app.openapi()["components"]["schemas"]


def test_openapi_option_must_be_a_boolean():
    with pytest.raises(TypeError, match="openapi"):
        IdempotencyMiddleware(shop(), store="memory://", openapi="no")


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "k"}])
def test_query_passes_as_a_safe_method(headers):
    app = shop()
    client = TestClient(IdempotencyMiddleware(app, store="memory://"), headers=headers)
    for _ in range(2):
        client.request("QUERY", "/search")
    assert app.runs == ["search", "search"]


def test_query_is_protected_where_the_owner_names_it():
    app = shop()
    client = TestClient(IdempotencyMiddleware(app, store="memory://", routes={"QUERY /search": Policy()}))
    for _ in range(2):
        client.request("QUERY", "/search", headers={"Idempotency-Key": "k"})
    assert app.runs == ["search"]


def test_schema_shows_a_patterns_policy_only_on_its_own_handler():
    app = FastAPI()
    app.post("/a/")(app.post("/a")(lambda: None))
    app.post("/b")(lambda: None)
    app.post("/b/")(lambda: None)
    routes = dict.fromkeys(("/a", "/b"), Policy(required=True))
    paths = (
        TestClient(IdempotencyMiddleware(app, store="memory://", routes=routes)).get("/openapi.json").json()["paths"]
    )
    assert {path for path, item in paths.items() if item["post"]["parameters"][0]["required"]} == {"/a", "/a/", "/b"}
