import pytest
from fastapi import APIRouter, Depends, FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.testclient import TestClient

from idempotency import Cases, IdempotencyMiddleware, Policy, open_store
from idempotency.fastapi import Idempotent
from tests.support.asgi import client_for
from tests.support.versions import release_of

KEY = {"Idempotency-Key": "k"}


def app_with_dependency():
    app = FastAPI(dependencies=[Depends(Idempotent(caller=lambda: "acme"))])
    app.runs = []
    app.api_route("/pay", methods=["POST", "PUT"])(lambda: app.runs.append(1))
    return app


def behind_a_function(app, path=None):
    async def hidden(scope, receive, send):
        await app({**scope, "path": path or scope["path"]}, receive, send)

    return hidden


@pytest.mark.parametrize("headers", [KEY, {}])
def test_dependency_without_the_middleware_fails_before_the_handler(headers):
    app = app_with_dependency()
    with pytest.raises(RuntimeError, match="needs the middleware"):
        TestClient(app).post("/pay", headers=headers)
    assert app.runs == []


@pytest.mark.parametrize("method", ["POST", "PUT"])
@pytest.mark.parametrize("headers", [KEY, {}])
def test_route_that_the_middleware_cannot_see_fails_before_the_handler(method, headers):
    app = app_with_dependency()
    client = TestClient(IdempotencyMiddleware(behind_a_function(app), store="memory://"))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="can't see this route"):
            client.request(method, "/pay", headers=headers)
    assert app.runs == []


async def test_path_rewritten_inside_fails_and_leaves_no_case():
    app, store = app_with_dependency(), open_store("memory://")
    app.add_middleware(behind_a_function, path="/pay")
    app.add_middleware(IdempotencyMiddleware, store=store)
    assert (await client_for(app).post("/old")).status_code == 500
    assert (app.runs, [case async for case in Cases(store).list()]) == ([], [])


@pytest.mark.parametrize("method", ["POST", "PUT"])
# Before 0.137, FastAPI copies a router's routes when it is included, and never serves one that is added later.
@pytest.mark.parametrize("place", ["app", "mount", *["router"] * (release_of("fastapi") >= (0, 137))])
def test_route_added_after_the_first_request_is_protected(method, place):
    app, router, child, runs = FastAPI(), APIRouter(), FastAPI(), []
    app.include_router(router, prefix="/router")
    app.mount("/mount", child)
    app.add_middleware(IdempotencyMiddleware, store="memory://")
    client = TestClient(app, headers=KEY, raise_server_exceptions=False)
    client.get("/")
    owner, path = {"app": (app, "/app/pay"), "router": (router, "/pay"), "mount": (child, "/pay")}[place]
    owner.add_api_route(path, lambda: runs.append(1), methods=[method], dependencies=[Depends(Idempotent())])

    # The first request may be what shows the middleware the new route. It then fails, and does not run unprotected.
    *_, last = (client.request(method, f"/{place}/pay") for _ in range(3))
    assert (last.headers["idempotent-replayed"], runs) == ("true", [1])


@pytest.mark.parametrize("arguments", [{"policy": {"required": True}}, {"caller": Depends(str)}])
def test_senseless_argument_is_named(arguments):
    with pytest.raises(TypeError, match=next(iter(arguments))):
        Idempotent(**arguments)


@pytest.mark.parametrize(("order", "warnings"), [("cors inside", 1), ("wrapped", 1), ("cors outside", 0)])
def test_cors_inside_is_warned_of_once(order, warnings, caplog):
    app = app_with_dependency()
    if order == "cors outside":
        app.add_middleware(IdempotencyMiddleware, store="memory://")
    app.add_middleware(CORSMiddleware)
    if order == "cors inside":
        app.add_middleware(IdempotencyMiddleware, store="memory://")
    client = TestClient(IdempotencyMiddleware(app, store="memory://") if order == "wrapped" else app, headers=KEY)
    assert [client.post("/pay").status_code for _ in range(2)] == [200, 200]
    assert caplog.text.count("CORSMiddleware is inside") == warnings


def test_patterns_that_match_nothing_are_warned_of_once(caplog):
    app, child = FastAPI(), FastAPI()
    app.post("/payments/{id}")(lambda id: None)
    child.post("/refunds")(lambda: None)
    app.mount("/v2", child)
    good = ["POST /payments/{number:int}", "/payments/special", "/v2/refunds", "/v2/{rest:path}"]
    bad = ["POST /payment/{id}", "PUT /payments/{id}", "/refunds", "/payments/{id}/"]
    app.add_middleware(IdempotencyMiddleware, store="memory://", routes=dict.fromkeys(good + bad, Policy()))
    for _ in range(2):
        TestClient(app).get("/")
    [message] = [each for each in caplog.messages if "match no route" in each]
    assert [pattern for pattern in good + bad if repr(pattern) in message] == bad
