"""Redis memory per record, and whether cost grows with records, routes or body size."""

import asyncio
import time
from collections import defaultdict

from starlette.routing import Route, Router

from benchmarks.contenders import payload, summary, table
from benchmarks.in_process import Subject

# Copies one real record under a million names, spread over the shards as real ones are.
FILL = """
local value = redis.call('GET', KEYS[1])
for n = ARGV[1], ARGV[2] do
  local name = string.sub(redis.sha1hex(n), 1, 32)
  redis.call('SET', 'idempotency:{' .. string.sub(name, 1, 2) .. '}:' .. name, value, 'PX', 86400000)
end
"""


async def memory(redis, rivals):
    rows = {}
    for size, count in ((200, 20_000), (20_000, 1_000), (1_000_000, 16)):
        row = rows[f"{size:,}-byte response"] = {}
        for name in ("ours", *rivals):
            subject = Subject(name, redis.url)
            await subject.cpu("first", 16, payload(size), 16)
            redis.call("FLUSHALL")
            before = used_memory(redis)
            await subject.cpu("first", 16, payload(size), count)
            row[name] = summary([(used_memory(redis) - before) / count])
    redis.call("FLUSHALL")
    table("Redis bytes per record", rows)
    return rows


def used_memory(redis):
    redis.call("CLIENT", "KILL", "TYPE", "normal")  # Their buffers are not records.
    redis.call("EVAL", "collectgarbage()", 0)
    return redis.call("INFO")["used_memory"]


class Direct(Router):
    """Shows its routes to the middleware, but skips its own search, which does grow with their number."""

    async def __call__(self, scope, receive, send):
        await self.routes[-1].app(scope, receive, send)


def with_routes(count):
    def wrap(app):
        router = Direct([Route(f"/things{n}/{{id}}", Direct(), methods=["POST"]) for n in range(count)])
        router.routes[-1].app = app
        return router

    return wrap


async def cost(redis, full_redis, rounds):
    body = payload(200)
    await Subject("ours", full_redis.url).cpu("first", 1, body, 1)
    [model] = full_redis.call("KEYS", "*")
    for start in range(0, 1_000_000, 100_000):
        full_redis.call("EVAL", FILL, 1, model, start, start + 99_999)

    subjects = {
        "1 route, empty store": (Subject("ours", redis.url, with_routes(1)), "/things0/7"),
        "1,000,000 records": (Subject("ours", full_redis.url, with_routes(1)), "/things0/7"),
        "500 routes": (Subject("ours", redis.url, with_routes(500)), "/things499/7"),
    }
    cpu, wall = {name: [] for name in subjects}, {name: [] for name in subjects}
    for _ in range(rounds):
        for name, (subject, path) in subjects.items():
            began = time.perf_counter()
            cpu[name].append(await subject.cpu("first", 64, body, 6400, path))
            wall[name].append((time.perf_counter() - began) * 1e6 / 6400)
            redis.call("FLUSHALL")
    rows = {name: {"CPU": summary(cpu[name]), "elapsed": summary(wall[name])} for name in subjects}
    table("First request, µs, with the harness", rows)


async def large_bodies(redis, rounds, rivals):
    subjects, costs, stalls = [Subject(name, redis.url) for name in ("ours", *rivals)], {}, {}
    for size in (10_000, 100_000, 1_000_000, 4_000_000):
        body, cpu, waits = payload(size), defaultdict(list), defaultdict(list)
        for subject in subjects * rounds:
            cpu[subject.name].append(await subject.cpu("first", 1, body, 4) / (size / 1000))
            waits[subject.name].append(await longest_stall(subject.send_one(body)))
            redis.call("FLUSHALL")
        for rows, samples in ((costs, cpu), (stalls, waits)):
            rows[f"{size:,} bytes each way"] = {name: summary(each) for name, each in samples.items()}
    table("CPU of a first request, µs per KB", costs)
    table("Longest stall, ms", stalls)


async def longest_stall(work):
    """For how long the event loop could serve nobody else."""
    task, longest = asyncio.ensure_future(work), 0
    while not task.done():
        began = time.perf_counter()
        await asyncio.sleep(0)
        longest = max(longest, time.perf_counter() - began)
    await task
    return longest * 1000
