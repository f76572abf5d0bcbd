import asyncio
import json
import shlex
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from idempotency._cli.group import cli
from tests.support.versions import KEEPS_STREAMS_APART


@pytest.fixture(params=["sqlite", "redis", "postgres_store"])
def store_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def invoke(monkeypatch):
    """Runs a command line, checks its exit code, and returns click's result with `objects` for --json."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    clean = dict.fromkeys(
        ("IDEMPOTENCY_STORE", "IDEMPOTENCY_PREFIX", "IDEMPOTENCY_ENCRYPTION_KEYS", "FORCE_COLOR", "TTY_COMPATIBLE")
    )

    async def invoke(line, exits=0, **env):
        runner = CliRunner() if KEEPS_STREAMS_APART else CliRunner(mix_stderr=False)
        result = await asyncio.to_thread(
            runner.invoke, cli, shlex.split(line), env=clean | env, catch_exceptions=False, color=True
        )
        if not KEEPS_STREAMS_APART:
            both = result.stdout + result.stderr
            result = SimpleNamespace(
                exit_code=result.exit_code, stdout=result.stdout, stderr=result.stderr, output=both
            )
        assert result.exit_code == exits, result.output
        if "--json" in line:
            result.objects = [json.loads(each) for each in result.stdout.splitlines()]
        return result

    return invoke


@pytest.fixture
def run(invoke, store, store_url):
    """`invoke`, on the test's store."""
    return lambda line, exits=0, **env: invoke(
        line, exits, IDEMPOTENCY_STORE=store_url, IDEMPOTENCY_PREFIX=store._backend.prefix, **env
    )
