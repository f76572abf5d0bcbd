"""The model with a handler of three steps, and with recovery. The faults are those of `history`.

Checks and operators are honest but slow, as in `model`. One who finds no effect of a step fences the target against
the attempts that have begun, and its verdict may reach the store any time later.
"""

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from starlette.responses import Response

from idempotency import (
    Case,
    ConflictError,
    Done,
    IdempotencyMiddleware,
    NotDone,
    NotFoundError,
    Policy,
    StillUnknown,
    StoreError,
    operation,
    recovering,
)
from idempotency.stores import Store
from tests.faults.history import History
from tests.faults.model import LEASE, SETTLED, TTL, Crash
from tests.faults.simulation import Wire

NAMES = ("order", "charge", "mail")
HOUR = 3600
# What a handler does around its steps.
SCRIPTS = ("go straight", "call again", "answer 400", "answer 503", "redirect", "reject", "raise between", "raise late")
# What becomes of one call.
FATES = ("succeeds", "times out before", "times out after", "is refused", "is declined")


class Refused(Crash):
    pass


class Declined(Crash):
    pass


@dataclass(eq=False)
class Attempt:
    name: str
    number: int
    wire: Wire
    recovers: Case | None
    fenced: set = field(default_factory=set)


@dataclass
class Targets:
    """What the target systems know of one operation, and what its record last said of them."""

    attempts: list = field(default_factory=list)
    calls: dict = field(default_factory=lambda: defaultdict(list))  # The attempts whose call may have an effect.
    effects: dict = field(default_factory=dict)
    declined: bool = False
    stored: dict = field(default_factory=dict)
    corrections: set = field(default_factory=set)

    def look_up(self, step, asker=None):
        if step not in self.effects:
            for attempt in self.attempts:
                if attempt is not asker:
                    attempt.fenced.add(step)
            self.calls[step].clear()
        return self.effects.get(step)


