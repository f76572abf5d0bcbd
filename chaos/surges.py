"""Two surges for the soak: a burst of large replays, and an outage of Redis. After each, all must go idle."""

import asyncio
import time
from collections import Counter

RESPONSE_BYTES = 3_000_000
IDLE_WITHIN = 5
# A worker with unsaved results may try one of them twice a second. This leaves room for the tries before it slows.
OUTAGE_COMMANDS_A_SECOND = 10


async def post(session, key, target):
    """The status, and whether it was a replay."""
    async with session.post(target, headers={"Idempotency-Key": key, "Authorization": "Bearer surge"}) as answer:
        async for _ in answer.content.iter_any():
            pass
        return answer.status, "Idempotent-Replayed" in answer.headers


async def runs_of(session, name):
    async with session.get("/") as answer:
        return (await answer.json())["runs"].get(name, 0)


def scripts_run(redis):
    stats = redis.call("INFO", "commandstats")
    counts = [stats.get(f"cmdstat_{name}", {}) for name in ("eval", "evalsha", "getrange")]
    return sum(each.get("calls", 0) + each.get("rejected_calls", 0) for each in counts)


async def goes_idle(redis):
    """Whether a second without a command begins in time."""
    deadline = time.monotonic() + IDLE_WITHIN
    while time.monotonic() < deadline:
        before = scripts_run(redis)
        await asyncio.sleep(1)
        if scripts_run(redis) == before:
            return True
    return False


async def burst(session, redis, retries, keys):
    """Retry `keys` large responses, `retries` times in all and all at once. Returns the problems."""
    name = f"burst-{keys}"
    target = f"/?size={RESPONSE_BYTES}&count={name}"
    await asyncio.gather(*(post(session, f"{name}-{number}", target) for number in range(keys)))
    sent = redis.call("INFO", "stats")["total_net_output_bytes"]
    answers = Counter(await asyncio.gather(*(post(session, f"{name}-{n % keys}", target) for n in range(retries))))
    idle = await goes_idle(redis)
    sent = redis.call("INFO", "stats")["total_net_output_bytes"] - sent
    replayed, shed = answers[201, True], answers[503, False]
    print(f"Burst on {keys} keys: {replayed} replayed, {shed} shed, {sent / 1e6:.0f} MB from Redis.", flush=True)
    checks = {
        f"a burst got other answers: {dict(answers)}": replayed + shed == retries,
        "a burst ran an operation again": await runs_of(session, name) == keys,
        "a burst read more than one record for each retry": sent < 1.2 * retries * RESPONSE_BYTES,
        "Redis was not idle after a burst": idle,
    }
    return [problem for problem, passed in checks.items() if not passed]


async def outage(session, redis, operations, seconds):
    """Redis refuses every script while handlers run, so that their results pile up. Returns the problems."""
    keys, target = [f"outage-{number}" for number in range(operations)], "/?count=outage&gate=1"
    first = asyncio.gather(*(post(session, key, target) for key in keys))
    async with asyncio.timeout(30):
        while await runs_of(session, "outage") < operations:
            await asyncio.sleep(0.05)

    # Unlike a Redis that is gone, one that refuses still counts what it is sent.
    redis.call("ACL", "SETUSER", "default", "-eval", "-evalsha")
    try:
        (await session.get("/gate")).release()
        delivered = Counter(await first)[201, False]
        await asyncio.sleep(1)
        before = scripts_run(redis)
        await asyncio.sleep(seconds)
        rate = (scripts_run(redis) - before) / seconds
    finally:
        redis.call("ACL", "SETUSER", "default", "+eval", "+evalsha")
    idle = await goes_idle(redis)
    open_cases = sum(redis.call("ZCARD", index) for index in redis.call("KEYS", "*:due"))
    replayed = Counter(await asyncio.gather(*(post(session, key, target) for key in keys)))[201, True]
    print(f"Outage with {operations} unsaved results: {rate:.1f} commands a second, then {replayed} replays.")
    checks = {
        "an outage kept a response from its client": delivered == operations,
        "the worker did not back off during an outage": rate <= OUTAGE_COMMANDS_A_SECOND,
        "Redis was not idle after an outage": idle,
        f"an outage left {open_cases} results unsaved": not open_cases,
        "an outage lost a result": replayed == operations,
    }
    return [problem for problem, passed in checks.items() if not passed]
