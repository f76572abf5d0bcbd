import asyncio

import pytest
from fastapi import Request
from fastapi.responses import StreamingResponse

from idempotency import Policy
from tests.http.tools import Call, open_cases, passthrough, replayed
from tests.support.asgi import client_for, eventually


def call_that_can_leave(app, spec):
    call = Call(app, asgi={"version": "3.0", "spec_version": spec})
    call.send_raises = spec == "2.4"
    return call


@pytest.mark.parametrize("spec", ["2.3", "2.4"])
@pytest.mark.parametrize("inside", [[], [passthrough]])
@pytest.mark.parametrize("when", ["handler", "stream"])
async def test_retry_gets_the_whole_response_after_a_disconnect(build, redis_store, spec, inside, when):
    app = build(redis_store, inside=inside)

    async def chunks():
        yield b"first "
        await call.left.wait()
        for chunk in (b"second ", b"third"):
            await asyncio.sleep(0.01)
            yield chunk

    @app.post("/pay")
    async def pay():
        app.runs.append(1)
        if when == "handler":
            await call.left.wait()
        return StreamingResponse(chunks())

    call = call_that_can_leave(app, spec)
    await eventually(lambda: app.runs if when == "handler" else call.body)
    call.left.set()
    await call.task

    async with client_for(app) as client:
        retry = await client.post("/pay")
    assert replayed(retry) and retry.content == b"first second third" and app.runs == [1]


@pytest.mark.parametrize("spec", ["2.3", "2.4"])
@pytest.mark.parametrize("policy", [Policy(lease=0.3), Policy(max_response_bytes=50, lease=3600)])
async def test_endless_stream_stops_once_its_client_has_left(build, redis_store, spec, policy):
    app = build(redis_store, policy=policy)

    async def chunks():
        while True:
            yield b"."
            await asyncio.sleep(0.005)

    app.post("/pay")(lambda: StreamingResponse(chunks()))
    call = call_that_can_leave(app, spec)
    await eventually(lambda: call.body)
    call.left.set()

    await asyncio.gather(call.task, return_exceptions=True)
    assert [case.state for case in await open_cases(redis_store)] == ["unknown"]


async def test_handler_that_waits_for_the_disconnect_hears_of_it_once_it_is_overdue(build, redis_store):
    app = build(redis_store, policy=Policy(lease=0.2, overdue_after=0.3))

    @app.post("/pay")
    async def long_poll(request: Request):
        await request.body()
        app.runs.append((await request.receive())["type"])

    call = Call(app)
    call.left.set()
    await call.task
    assert app.runs == ["http.disconnect"]
