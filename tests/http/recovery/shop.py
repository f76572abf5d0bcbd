"""A checkout of three steps behind bearer tokens, whose failures the test scripts."""

import contextlib

from fastapi import Depends, FastAPI, HTTPException, Request

from idempotency import Cases, Done, IdempotencyMiddleware, NotDone, Policy, operation, recovering
from idempotency.fastapi import Idempotent
from tests.support.asgi import client_for, eventually
from tests.support.lifespan import running

RESUME = Policy(on_unknown="resume", keep_request=True)
STEPS = ["order", "charge", "mail"]


def user(request: Request):
    if case := recovering(request):
        return case.caller
    if "authorization" not in request.headers:
        raise HTTPException(401)
    return request.headers["authorization"].removeprefix("Bearer ")


class Shop:
    """`faults` lists points such as "before charge" and "after mail". Each raises once."""

    def __init__(self, store, *, caller=user, dependency=False, policy=RESUME, **options):
        self.effects, self.faults, self.events, self.cases = [], [], [], Cases(store)
        self.app = FastAPI(dependencies=[Depends(Idempotent(policy, caller=caller))] if dependency else [])
        options = {"recover_every": 0.02, "on_event": self.events.append} | options
        options |= {} if dependency else {"caller": caller, "policy": policy}
        self.app.add_middleware(IdempotencyMiddleware, store=store, **options)
        self.app.post("/checkout", status_code=201)(self.checkout)

    async def checkout(self, cart: dict):
        for name in STEPS:
            await operation().step(name, self.act, name, on_unknown=lambda op, name=name: self.check(name))
        return cart

    def act(self, name):
        self.fail_at(f"before {name}")
        self.effects.append(name)
        self.fail_at(f"after {name}")

    def check(self, name):
        return Done() if name in self.effects else NotDone()

    def fail_at(self, point):
        if point in self.faults:
            self.faults.remove(point)
            raise TimeoutError

    async def post(self, *faults, app=None, path="/checkout"):
        self.faults += faults
        headers = {"Idempotency-Key": "k", "Authorization": "Bearer ann"}
        return await client_for(app or self.app, headers=headers).post(path, json={"total": 5})

    async def event(self, kind):
        return await eventually(lambda: next((each for each in self.events if each.kind == kind), None))

    async def case(self):
        return await self.cases.get("k", caller="ann")

    @contextlib.asynccontextmanager
    async def serving(self):
        async with running(self.app):
            yield self
