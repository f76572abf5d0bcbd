"""The OAuth2 recipe of docs/recovery.md."""

from types import SimpleNamespace

import pytest

from idempotency import Cases, open_store
from tests.engine.steps.target import Target
from tests.support.asgi import client_for, eventually
from tests.support.docs import run_examples
from tests.support.lifespan import running

HEADERS = {"Idempotency-Key": "k", "Authorization": "Bearer token-of-ann"}


@pytest.fixture
async def shop(redis_url):
    ann, orders, mail = SimpleNamespace(id="ann", disabled=False), [], Target(TimeoutError())

    async def user_by_id(name):
        return ann if name == "ann" else None

    names = {
        "user_by_id": user_by_id,
        "user_by_token": lambda token: user_by_id(token.removeprefix("token-of-")),
        "create_order": orders.append,
        "send_receipt": lambda order: mail(),
    }
    app = run_examples("docs/recovery.md", store=redis_url, **names).app
    async with running(app), Cases(open_store(redis_url)) as cases:

        async def case_with(**fields):
            case = await cases.get("k", caller="ann")
            return all(getattr(case, name) == value for name, value in fields.items())

        yield SimpleNamespace(app=app, ann=ann, orders=orders, mail=mail, case_with=case_with)


async def test_abandoned_checkout_is_finished_as_its_user(shop):
    assert (await client_for(shop.app, headers=HEADERS).post("/checkout")).status_code == 500
    await eventually(lambda: shop.case_with(state="done"))
    assert shop.orders == ["ann"]
    assert shop.mail.calls == 2


async def test_user_who_was_disabled_meanwhile_is_refused_and_the_case_stays(shop):
    await client_for(shop.app, headers=HEADERS).post("/checkout")
    shop.ann.disabled = True
    await eventually(lambda: shop.case_with(state="unfinished", cause="refused: status 401"))
    assert shop.mail.calls == 1


async def test_request_without_a_token_is_refused(shop):
    assert (await client_for(shop.app).post("/checkout")).status_code == 401
    assert shop.orders == []
