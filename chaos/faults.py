"""The faults. Each lasts for a share of the lease, so that some outlast it and some don't."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from random import Random


class Faults:
    def __init__(self, *, workers, clients, relay, redis, evidence, lease, seed):
        self._workers, self._clients, self._relay, self._redis = workers, clients, relay, redis
        self._evidence, self._lease = evidence, lease
        self._random = Random(seed)
        # Faults overlap, but not two on one thing.
        self._locks = defaultdict(asyncio.Lock)
        self.done = Counter()

    def plan(self, count, *, failover):
        kinds = [
            self.kill_worker,
            self.freeze_worker,
            self.restart_redis,
            self.cut_replies,
            self.swallow_replies,
            self.delay_replies,
            self.delay_commands,
            self.cut_clients,
        ]
        kinds = [self.fail_over] if failover else kinds
        plan = [kinds[number % len(kinds)] for number in range(count)]
        self._random.shuffle(plan)
        return [(kind, Random(self._random.random())) for kind in plan]

    async def inject(self, kind, random):
        await kind(random)
        self.done[kind.__name__.replace("_", " ")] += 1

    async def kill_worker(self, random):
        async with self._away(random) as worker:
            worker.kill()
            self._evidence.killed[worker.pid] = time.monotonic()
            worker.start()
            await worker.answering()

    async def freeze_worker(self, random):
        async with self._away(random) as worker:
            worker.freeze()
            await asyncio.sleep(self._lease * random.uniform(0.5, 2))
            worker.resume()

    async def restart_redis(self, random):
        async with self._locks["redis"]:
            self._redis.kill()
            await asyncio.sleep(self._lease * random.uniform(0, 0.5))
            await asyncio.to_thread(self._redis.start)

    async def fail_over(self, random):
        await asyncio.to_thread(self._redis.lag_and_fail_over, self._lease / 2)

    async def cut_replies(self, random):
        await self._disturb("replies", "cut", random.uniform(0.02, 0.3))

    async def swallow_replies(self, random):
        await self._disturb("replies", "swallow", random.uniform(0.02, 0.3))

    async def delay_replies(self, random):
        await self._disturb("reply_delay", self._lease * random.uniform(0.1, 0.8), random.uniform(0.1, 0.5))

    async def delay_commands(self, random):
        await self._disturb("command_delay", self._lease * random.uniform(0.3, 1.5), random.uniform(0.02, 0.3))

    async def cut_clients(self, random):
        for _ in range(5):
            self._clients.cut_off()
            await asyncio.sleep(random.uniform(0.01, 0.05))

    async def _disturb(self, setting, value, leases):
        async with self._locks[setting]:
            usual = getattr(self._relay, setting)
            setattr(self._relay, setting, value)
            await asyncio.sleep(self._lease * leases)
            setattr(self._relay, setting, usual)

    @contextlib.asynccontextmanager
    async def _away(self, random):
        worker = random.choice(self._workers)
        async with self._locks[worker]:
            worker.healthy = False
            yield worker
            worker.healthy = True
