"""`idempotency doctor`: whether a store can keep the promise. It writes nothing."""

import click

from idempotency._cli.options import Shared, shared_options
from idempotency._cli.output import Exit, emit, say
from idempotency.stores._open import backend_of


@click.command()
@shared_options
async def doctor(shared: Shared) -> int | None:
    """Check that the store is reachable and will keep its records.

    Use the app's own URL and prefix. Exits with 1 if it finds a problem, and 5 if a server is out of reach.
    """
    store = backend_of(shared.open())
    try:
        servers = await store.diagnose()
    finally:
        await store.aclose()

    for server, findings in servers.items():
        if not shared.json:
            say(server)
        for finding in findings:
            if shared.json:
                emit(finding, server=server)
                continue
            say(f"  {finding.result:10}  {finding.check:12}  {finding.detail}")
            if finding.remedy:
                say(f"{'':28}{finding.remedy}")
    problems = {each.check for findings in servers.values() for each in findings if each.result == "problem"}
    return Exit.STORE if "reachability" in problems else Exit.ATTENTION if problems else None
