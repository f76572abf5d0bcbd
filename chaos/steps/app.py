"""The worker of a chaos run with steps: a checkout of an order, a charge and a mail, with recovery on."""

import asyncio
import gc
import os
import random
import sys
import time

from msgspec.structs import replace
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from starlette.requests import Request
from starlette.responses import Response

import idempotency.sqlalchemy  # noqa: F401  An app imports it for its receipts table, which the harness creates here.
from chaos.steps.outside import Outside
from chaos.workers import serve
from idempotency import Done, IdempotencyMiddleware, NotDone, Policy, open_store, operation, recovering
from idempotency._core import schedule
from idempotency._engine.run import Run

LEASE = float(os.environ["CHAOS_LEASE"])
LATENCY = float(os.environ["CHAOS_LATENCY"])
outside = Outside(os.environ["CHAOS_OUTSIDE"])
engine = create_async_engine(os.environ["CHAOS_ORDERS"], pool_size=10, max_overflow=0)

ORDER = text("INSERT INTO orders (key, by_recovery) VALUES (:key, :by_recovery) RETURNING id")
# The table's constraint is deferred, so the error comes from the commit.
DOOM_THE_COMMIT = text("INSERT INTO doomed VALUES (txid_current()), (txid_current())")


class Injected(Exception):
    pass


class Checkout:
    """One attempt. `trouble` is what the client asked to go wrong in it."""

    def __init__(self, request):
        self.op = operation(request)
        self.by_recovery = recovering(request) is not None
        self.trouble = "" if self.by_recovery else request.headers["trouble"]

    async def run(self):
        op = self.op
        self.raise_if("raises before order")
        async with AsyncSession(engine) as session:
            order = await op.step("order", self.create_order, session, transaction=session)
        self.raise_if("raises after order")
        charge = await op.step("charge", self.charge, on_unknown="rerun")
        mail = await op.step("mail", self.mail, time.monotonic(), on_unknown=self.was_mail_sent)
        self.raise_if("raises after mail")
        return f"{order} {charge} {mail}"

    async def create_order(self, session) -> int:
        order = await session.scalar(ORDER, {"key": self.op.key, "by_recovery": self.by_recovery})
        self.raise_if("order raises")
        if self.trouble == "commit fails":
            await session.execute(DOOM_THE_COMMIT)
        return order

    async def charge(self) -> str:
        return await self.call("charge", outside.charge, self.op.key, self.op.derive("charge"))

    async def mail(self, asked) -> str:
        return await self.call("mail", outside.send_mail, self.op.key, self.op.attempt, asked)

    async def was_mail_sent(self, op):
        mail = outside.find_mail(op.key, op.attempt)
        return NotDone() if mail is None else Done(result=mail)

    async def call(self, name, function, *args):
        """A call to another service, whose request and whose reply each take time and can be lost."""
        await asyncio.sleep(random.uniform(0, LATENCY))
        self.raise_if(f"{name} request lost")
        result = function(*args)
        await asyncio.sleep(1.5 * LEASE if self.trouble == f"{name} slow" else random.uniform(0, LATENCY))
        self.raise_if(f"{name} reply lost")
        return result

    def raise_if(self, trouble):
        if self.trouble == trouble:
            raise Injected(trouble)


async def app(scope, receive, send):
    response = Response()
    if scope["method"] == "POST":
        checkout = Checkout(Request(scope, receive))
        if checkout.by_recovery:
            outside.log("recoveries", checkout.op.key)
        response = Response(await checkout.run(), 201)
    await response(scope, receive, send)


async def tenant(request):
    return case.caller if (case := recovering(request)) else request.headers["authorization"]


def forget_step_starts():
    """Make this process a broken build: the records that it writes leave out every step that is still running."""
    wanted = Run._wanted

    def without_starts(run, now):
        record = wanted(run, now)
        return record and replace(record, steps=tuple(step for step in record.steps if step.state != "running"))

    Run._wanted = without_starts


def recover_everything():
    """Make this process a broken build: recovery also runs a checkout in which nothing has taken effect."""
    assert hasattr(schedule, "may_take_new_steps"), "the rule has been renamed, so this no longer removes it"
    schedule.may_take_new_steps = lambda record: True


def build(variant):
    if variant == "eager-recovery":
        recover_everything()
    if variant == "no-step-start":
        forget_step_starts()
    return IdempotencyMiddleware(
        app,
        store=open_store(os.environ["CHAOS_STORE"], timeout=LEASE / 2),
        caller=tenant,
        policy=Policy(lease=LEASE, on_unknown="resume", keep_request=True),
        recover_every=LEASE / 2,
    )


if __name__ == "__main__":
    sys.tracebacklimit = 0
    protected = build(os.environ["CHAOS_BUILD"])
    # These save CPU. redis-py imports OpenTelemetry if it is installed, and each step would then make a span.
    sys.modules.pop("opentelemetry.trace", None)
    gc.freeze()
    gc.set_threshold(20_000)
    serve(protected)