class CheckoutHistory(History):
    def __init__(self, loop, random):
        self.route = random.choice(["resume"] * 6 + ["rerun", "hold"])
        self.recover_every = random.choice([None, 5]) if self.route == "resume" else None
        self.remedies = {name: random.choice(["hold", "rerun", "check", "check"]) for name in NAMES}
        self.batches = random.choice([[NAMES[:1], NAMES[1:2], NAMES[2:]], [NAMES[:1], NAMES[1:]], [NAMES]])
        self.fates = ["succeeds"] * random.choice([2, 6]) + random.sample(FATES, 3)
        self.max_attempts = random.choice([2, 5])
        self.targets, self.begun_before, self.calm = defaultdict(Targets), set(), False
        self.broken = None
        self.all_tasks = []
        loop.set_task_factory(self.kept_task)
        super().__init__(loop, random)
        self.on_unknown, self.keys = f"{self.route} {self.remedies} {self.batches}", "a"
        self.scripts = random.choice([["go straight"], ["answer 400"]]) * 3 + random.sample(SCRIPTS, 3)

    def kept_task(self, loop, work, **options):
        """Nothing refers to a killed worker's tasks, and the garbage collector would run their `finally` blocks."""
        self.all_tasks.append(asyncio.Task(work, loop=loop, **options))
        return self.all_tasks[-1]

    def new_worker(self, name):
        def caller(request):
            return case.caller if (case := recovering(request)) else request.headers["authorization"]

        wire = Wire(name, self.server, self.calls)
        app = IdempotencyMiddleware(
            partial(self.checkout, wire),
            store=Store(wire),
            policy=Policy(
                on_unknown=self.route, lease=LEASE, ttl=TTL, max_attempts=self.max_attempts, keep_request=True
            ),
            caller=caller if self.has_caller else None,
            recover_every=self.recover_every,
        )
        # Without a lifespan, it is the first request that starts recovery.
        self.spawn(app({"type": "http", "method": "GET", "path": "/", "headers": []}, None, None))
        return wire, app

    async def request(self):
        if sum(not task.done() for task in self.tasks) < 6:
            line = self.send_request("ann", "a", "p", "check out")
            if any(targets.effects for targets in self.targets.values()):
                self.begun_before.add(self.seen["request"])
            return line

    # The app, its targets and its operators.

    async def checkout(self, wire, scope, receive, send):
        if (op := operation()) is None:
            return
        targets = self.targets[op.id]
        targets.attempts.append(attempt := Attempt(op.id, len(targets.attempts) + 1, wire, recovering(scope)))
        script = "go straight" if self.calm else self.script()
        self.trace.append(f"    attempt {attempt.number} will {script}, recovering={bool(attempt.recovers)}")
        self.seen["recovery"] += bool(attempt.recovers)
        try:
            status = {"redirect": 302, "reject": 422}.get(script) or await self.take_steps(op, attempt, script)
        except Declined:
            status = 402
        except (Crash, StoreError, ConflictError) as error:
            if not script.startswith("answer") or isinstance(error, Refused):
                raise
            status = int(script[-3:])
        await Response(b"receipt", status, {"retry-after": "1"})(scope, receive, send)
        if script == "raise late":
            await self.pause(f"attempt {attempt.number} cleans up", wire)
            raise Crash

    async def take_steps(self, op, attempt, script):
        async def take(name):
            remedy = self.remedies[name]
            on_unknown = partial(self.check_step, attempt, name) if remedy == "check" else remedy
            step = partial(
                op.step, name, self.call, attempt, name, on_unknown=on_unknown, harmless=Refused, declines=Declined
            )
            if script == "call again":
                with contextlib.suppress(Crash, StoreError):
                    return await step()
            return await step()

        for batch in self.batches:
            await (take(batch[0]) if len(batch) == 1 else asyncio.gather(*map(take, batch)))
            if script == "raise between" and self.random.random() < 0.5:
                raise Crash
        return 201

    async def call(self, attempt, name):
        targets, honours_keys = self.targets[attempt.name], self.remedies[name] == "rerun"
        self.trace.append(f"    attempt {attempt.number} calls {name}")
        if name not in attempt.fenced:
            self.expect(honours_keys or not targets.calls[name], f"second call: {name} may already have happened")
            targets.calls[name].append(attempt)
        if attempt.recovers and not targets.effects:
            settles_doubt = honours_keys and name in [step.name for step in attempt.recovers.steps]
            self.expect(settles_doubt, f"recovery began {name}, though no step had taken effect")

        await self.pause(f"attempt {attempt.number}'s {name} arrives", attempt.wire)
        fate = "succeeds" if self.calm else self.random.choice(self.fates)
        self.trace.append(f"    it {'is fenced off' if name in attempt.fenced else fate}")
        if name in attempt.fenced or fate == "times out before":
            raise Crash
        if fate == "is refused":
            targets.calls[name].remove(attempt)
            raise Refused
        if fate == "is declined" and targets.look_up(name, attempt) is None:
            targets.declined = True
            raise Declined
        self.expect(honours_keys or name not in targets.effects, f"second call: {name} took effect twice")
        result = f"{name} {attempt.number}"
        targets.effects.setdefault(name, result)
        await self.pause(f"attempt {attempt.number}'s {name} answers", attempt.wire)
        if fate == "times out after":
            raise Crash
        return result

    async def check_step(self, attempt, name, op):
        await self.pause(f"attempt {attempt.number} checks {name}", attempt.wire)
        if not self.calm and self.random.random() < 0.2:
            return StillUnknown()
        result = self.targets[op.id].look_up(name, attempt)
        self.seen["check found it" if result else "check found nothing"] += 1
        await self.pause(f"attempt {attempt.number} hears that {name} is {result}", attempt.wire)
        return Done(result=result) if result else NotDone()

    async def command(self, truth, action):
        if action in ("redeliver", "discard") or (action == "erase" and self.has_caller):
            return await super().command(truth, action)
        cases, targets, options = self.operator, self.targets[truth.name], {"by": "model", "force": action == "force"}
        with contextlib.suppress(ConflictError, NotFoundError, StoreError):
            case = await cases.get(truth.name)
            found = {step.name: targets.look_up(step.name) for step in case.steps if step.state != "done"}
            await self.pause("an operator decides", cases._store)
            if action == "reconcile" and (finished := [step.name for step in case.steps if step.state == "done"]):
                targets.corrections.add(finished[0])
                await cases.confirm(case, step=finished[0], result="corrected", evidence="it was wrong", **options)
            elif not any(found.values()) and self.random.random() < 0.5:
                await cases.release(case, reason="nothing in doubt has happened", **options)
            elif found and found[name := self.random.choice(list(found))]:
                await cases.confirm(case, step=name, result=found[name], evidence="found", **options)
                self.seen["step confirmed"] += 1
            elif found:
                await cases.release(case, step=name, reason="not found", **options)
                self.seen["step released"] += 1

    # The promises.

    def expect(self, condition, promise):
        """For a promise that is tested inside the app, where an exception would only end one attempt."""
        if not condition:
            self.broken = self.broken or promise

    def answered(self, request, headers, body):
        outcome = headers[b"idempotency-outcome"].decode()
        self.trace.append(f"    #{request.number} is told {outcome}: {body[:60]}")
        self.seen[outcome] += 1
        if request.number in self.begun_before and b"redelivery_refused" not in body:
            self.expect(outcome not in ("failed", "rejected"), "false comfort: a client was told that nothing happened")

    async def check(self):
        self.require(not self.broken, self.broken)
        for task in [task for task in self.tasks if task.done()]:
            self.tasks.remove(task)
            if not task.cancelled():
                task.result()
        for truth in self.truths.values():
            record, targets = await self.record(truth), self.targets[truth.name]
            state = record and record.state
            if state in ("done", "declined"):
                whole = len(targets.effects) in (0, len(NAMES)) or (state == "declined" and targets.declined)
                self.require(whole, f"hidden work: it is {state} with only {list(targets.effects)}")
            elif state not in SETTLED:
                self.check_results(record, targets)
                if targets.effects:
                    # A running record is as good as listed: `check_at_rest` shows that it ends, or becomes a case.
                    visible = state == "running" or truth.name in await self.listed()
                    self.require(visible, f"hidden work: {list(targets.effects)} took effect, and it is {state}")

    def check_results(self, record, targets):
        if record and record.erased:
            return
        results = {step.name: step.result for step in (record.steps if record else ()) if step.state == "done"}
        for name, was in targets.stored.items():
            corrected = name in targets.corrections and results.get(name) == b'"corrected"'
            self.require(corrected or results.get(name) == was, f"a finished step changed: {name} was {was}")
        self.require(set(results) <= set(targets.effects), "a step is finished that never took effect")
        targets.stored = results

    async def heal(self):
        self.calm = True
        await super().heal()
        for _ in range(4 if self.recover_every else 0):  # Recovery's longest pause is an hour and a half.
            self.loop.now += 2 * HOUR
            await self.loop.rest()
            await self.drain()

    async def check_at_rest(self):
        self.require(not await self.listed("running"), "something still runs after everything has ended")
        for truth in self.truths.values():
            record = await self.record(truth)
            state = record and record.state
            self.seen[f"ends {state}"] += 1
            if self.route == "resume" and state in ("unknown", "unfinished"):
                self.require(record.steps, "false case: it has no step")
            if self.recover_every and state in ("unfinished", "parked"):
                finished = [step.name for step in record.steps if step.state == "done"]
                self.require(not finished, f"stuck: recovery left it {state} after {finished}")
