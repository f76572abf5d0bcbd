"""What releases of click do differently, and the command line must not."""

import pytest


async def test_no_arguments_is_bad_usage_and_shows_the_help(invoke):
    result = await invoke("", exits=2)
    assert result.stdout == ""
    assert "Commands:" in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("status --older-than soon", "'--older-than': give a duration"),
        ("release k --reason ' '", "'--reason': it can't be empty"),
    ],
)
async def test_bad_value_names_its_option_and_the_remedy(invoke, line, message):
    assert message in (await invoke(line, exits=2)).stderr
