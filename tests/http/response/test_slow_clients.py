import asyncio

import pytest
from fastapi.responses import StreamingResponse

from idempotency import Policy
from tests.http.tools import Call, open_cases, passthrough, raises_from_stream, replayed
from tests.support.asgi import client_for, eventually


class Stalled(Call):
    """A client that stops reading after the first part of the body."""

    def __init__(self, app):
        self.reading = asyncio.Event()
        super().__init__(app)

    async def _send(self, message):
        if self.body:
            await self.reading.wait()
        await super()._send(message)


def streams(app, parts, headers=None):
    """`app.runs` gets each part as the handler produces it."""

    async def chunks():
        for part in parts:
            if isinstance(part, Exception):
                raise part
            app.runs.append(part)
            yield part

    @app.post("/pay")
    async def pay():
        return StreamingResponse(chunks(), headers=headers)

    return app


@pytest.mark.parametrize("inside", [[], [passthrough]])
@pytest.mark.parametrize("headers", [None, {"Content-Length": "3900000"}])
async def test_retry_is_replayed_while_the_first_client_is_not_reading(build, redis_store, inside, headers):
    parts = [bytes([number]) * 100_000 for number in range(39)]
    app = streams(build(redis_store, inside=inside, policy=Policy(wait=5)), parts, headers)
    first = Stalled(app)
    await eventually(lambda: first.body)
    async with client_for(app) as client:
        retry = await client.post("/pay")
    first.reading.set()
    await first.task

    assert replayed(retry)
    assert retry.content == b"".join(parts)
    assert first.body == b"".join(parts)
    assert not first.messages[-1].get("more_body")
    assert app.runs == parts


async def test_stream_too_large_to_store_goes_at_the_clients_pace(build, redis_store):
    parts = [b"%10d" % number for number in range(100)]
    app = streams(build(redis_store, policy=Policy(max_response_bytes=50)), parts)
    first = Stalled(app)
    await eventually(lambda: len(app.runs) >= 6)
    for _ in range(200):
        await asyncio.sleep(0)
    produced = len(app.runs)
    first.reading.set()
    await first.task

    assert produced == 6
    assert first.body == b"".join(parts)


async def test_each_part_reaches_a_reading_client_before_the_next_is_made(build, redis_store):
    app, seen = build(redis_store), []

    async def chunks():
        for part in (b"a", b"b", b"c"):
            yield part
            seen.append(call.body)

    app.post("/pay")(lambda: StreamingResponse(chunks()))
    call = Call(app)
    await call.task
    assert seen == [b"a", b"ab", b"abc"]


async def test_stream_that_fails_is_a_case_before_its_client_reads_on(build, redis_store):
    first = Stalled(streams(build(redis_store), [b"a", b"b", b"c", KeyError()]))
    await eventually(lambda: open_cases(redis_store))
    first.reading.set()
    with raises_from_stream(KeyError):
        await first.task
    assert first.body == b"abc"


async def test_cancelled_request_sends_nothing_more(build, redis_store):
    app = streams(build(redis_store), [b"a", b"b", b"c"])
    first = Stalled(app)
    await eventually(lambda: len(app.runs) == 3)
    first.task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await first.task
    first.reading.set()
    for _ in range(20):
        await asyncio.sleep(0)
    assert first.body == b"a"
