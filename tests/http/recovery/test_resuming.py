import pytest
from fastapi import FastAPI, HTTPException, Request

from idempotency import Done, Policy, open_store, recovering
from tests.http.recovery.shop import STEPS, Shop, user
from tests.support.asgi import eventually


@pytest.mark.parametrize("dependency", [False, True])
@pytest.mark.parametrize("fault", ["after order", "before charge", "after charge", "after mail"])
async def test_abandoned_checkout_finishes_by_itself(store, fault, dependency):
    async with Shop(store, dependency=dependency).serving() as shop:
        assert (await shop.post(fault)).status_code == 500
        assert (await shop.event("recovered")).outcome == "done"
        retry = await shop.post()
    assert shop.effects == STEPS
    assert retry.headers["idempotent-replayed"] == "true"
    assert retry.json() == {"total": 5}


async def test_purchase_that_never_began_is_not_started(store):
    async with Shop(store).serving() as shop:
        await shop.post("before order")
        assert (await shop.event("recovered")).outcome == "failed"
        assert shop.effects == []
        assert (await shop.post()).status_code == 201
    assert shop.effects == STEPS


@pytest.mark.parametrize("dependency", [False, True])
@pytest.mark.parametrize("answer", ["bob", HTTPException(401)], ids=["another caller", "unauthenticated"])
async def test_refused_run_loses_nothing(store, dependency, answer):
    def caller(request: Request):
        if recovering(request) and isinstance(answer, Exception):
            raise answer
        return answer if recovering(request) else user(request)

    async with Shop(store, caller=caller, dependency=dependency).serving() as shop:
        await shop.post("before charge")
        await eventually(lambda: sum(event.kind == "recovery_failed" for event in shop.events) >= 5)
    case = await shop.case()
    assert case.state == "unfinished"
    assert case.cause == ("refused: another caller" if answer == "bob" else "refused: status 401")
    assert shop.effects == ["order"]


async def test_case_is_put_to_its_routes_reconcile_function(store):
    async with Shop(store, policy=Policy(on_unknown=lambda op: Done())).serving() as shop:
        await shop.post("after mail")
        await shop.event("recovered")
    assert (await shop.case()).state == "done"


async def test_mounted_app_recovers_through_its_parent():
    shop, parent, seen = Shop(open_store("memory://")), FastAPI(), []
    parent.mount("/v1", shop.app)

    @parent.middleware("http")
    async def outer(request, call_next):
        seen.append(recovering(request) is not None)
        return await call_next(request)

    await shop.post("after charge", app=parent, path="/v1/checkout")
    await shop.event("recovered")
    assert shop.effects == STEPS
    assert seen == [False, True]
