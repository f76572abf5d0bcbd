"""A middleware inside ours changes the request, and so the handler that it reaches."""

import pytest
from fastapi import Depends, FastAPI

from idempotency import IdempotencyMiddleware, Policy, open_store
from idempotency.fastapi import Idempotent
from tests.http.tools import code, open_cases, passthrough, replayed

KEY = {"Idempotency-Key": "k"}
WEBHOOK = Policy(key=lambda request: request.headers.get("delivery"))


def rewriting(app, in_place=False, **changes):
    async def rewrite(scope, receive, send):
        scope = scope if in_place else dict(scope)
        scope.update(changes)
        await app(scope, receive, send)

    return rewrite


def shop(runs, **changes):
    app = FastAPI()
    app.post("/pay", dependencies=[Depends(Idempotent(caller=lambda: "acme"))])(lambda: runs.append("pay"))
    app.put("/pay")(lambda: runs.append("put"))
    app.post("/plain")(lambda: runs.append("plain"))
    app.add_middleware(rewriting, **changes)
    return app


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("changes", [{"path": "/plain"}, {"path": "/plain", "in_place": True}, {"method": "PUT"}])
async def test_request_led_away_from_the_dependency_is_refused_before_the_handler(post, runs, changes, wrapped):
    app, store = shop(runs, **changes), open_store("memory://")
    if wrapped:
        app = IdempotencyMiddleware(app, store=store)
    else:
        app.add_middleware(IdempotencyMiddleware, store=store)
    with pytest.raises(RuntimeError, match="rewrites"):
        await post(app, "/pay", headers=KEY)
    assert runs == []
    assert await open_cases(store) == []


@pytest.mark.parametrize("path", ["/v1/plain", "/plain"])
async def test_rewrite_inside_a_mounted_app_is_seen_too(post, runs, path):
    app = FastAPI()
    app.mount("/v1", shop(runs, path=path))
    app.add_middleware(IdempotencyMiddleware, store="memory://")
    with pytest.raises(RuntimeError, match="rewrites"):
        await post(app, "/v1/pay", headers=KEY)
    assert runs == []


async def test_rewritten_host_is_seen_too(post, runs):
    app, other = FastAPI(), FastAPI()
    other.post("/pay")(lambda: runs.append("other"))
    app.host("api.test", shop(runs))
    app.host("other.test", other)
    app.add_middleware(rewriting, headers=[(b"host", b"other.test")])
    app.add_middleware(IdempotencyMiddleware, store="memory://")
    with pytest.raises(RuntimeError, match="rewrites"):
        await post(app, "/pay", headers=KEY)
    assert runs == []


async def test_request_that_needs_no_claim_may_be_led_away(post, runs):
    await post(IdempotencyMiddleware(shop(runs, path="/plain"), store="memory://"), "/pay")
    assert runs == ["plain"]


async def test_rewrite_to_no_route_is_not_found(post, runs):
    app = IdempotencyMiddleware(shop(runs, path="/nowhere"), store="memory://")
    assert (await post(app, "/pay", headers=KEY)).status_code == 404


async def test_rewrite_that_keeps_the_route_is_claimed(post, runs):
    app = IdempotencyMiddleware(shop(runs, path="/api/pay", root_path="/api"), store="memory://")
    await post(app, "/pay", headers=KEY)
    assert replayed(await post(app, "/pay", headers=KEY))
    assert runs == ["pay"]


@pytest.mark.parametrize("mount", ["", "/v1"])
async def test_delivery_led_to_a_webhook_route_is_claimed_there(post, runs, mount):
    app = inner = shop(runs, path=f"{mount}/plain")
    passthrough(inner)
    if mount:
        app = FastAPI()
        app.mount(mount, inner)
    app.add_middleware(IdempotencyMiddleware, store="memory://", routes={f"POST {mount}/plain": WEBHOOK})
    responses = [await post(app, mount + path) for path in ("/old", "/old", "/plain")]
    assert [replayed(response) for response in responses] == [False, True, True]
    assert runs == ["plain"]


async def test_exempt_path_does_not_lead_around_a_required_key(post, runs):
    routes = {"/open": None, "/plain": Policy(required=True)}
    app = IdempotencyMiddleware(shop(runs, path="/plain"), store="memory://", routes=routes)
    assert code(await post(app, "/open")) == "key_missing"
    assert runs == []


async def test_exemption_may_name_the_path_before_the_rewrite(post, runs):
    app = IdempotencyMiddleware(shop(runs, path="/plain"), store="memory://", routes={"/old": None})
    for _ in range(2):
        await post(app, "/old", headers=KEY)
    assert runs == ["plain", "plain"]


async def test_request_claimed_under_another_policy_runs_once_with_a_warning(post, runs, caplog):
    app = IdempotencyMiddleware(shop(runs, path="/plain"), store="memory://", routes={"/plain": Policy(ttl=60)})
    for _ in range(2):
        await post(app, "/old", headers=KEY)
    assert runs == ["plain"]
    assert caplog.text.count("rewrites") == 1
