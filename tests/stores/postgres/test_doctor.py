import json

import pytest
from click.testing import CliRunner

from idempotency._cli.doctor import doctor
from idempotency.stores._postgres.schema import DEFINITION
from tests.stores.tools import Shop, refused, replays
from tests.support.databases import PostgresServer
from tests.support.servers import free_port


def examine(url):
    """The exit code, and the findings by check."""
    result = CliRunner().invoke(doctor, ["--store", url, "--json"], catch_exceptions=False)
    findings = {each["check"]: each for each in map(json.loads, result.stdout.splitlines())}
    assert all(each["remedy"] for each in findings.values() if each["result"] != "ok")
    assert "s3cret" not in result.output
    return result.exit_code, findings


def test_sound_server_passes(victim):
    victim.sql(DEFINITION)
    victim.configure("fsync", "on")
    code, findings = examine(victim.url)
    assert code == 0
    assert {check for check, each in findings.items() if each["result"] != "ok"} == {"replicas"}


def test_doctor_creates_nothing(shared_postgres, pgbouncer_url):
    assert examine(pgbouncer_url)[1]["schema"]["result"] == "warning"
    assert shared_postgres.sql("SELECT to_regclass('idempotency_records')") == [(None,)]


@pytest.mark.parametrize(
    ("setting", "value", "check", "result"),
    [
        ("fsync", "off", "fsync", "problem"),
        ("synchronous_commit", "off", "commits", "warning"),
        ("default_transaction_read_only", "on", "writes", "problem"),
        ("autovacuum", "off", "vacuum", "warning"),
    ],
)
def test_unsafe_setting_is_named_in_the_remedy(victim, setting, value, check, result):
    victim.configure(setting, value)
    finding = examine(victim.url)[1][check]
    assert finding["result"] == result
    assert setting in finding["remedy"]


@pytest.mark.parametrize(
    ("harm", "check"),
    [
        ("REVOKE UPDATE, DELETE ON idempotency_records FROM app", "permissions"),
        ("REVOKE ALL ON PROCEDURE idempotency_apply_v1 FROM PUBLIC", "permissions"),
        ("ALTER TABLE idempotency_records SET UNLOGGED", "schema"),
    ],
)
def test_statement_in_the_remedy_mends_the_problem(shared_postgres, app_url, harm, check):
    shared_postgres.sql(f"{DEFINITION}; GRANT ALL ON idempotency_records TO app; {harm}")
    finding = examine(app_url)[1][check]
    assert finding["result"] == "problem"
    shared_postgres.sql(finding["remedy"].removeprefix("Run: "))
    assert examine(app_url)[1][check]["result"] == "ok"


@pytest.mark.parametrize("query", ["", "?search_path=absent"])
def test_role_that_cannot_create_the_table_is_sent_to_the_schema_command(app_url, query):
    code, findings = examine(app_url + query)
    assert code == 1
    assert "`idempotency schema`" in findings["permissions"]["remedy"]


async def test_standby_is_a_problem_and_serves_only_replays(victim):
    async with Shop(victim.url) as shop:
        paid = await shop.pay("paid")
    with PostgresServer("fsync=off", standby_of=victim) as standby:
        async with Shop(standby.url) as shop:
            [findings] = (await shop.store._backend.diagnose()).values()
            assert any(each.result == "problem" and "standby" in each.detail for each in findings)
            assert replays(await shop.pay("paid"), paid)
            assert refused(await shop.pay("new"))
            assert not shop.effects


def test_server_out_of_reach_is_a_finding():
    code, findings = examine(f"postgresql://app:s3cret@127.0.0.1:{free_port()}/shop")
    assert code == 5
    assert "refused" in findings["reachability"]["detail"]
