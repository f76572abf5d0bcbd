"""One exception type, raised before an effect in one case and after it in another."""

import pytest

from idempotency import ConflictError
from tests.cases.checkout import Checkout
from tests.cases.shop import code, listed

CHARGE, MAIL = "tests.cases.checkout:charge", "tests.cases.checkout:send_mail"


async def test_groups_and_lists_are_split_by_where_the_exception_was_raised(store, cases):
    shop = Checkout(store)
    for key, down in [("a", "provider"), ("b", "provider"), ("c", "mail")]:
        await shop.post(key, down)

    assert [(group.where, group.count) for group in (await cases.status()).groups] == [(CHARGE, 2), (MAIL, 1)]
    [case] = await listed(cases, where=f" {MAIL}")
    assert case.key == "c"
    assert case.where == case.attempts[0].where == MAIL
    assert await listed(cases, where=MAIL[:-1]) == []


@pytest.mark.parametrize(("status", "policy"), [(201, {}), (303, {}), (200, {"max_response_bytes": 1})])
async def test_a_case_that_holds_a_success_is_released_only_on_its_own(store, cases, status, policy):
    shop = Checkout(store, **policy)
    await shop.post("k", "mail", status)
    with pytest.raises(ConflictError, match=f"answered {status}"):
        await cases.release("k", reason="outage", unless_succeeded=True, force=True)
    assert code(await shop.post("k")) == "outcome_unknown"

    assert (await cases.release("k", reason="its commit failed")).changed


async def test_a_success_is_not_forgotten_when_a_rerun_fails_earlier(store, cases):
    shop = Checkout(store, on_unknown="rerun")
    await shop.post("k", "mail")
    await shop.post("k", "provider")
    with pytest.raises(ConflictError, match="holds a success"):
        await cases.release("k", reason="outage", unless_succeeded=True)


async def test_a_refusal_followed_by_an_exception_is_no_success(store, cases):
    await Checkout(store).post("k", "mail", 402)
    assert (await cases.release("k", reason="outage", unless_succeeded=True)).changed
