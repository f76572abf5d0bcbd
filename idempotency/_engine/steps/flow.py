"""The course of a step, written once for `op.step` and `op.sync.step`. It runs where the handler runs."""

import contextlib
import inspect
import sys
from typing import Any

from idempotency._core import results
from idempotency._core.results import UnusableResultError
from idempotency._core.verdicts import Done, NotDone, StillUnknown
from idempotency._engine.places import Place
from idempotency._engine.progress import inside_step
from idempotency._engine.run import Run
from idempotency._engine.steps.call import StepCall
from idempotency._engine.steps.receipt_visit import ReceiptVisit
from idempotency._engine.steps.visit import Stage, Visit


async def take_step(run: Run, operation: object, place: Place, call: StepCall) -> Any:
    if (outer := run.progress.enclosing_step()) is not None:
        raise RuntimeError(
            f"Step {call.name!r} is inside step {outer!r}. Take them one after the other, from the handler."
        )
    visit = Visit(run, call) if call.transaction is None else ReceiptVisit(run, call)
    token = inside_step.set((run.progress, call.name))
    try:
        with _span(run.name, call.name):
            value = await _result(run, operation, place, call, visit)
    except BaseException as error:
        place.soon(visit.leave, error)
        raise
    finally:
        inside_step.reset(token)
    place.soon(visit.leave, None)
    return value


async def _result(run: Run, operation: object, place: Place, call: StepCall, visit: Visit) -> Any:
    if isinstance(visit, ReceiptVisit):
        return await _result_in_transaction(run, place, call, visit)
    move = await place.on_loop(visit.enter())
    if move == "reuse":
        return await _reused(place, call, visit)
    if move == "check":
        verdict = await _ask_check(run, operation, place, call)
        if isinstance(verdict, Done):
            return await _stored(place, call, visit, verdict.result)
        await place.on_loop(visit.found_undone() if isinstance(verdict, NotDone) else visit.still_unknown())
        await place.on_loop(visit.start())
    visit.stage = Stage.CALLED
    value = await place.call(call.function, *call.args)
    if inspect.iscoroutine(value):  # As an unusable result it would prove an effect, and nobody could release the step.
        value.close()
        raise TypeError(
            f"Step {call.name!r} got a coroutine that was never awaited, so that work was not done. Await it in the "
            "function, or give the step the async function itself. `asyncio.to_thread` is for plain functions."
        )
    return await _stored(place, call, visit, value)


async def _result_in_transaction(run: Run, place: Place, call: StepCall, visit: ReceiptVisit) -> Any:
    from idempotency._engine.steps.transaction import Transaction  # It imports SQLAlchemy, which is an extra.

    with contextlib.closing(Transaction(run, place, call, visit)) as transaction:
        if await place.on_loop(visit.enter()) == "reuse":
            return await _reused(place, call, visit)
        return await _finished(place, call, visit, await transaction.result())


async def _reused(place: Place, call: StepCall, visit: Visit) -> Any:
    assert visit.earlier is not None
    visit.outcome = "reused"
    return await _decoded(place, call, visit, visit.earlier.result)


async def _stored(place: Place, call: StepCall, visit: Visit, value: object) -> Any:
    """The first attempt gets the decoded value too, so that it sees what a later attempt would."""
    try:
        result = results.encode(value)
    except UnusableResultError as error:
        await place.on_loop(visit.lacks_result(str(error)))
    return await _finished(place, call, visit, result)


async def _finished(place: Place, call: StepCall, visit: Visit, result: bytes) -> Any:
    decoded = await _decoded(place, call, visit, result)
    await place.on_loop(visit.finish(result))
    return decoded


async def _decoded(place: Place, call: StepCall, visit: Visit, result: bytes) -> Any:
    try:
        return call.decode(result)
    except UnusableResultError as error:
        await place.on_loop(visit.lacks_result(str(error)))


async def _ask_check(run: Run, operation: object, place: Place, call: StepCall) -> Done | NotDone | StillUnknown:
    assert call.check is not None
    try:
        verdict = await place.call(call.check, operation)
        if not isinstance(verdict, Done | NotDone | StillUnknown):
            raise TypeError(f"It must return Done, NotDone or StillUnknown, not {type(verdict).__name__}.")
        if isinstance(verdict, Done) and verdict.response is not None:
            raise TypeError("Done(value) gives a response. Give the step's result by keyword: Done(result=value).")
    except Exception:
        message = "The check function of step %r failed, so it stays in doubt in operation %s"
        run.keeper.reporter.error(message, call.name, run.name, exc_info=True)
        return StillUnknown()
    return verdict


def _span(operation: str, name: str) -> contextlib.AbstractContextManager[object]:
    """An app that has not set OpenTelemetry up gets no span. redis-py imports it whenever it is installed."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return contextlib.nullcontext()
    # What follows a colon in a name is usually an id, and would make every span's name different.
    span: contextlib.AbstractContextManager[object] = trace.get_tracer("idempotency").start_as_current_span(
        f"step {name.partition(':')[0]}", attributes={"idempotency.operation": operation, "idempotency.step": name}
    )
    return span
