import asyncio

import pytest

from idempotency import ConflictError
from tests.support.asgi import eventually

KEY = "k" * 44


@pytest.mark.parametrize("keys", [(), (KEY,)])
async def test_erased_operation_still_counts_as_run_and_others_keep_their_replay(deploy, keys):
    service = deploy(*keys)
    await service.post(tenant="leaving")
    await service.post(tenant="staying")
    assert [await service.cases.erase(caller="leaving", dry_run=dry) for dry in (True, False, False)] == [1, 1, 0]

    retry = await service.post(tenant="leaving")
    assert (retry.json()["code"], retry.json()["original_status"]) == ("response_unavailable", 201)
    assert "private" not in f"{retry.text}{retry.headers}"
    assert (await service.post(tenant="staying")).json() == "private response"
    assert len(deploy.runs) == 2


async def test_open_case_loses_its_request_and_notes_and_stays_open(deploy):
    service = deploy()
    await service.post(status=500)
    assert b"private request" in (await service.stored()).data
    await service.cases.erase(caller="tenant-1")
    assert b"private" not in (await service.stored()).data
    [case] = [each async for each in service.cases.list()]
    assert (case.state, case.has_request, case.notes) == ("unknown", False, {})
    assert (await service.post(status=500)).json()["code"] == "outcome_unknown"


async def test_request_running_during_the_erasure_stores_nothing_afterwards(deploy):
    service = deploy()
    deploy.gate.clear()
    running = asyncio.create_task(service.post())
    await eventually(lambda: deploy.runs)
    assert await service.cases.erase(caller="tenant-1") == 1
    deploy.gate.set()
    assert (await running).json() == "private response"
    assert b"private" not in (await service.stored()).data
    assert (await service.post()).json()["code"] == "response_unavailable"


async def test_erasure_without_every_key_does_what_it_can_and_says_so(deploy):
    await deploy(KEY).post("sealed")
    service = deploy()
    await service.post("plain")
    with pytest.raises(ConflictError, match="Erased 1, but 1 record"):
        await service.cases.erase(caller="tenant-1")
    assert await deploy(KEY).cases.erase(caller="tenant-1") == 1
