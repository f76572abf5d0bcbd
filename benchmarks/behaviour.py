"""What this library and four others do when the same work comes twice. The README's table of alternatives is from here.

Each call is made by a new process, on a Redis and a PostgreSQL that this script starts. Every library has its default
settings, except for a lease of one second where it has one. With steps, each has a check function that asks the ledger.
The figures are counts of real effects.
"""

import argparse
import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial

import httpx
import redis
from fastapi import FastAPI

from benchmarks.contenders import PEERS, layer
from benchmarks.guards import STEPS, dbos_workflow, powertools_function
from idempotency import Done, NotDone, Policy, operation
from tests.support.databases import PostgresServer
from tests.support.servers import RedisServer

LEASE = 1
FOR_FUNCTIONS = ("Powertools", "DBOS")
LIBRARIES = ("ours", "ours, with steps", *PEERS, *FOR_FUNCTIONS)
# What differs in the first call, and in the second.
SCENARIOS = {
    "a plain retry": ({}, {}),
    "an exception after the charge": ({"fault": "raise"}, {}),
    "kill -9 after the charge": ({"fault": "kill"}, {}),
    "another amount": ({}, {"amount": 2}),
    "another user's token": ({}, {"token": "other"}),
}


def effect(name, call):
    with redis.Redis.from_url(call["redis"]) as ledger:
        ledger.hincrby(f"ledger:{call['key']}", name)
    if name == "charge" and call["fault"] == "raise":
        raise TimeoutError
    if name == "charge" and call["fault"] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)


def check(name, call, op):
    with redis.Redis.from_url(call["redis"]) as ledger:
        return Done() if ledger.hexists(f"ledger:{call['key']}", name) else NotDone()


async def over_http(library, call):
    app, has_steps = FastAPI(), library == "ours, with steps"
    middleware, options = layer("ours" if has_steps else library, call["redis"])
    if library == "idemkit":
        import idemkit

        options["config"] = idemkit.HttpConfig(lease_ttl_seconds=LEASE)
    elif library.startswith("ours"):
        options["policy"] = Policy(lease=LEASE, on_unknown="resume" if has_steps else "hold")
    app.add_middleware(middleware, **options)

    @app.post("/checkout")
    async def checkout(cart: dict):
        for name in STEPS:
            if has_steps:
                await operation().step(name, effect, name, call, on_unknown=partial(check, name, call))
            else:
                effect(name, call)
        return cart

    headers = {"Idempotency-Key": call["key"], "Authorization": f"Bearer {call['token']}"}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop.test") as client:
        response = await client.post("/checkout", json={"amount": call["amount"]}, headers=headers)
    return f"{response.status_code} {response.json().get('code', '')}".strip()


def as_function(library, call):
    message = {"id": call["key"], "amount": call["amount"]}
    if library == "Powertools":
        powertools_function(call["redis"], lambda message: [effect(name, call) for name in STEPS], LEASE)(message)
    else:
        with dbos_workflow(call["postgres"], lambda message, name: effect(name, call)) as workflow:
            workflow(message)
    return "returns"


def make(call):
    warnings.simplefilter("ignore")
    logging.disable()
    library = call["library"]
    try:
        return as_function(library, call) if library in FOR_FUNCTIONS else asyncio.run(over_http(library, call))
    except Exception as error:
        return f"raises {type(error).__name__}"


def play(call, first, second):
    command = [sys.executable, "-m", "benchmarks.behaviour", "--call"]
    subprocess.run([*command, json.dumps(call | first)], stdout=subprocess.DEVNULL, timeout=60)
    if first:
        time.sleep(2 * LEASE)
    retry = subprocess.run([*command, json.dumps(call | second)], stdout=subprocess.PIPE, timeout=60, check=True)
    with redis.Redis.from_url(call["redis"]) as ledger:
        counts = [int(count or 0) for count in ledger.hmget(f"ledger:{call['key']}", STEPS)]
    return f"{'/'.join(map(str, counts))}, {retry.stdout.decode().splitlines()[-1]}"


def compare():
    print(
        f"| Orders/charges/mails, and the second answer | {' | '.join(LIBRARIES)} |\n|{'---|' * (1 + len(LIBRARIES))}"
    )
    with tempfile.TemporaryDirectory() as directory, RedisServer(directory) as store, PostgresServer() as database:
        usual = {"redis": store.url, "postgres": database.url, "amount": 1, "token": "first", "fault": None}
        for scenario, (first, second) in SCENARIOS.items():
            cells = [
                "no HTTP"
                if "token" in second and library in FOR_FUNCTIONS
                else play(usual | {"library": library, "key": os.urandom(8).hex()}, first, second)
                for library in LIBRARIES
            ]
            print(f"| {scenario} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.behaviour", description=__doc__)
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    if one := parser.parse_args().call:
        print(make(one))
    else:
        compare()
