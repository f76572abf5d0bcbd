import sys
from importlib.util import find_spec

from idempotency._core.errors import missing_extra


def main() -> None:
    if not (find_spec("click") and find_spec("rich")):
        print(missing_extra("cli"), file=sys.stderr)
        sys.exit(2)

    from idempotency._cli.group import cli

    cli(prog_name="idempotency")
