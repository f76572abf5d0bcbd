import asyncio
import json
from urllib.parse import quote

import pytest
from click.testing import CliRunner

from idempotency._cli.group import cli
from idempotency._core.errors import NotSentError
from tests.stores.tools import name, write
from tests.support.versions import KEEPS_STREAMS_APART

TABLES = "SELECT schemaname FROM pg_tables WHERE tablename = 'idempotency_records'"


def command(*arguments):
    return CliRunner().invoke(cli, arguments, env={"IDEMPOTENCY_STORE": None}, catch_exceptions=False)


@pytest.mark.parametrize("isolation", ["read\\ committed", "serializable"])
async def test_workers_that_start_together_create_one_table(backend_for, shared_postgres, postgres_url, isolation):
    url, key = f"{postgres_url}?options=-c default_transaction_isolation={isolation}", name()
    results = await asyncio.gather(*(backend_for(url).create(key, write()) for _ in range(12)))
    assert sum(isinstance(result, int) for result in results) == 1
    assert shared_postgres.sql(TABLES) == [("public",)]


async def test_role_that_may_not_create_works_after_the_printed_sql(backend_for, shared_postgres, app_url):
    backend = backend_for(app_url)
    with pytest.raises(NotSentError, match="`idempotency schema`"):
        await backend.create(name(), write())
    printed = command("schema").stdout
    shared_postgres.sql(printed)
    with pytest.raises(NotSentError, match=r"permission denied.*`idempotency doctor`"):
        await backend.create(name(), write())
    shared_postgres.sql(printed.replace("-- GRANT", "GRANT"))
    assert isinstance(await backend.create(name(), write()), int)


def test_printed_sql_follows_the_urls_search_path(shared_postgres, postgres_url):
    printed = json.loads(command("--store", f"{postgres_url}?search_path=pay", "schema", "--json").stdout)
    shared_postgres.sql(f"CREATE SCHEMA pay; {printed['sql']}")
    assert printed["version"] == 1
    assert shared_postgres.sql(TABLES) == [("pay",)]


@pytest.mark.parametrize("schema", ["pay", 'It\'s "x"; $create$ %s \\'])
async def test_search_path_works_through_pgbouncer(backend_for, shared_postgres, pgbouncer_url, schema):
    quoted = '"' + schema.replace('"', '""') + '"'
    shared_postgres.sql(f"CREATE SCHEMA {quoted}")
    backend = backend_for(f"{pgbouncer_url}?search_path={quote(quoted)}")
    await backend.create(key := name(), write(due=0))
    assert [due.name for due in await backend.due()] == [key]
    assert shared_postgres.sql(TABLES) == [(schema,)]


async def test_nothing_is_left_in_a_pooled_session(backend_for, shared_postgres, shared_pgbouncer, pgbouncer_url):
    shared_postgres.sql("CREATE SCHEMA pay")
    await backend_for(f"{pgbouncer_url}?search_path=pay").create(name(), write())
    changed = "SELECT name FROM pg_settings WHERE source = 'session' AND name !~ '^(application|client|transaction)_'"
    with shared_postgres.connect(port=shared_pgbouncer.port, prepare_threshold=None) as other:
        assert [other.execute(changed).fetchall() for _ in range(20)] == [[]] * 20


async def test_table_later_in_the_search_path_is_not_shadowed(backend_for, shared_postgres, postgres_url):
    await backend_for(postgres_url).create(key := name(), write())
    shared_postgres.sql("CREATE SCHEMA pay")
    assert await backend_for(f"{postgres_url}?search_path=pay,public").get(key)


async def test_schema_that_does_not_exist_is_an_error(backend_for, postgres_url):
    with pytest.raises(NotSentError, match="search_path must name a schema that exists"):
        await backend_for(f"{postgres_url}?search_path=typo").get(name())


@pytest.mark.parametrize(
    ("comment", "message"),
    [
        ("NULL", "belongs to another program"),
        ("'asgi-idempotency schema 2'", "Upgrade"),
        ("'asgi-idempotency schema 1'", "`idempotency schema`"),
    ],
)
async def test_table_that_we_cannot_use_is_left_alone(backend_for, shared_postgres, postgres_url, comment, message):
    shared_postgres.sql(
        f"CREATE TABLE idempotency_records (key text); COMMENT ON TABLE idempotency_records IS {comment}"
    )
    with pytest.raises(NotSentError, match=message):
        await backend_for(postgres_url).create(name(), write())
    assert shared_postgres.sql("SELECT proname FROM pg_proc WHERE proname ~ '^idempotency'") == []


async def test_table_that_was_dropped_is_created_again(backend_for, shared_postgres, postgres_url):
    backend = backend_for(postgres_url)
    await backend.get(name())
    shared_postgres.sql("DROP TABLE idempotency_records")
    assert isinstance(await backend.create(name(), write()), int)


def test_commands_never_create_the_table(shared_postgres, postgres_url):
    result = command("status", "--store", postgres_url)
    assert result.exit_code == 5
    assert "search_path" in (result.stderr if KEEPS_STREAMS_APART else result.output)
    assert shared_postgres.sql(TABLES) == []


async def test_prefix_is_data(backend_for, shared_postgres, postgres_url):
    backend = backend_for(postgres_url, prefix="a--b/_.:c")
    await backend.create(name(), write())
    assert shared_postgres.sql("SELECT prefix FROM idempotency_records") == [("a--b/_.:c",)]
    assert [batch async for batch in backend_for(postgres_url, prefix="a--b/__:c").scan()] == []
