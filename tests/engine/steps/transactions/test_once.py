"""A step with `transaction=` takes effect once, whatever happens to its attempt or its record."""

import pytest
from sqlalchemy import event, select

from tests.engine.steps.transactions.shop import Order, on, once, place, receipts


def failing_at(moment):
    """The session's first commit raises, "before" or "after" the database has taken it."""
    fail = once(ConnectionError())
    return lambda session: event.listen(session, f"{moment}_commit", fail)


async def test_receipt_answers_when_the_record_is_lost(serve, shop, lose_records):
    post = serve(shop.handler())
    assert (await post()).json() == [1]
    lose_records()
    assert (await post()).json() == [1]
    assert shop.count() == 1
    assert shop.count(receipts) == 1


async def test_function_that_raises_is_rolled_back_and_harmless(serve, shop, cases):
    fail = once(ZeroDivisionError())
    post = serve(shop.handler(lambda session: [place(session), fail()]))
    assert (await post()).status_code == 500
    assert (await cases.get("k", caller="ann")).state == "failed"
    assert shop.count() == 0
    assert shop.count(receipts) == 0

    assert (await post()).status_code == 200
    assert shop.count() == 1


@pytest.mark.parametrize(("moment", "orders"), [("before", 0), ("after", 1)])
async def test_failed_commit_is_in_doubt_until_the_retry_looks(serve, shop, cases, moment, orders):
    post = serve(shop.handler(before=failing_at(moment)))
    assert (await post()).status_code == 500
    assert (await cases.get("k", caller="ann")).state == "unfinished"
    assert shop.count() == orders

    assert (await post()).json() == [shop.sql(select(Order.id))[0].id]
    assert shop.count() == 1


@on("postgres", "sqlite")
async def test_receipt_of_another_request_is_refused_and_keeps_its_key(serve, shop, lose_records):
    post = serve(shop.handler())
    await post(json={"amount": 5})
    lose_records()

    refused = await post(json={"amount": 6})
    assert refused.status_code == 409
    assert refused.json()["code"] == "payload_mismatch"
    assert refused.json()["original_outcome"] == "unknown"
    assert (await post(json={"amount": 5})).json() == [1]
    assert shop.count() == 1
