from tests.cases.checkout import Checkout
from tests.cases.shop import Shop


async def test_a_bulk_release_passes_over_a_success_and_says_so(store, run):
    shop = Checkout(store)
    await shop.post("mailed", "mail")
    await shop.post("uncharged", "provider")
    assert "checkout:send_mail" in (await run("status")).stdout
    [case] = (await run("cases --where tests.cases.checkout:charge --json")).objects
    assert case["key"] == "uncharged"

    command = "release --cause ConnectionRefusedError --reason outage"
    assert "1 passed over" in (await run(f"{command} --dry-run", exits=4)).stdout
    result = await run(command, exits=4)
    assert result.stdout.endswith("1 of 2 cases released; 1 passed over for holding a success.\n")
    assert "'mailed'): It holds a success" in result.stderr
    for key in ("mailed", "uncharged"):
        await shop.post(key)
    assert shop.orders == ["mailed", "uncharged"]

    assert "had answered 201" in (await run("release mailed --reason 'its commit failed'")).stdout


async def test_cases_are_assigned_singly_or_in_bulk_and_found_again(store, run):
    for key in "ab":
        await Shop(store).post(key, then="raise", note=f"ch_{key}")
    await run("assign a", exits=2)
    await run("assign --to finance", exits=2)
    assert "2 of 2 cases assigned" in (await run("assign --cause TimeoutError --to finance --by ann")).stdout
    assert "already assigned to finance" in (await run("assign a --to finance")).stdout
    await run("assign b --nobody --reason 'not ours'")

    for option, key in [("--assignee Finance", "a"), ("--unassigned", "b"), ("--search CH_B", "b")]:
        assert [each["key"] for each in (await run(f"cases {option} --json")).objects] == [key]
    assert "finance" in (await run("cases")).stdout
    shown = (await run("show b")).stdout
    assert shown.index("to finance by ann") < shown.index("not ours")


async def test_released_operations_are_listed_and_purged(store, run):
    for key in "ab":
        await Shop(store).post(key, then="raise")
    await run("release a --reason bug")

    [row] = (await run("cases --state released")).stdout.splitlines()[1:]
    assert row.split()[1] == "released"
    assert "Would purge 1 released record" in (await run("purge --dry-run")).stdout
    assert (await run("purge --json")).objects == [{"purged": 1, "dry_run": False}]
    assert "Nothing to purge" in (await run("purge")).stdout
    await run("show b")


async def test_a_wrong_prefix_is_said_to_hold_no_record_at_all(store, run):
    await Shop(store).post("completed")
    for command, exits in [
        ("status --check", 0),
        ("cases", 0),
        ("cases --json", 0),
        ("show k", 3),
        ("release --all --reason x", 0),
        ("purge", 0),
        ("erase --caller acme", 0),
    ]:
        assert "no record at all under prefix 'typo'" in (await run(f"{command} --prefix typo", exits)).output
        assert "no record at all" not in (await run(command, exits)).output


async def test_status_needs_no_permission_to_scan(own_redis, invoke):
    own_redis.call("ACL", "SETUSER", "default", "-scan")
    assert "No open cases" in (await invoke(f"status --store {own_redis.url}")).stdout
