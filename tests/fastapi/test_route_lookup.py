"""The middleware finds a request's route before the router does. If they disagree, the wrong rules apply."""

import random
import re

import pytest
from fastapi import APIRouter, Depends, FastAPI

from idempotency import IdempotencyMiddleware, Policy
from idempotency.fastapi import Idempotent
from tests.support.asgi import client_for
from tests.support.versions import release_of

SEGMENTS = ["a", "b", "1", "a.b", "", "{}", "{}", "{:int}", "{:float}", "{:uuid}", "{:path}", "x{}", "{}.json"]
VALUES = ["a", "b", "1", "1.5", "a.b", "", "xa", "a.json", "0" * 32, "a\n", "é", "{p}", "a/b"]
METHODS = ["POST", "PUT", "PATCH"]
# Under the root path `/a`, older releases read `/a.b` as `.b`, and answer 404 where we expected a route.
CUTS_ROOT_WITHIN_A_SEGMENT = release_of("starlette") < (0, 42)


class RandomApp:
    """Each route has its own dependency, which raises if the middleware expected another, and its own key."""

    def __init__(self, seed):
        self.random, self.count, self.templates, self.ran = random.Random(seed), 0, [], []
        self.app = FastAPI(openapi_url=None)
        self.add_route(self.app, "")
        self.fill(self.app, "", 0)
        self.app.add_middleware(IdempotencyMiddleware, store="memory://")

    def template(self, choices, most):
        self.count += 1
        segments = self.random.choices(choices, k=self.random.randint(1, most))
        return "".join("/" + each.replace("{", f"{{p{self.count}_{n}") for n, each in enumerate(segments))

    def fill(self, owner, above, depth):
        for _ in range(self.random.randint(2, 6)):
            kind = self.random.choice(["route"] * 3 + ["include", "mount", "host"] if depth < 2 else ["route"])
            prefix = self.random.choice(["", *(self.template(["a", "b", "{}", "{:int}"], 2) for _ in range(3))])
            if kind == "route":
                self.add_route(owner, above)
            elif kind == "include":
                # FastAPI refuses to include a router without a prefix if it has a mount without one.
                prefix = prefix or "/a"
                owner.include_router(self.fill(APIRouter(), above + prefix, depth + 1), prefix=prefix)
            elif kind == "mount":
                owner.mount(prefix, self.fill(FastAPI(openapi_url=None), above + prefix, depth + 1))
            else:
                owner.host("one.test", self.fill(FastAPI(openapi_url=None), above, depth + 1))
        return owner

    def add_route(self, owner, above):
        path = self.template(SEGMENTS, 3)
        name = str(self.count)
        self.templates.append(above + path)
        dependency = Depends(Idempotent(Policy(key=lambda request: f"{name} {len(self.ran)}")))

        async def handler(operation=dependency):
            self.ran.append((name, operation.key.split()[0]))

        owner.add_api_route(path, handler, methods=self.random.sample(METHODS, self.random.randint(1, 2)))

    def request(self):
        path = re.sub(r"\{.*?\}", lambda _: self.random.choice(VALUES), self.random.choice(self.templates))
        root = self.random.choice(["", "", "/root", "/a"])
        return {
            "type": "http",
            "method": self.random.choice(METHODS),
            "path": self.random.choice([root, root, ""]) + path + self.random.choice(["", "", "", "/", "\n"]),
            "root_path": root,
            "query_string": b"",
            "headers": [(b"host", self.random.choice([b"one.test", b"two.test"]))],
        }


# In the last three, a path without the server's root path reaches a mounted app's `path` parameter.
@pytest.mark.parametrize("seed", [*range(40), 65, 438, 576])
async def test_middleware_and_router_pick_the_same_route(seed):
    made, started = RandomApp(seed), []

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        if "status" in message:
            started.append(message)

    for _ in range(150):
        scope = made.request()
        await made.app(dict(scope), receive, send)
        # A request that reaches no route must not have been taken for one that does.
        reached, labelled = started[-1]["status"] == 200, b"idempotency-outcome" in dict(started[-1]["headers"])
        assert reached == labelled or (labelled and CUTS_ROOT_WITHIN_A_SEGMENT), scope
    assert made.ran and all(handler == policy for handler, policy in made.ran)


@pytest.mark.parametrize("path", ["/pay", "/admin/pay", "/administer"])
async def test_host_in_an_included_router_takes_the_paths_that_fastapi_gives_it(path):
    async def answer(protected):
        dependencies = [Depends(Idempotent())] if protected else []
        app, admin, included = FastAPI(), FastAPI(), APIRouter()
        admin.add_api_route("/pay", lambda: "admin", methods=["POST"], dependencies=dependencies)
        included.host("one.test", admin)
        app.include_router(included, prefix="/admin")
        app.add_api_route("/{rest:path}", lambda: "shop", methods=["POST"], dependencies=dependencies)
        if protected:
            app.add_middleware(IdempotencyMiddleware, store="memory://")
        async with client_for(app) as client:
            response = await client.post(f"http://one.test{path}", headers={"Idempotency-Key": "k"})
        return response.status_code, response.json()

    assert await answer(protected=True) == await answer(protected=False)
