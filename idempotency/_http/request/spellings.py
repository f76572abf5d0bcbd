"""One delivery of a webhook that may be recorded under several spellings of its path.

The id of such an operation includes the path as it was sent, and that is part of the stored format. So `/hook` and
`/api/hook` each have a record of their own, even where they reach one handler. To run only once, a request first
claims its own record and then reads the others. Of two requests that race, at least one therefore sees the other. It
gives its claim back, and goes to the record that it saw.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from idempotency._core.errors import StoreError
from idempotency._core.identity import operation_id
from idempotency._core.transitions import Ending
from idempotency._engine.claim import Claim, Denied, Replayed
from idempotency._engine.engine import Engine
from idempotency._engine.records import read
from idempotency._engine.run import Run
from idempotency._http.routing.rules import Plan

# Two requests can see each other, and both give way. After this many tries the sender is told to come back.
_MAX_TRIES = 3


async def begin_under_any(
    engine: Engine, plan: Plan, claim_for: Callable[[Plan], Awaitable[Claim]]
) -> tuple[Claim, Run | Replayed | Denied]:
    """`Engine.begin`, under the one of the plan's paths that has a record, or else under the first."""
    path = plan.paths[0]
    for _ in range(_MAX_TRIES):
        claim = await claim_for(replace(plan, paths=(path,)))
        answer = await engine.begin(claim)
        # Only the request that makes a record has to look for others.
        if not isinstance(answer, Run) or answer.before is not None or answer.unprotected:
            return claim, answer
        try:
            found = await _recorded(engine, claim, [each for each in plan.paths if each != path])
            if found is None:
                return claim, answer
        except BaseException as error:
            if claim.or_run and isinstance(error, StoreError):
                engine.reporter.store_error(claim.name, error)
                answer.unprotected = True
                return claim, answer
            answer.withdraw()
            raise
        answer.end(Ending("rejected"))
        await answer.save()
        path = found
    return claim, Denied("in_flight", claim.record)


async def _recorded(engine: Engine, claim: Claim, paths: Sequence[str]) -> str | None:
    """The first of these paths under which the delivery has a record."""
    store, record = engine.store, claim.record
    names = [operation_id(store.prefix, record.caller, f"{record.method} {path}", record.key) for path in paths]
    found = await asyncio.gather(*(read(store, name) for name in names))
    return next((path for path, seen in zip(paths, found, strict=True) if seen is not None), None)
