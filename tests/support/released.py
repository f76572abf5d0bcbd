"""The first release, unpacked from git, so that a test can run its workers beside today's on one store.

Import `serve_released` into the test module or a conftest.py:

    with serve_released("tests.http.served:app", env={"STORE": redis_url}) as old:
        httpx.post(f"{old.url}/pay", ...)

The app's module comes from this checkout, and the `idempotency` that it imports is the released one.
"""

import os
import subprocess
import sys

import pytest

from tests.support.servers import ROOT, Process, free_port, program

RELEASED = "4d9046f"


class ReleasedUvicorn(Process):
    """A server whose working directory is `tree`. Python looks there first, and so finds the released package."""

    def __init__(self, tree, app, *options, env=None):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [sys.executable, "-m", "uvicorn", app, "--port", port, "--log-level", "warning", *options]
        env = {**(env or {}), "PYTHONPATH": os.pathsep.join((str(tree), str(ROOT)))}
        super().__init__(command, port, env=env, cwd=tree)


@pytest.fixture(scope="session")
def serve_released(tmp_path_factory):
    """A function with the arguments of `Uvicorn`, which serves an app on the released package."""
    archive = subprocess.run([program("git"), "archive", RELEASED, "idempotency"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"commit {RELEASED} is not in this checkout: {archive.stderr.decode()}")
    tree = tmp_path_factory.mktemp("released")
    subprocess.run([program("tar"), "-x", "-C", tree], input=archive.stdout, check=True)
    return lambda app, *options, env=None: ReleasedUvicorn(tree, app, *options, env=env)
