import subprocess
import sys

from tests.gateway.servers import Gateway, Node
from tests.stores.tools import run_cli

# The parent has idle connections when it forks. The children race on the same names, and close their stores.
FORK = """
import asyncio, os, sys
from idempotency import open_store
from idempotency.stores._backend import Write

async def race():
    for number in range(50):
        if isinstance(await store._backend.create(f"{number:032x}", Write(os.urandom(8), b"", None, None)), int):
            os.write(1, b"%d " % number)
    await store.aclose()

store = open_store(sys.argv[1], timeout=30)
asyncio.run(store._backend.get("f" * 32))
children = []
for _ in range(3):
    if not (child := os.fork()):
        asyncio.run(race())
        sys.exit()
    children.append(child)
assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]

import psycopg
with psycopg.connect(sys.argv[1]) as connection:
    assert connection.execute("SELECT query FROM pg_stat_activity WHERE application_name = 'idempotency'").fetchall()
assert asyncio.run(store._backend.get("0" * 32))
"""


def test_forked_children_leave_their_parents_connection_alone(postgres_url):
    done = subprocess.run([sys.executable, "-c", FORK, postgres_url], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert sorted(map(int, done.stdout.split())) == list(range(50))


def test_gateway_runs_once_and_its_cases_reach_the_command_line(pgbouncer_url, tmp_path):
    with (
        Node() as node,
        Gateway(
            "--upstream", node.url, store=pgbouncer_url, config="store_timeout = 10", directory=tmp_path
        ) as gateway,
    ):
        first, again = (gateway.ask("POST", "/payments", key="paid", body=b"1") for _ in range(2))
        gateway.ask("POST", "/drop", key="dropped")
        assert again.headers["Idempotent-Replayed"] == "true"
        assert again.content == first.content
        assert len(node.seen()) == 2
    _, cases, _ = run_cli(pgbouncer_url, "cases", "--prefix", gateway.prefix)
    assert [case["key"] for case in cases] == ["dropped"]
