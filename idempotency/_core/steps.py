"""The rules about steps, as pure functions.

    (not listed) -> running -> done
                       |-> unknown -> running (rerun, or a check said that it had not happened)
                       |          '-> done    (a check or a person said that it had)
                       '-> as it was before (the call provably did nothing)

A record lists a step exactly when it has taken effect or may have. A step's start is stored before its function is
called, so a step that is not listed has done nothing. A step that is listed without a result is in doubt, and its
`remedy` says what may settle that. One that only a person can settle is *held*.
"""

from typing import Literal

from msgspec.structs import replace

from idempotency._core.record import Record, Remedy, Step

MAX_STEPS = 200
MAX_RESULT_BYTES = 256 * 1024


def find(record: Record, name: str) -> Step | None:
    return next((step for step in record.steps if step.name == name), None)


def in_doubt(record: Record) -> Step | None:
    return next((step for step in record.steps if step.state == "unknown"), None)


def held(record: Record, now: int) -> Step | None:
    """The first step that keeps the handler from running until a person settles it."""
    return next((step for step in record.steps if step.state == "unknown" and needs_a_person(step, now)), None)


def needs_a_person(step: Step, now: int) -> bool:
    return step.remedy in ("hold", "result") or (step.remedy == "rerun" and now >= step.rerun_until)


def next_move(
    step: Step | None, remedy: Remedy, rerun_within: int, now: int
) -> Literal["call", "reuse", "check", "hold"]:
    """What a handler that reaches a step does. `remedy` and `rerun_within` are what its code says today."""
    if step is None:
        return "call"
    if step.state == "done":
        return "reuse"
    if needs_a_person(step, now):
        return "hold"
    if remedy == "check" and step.remedy != "transaction":
        return "check"
    # A call made by other code may not have sent the key, or written the receipt, that makes a second call safe.
    if remedy != step.remedy or (remedy == "rerun" and now >= step.started + rerun_within):
        return "hold"
    return "call"


def started(earlier: Step | None, name: str, remedy: Remedy, rerun_within: int, now: int) -> Step:
    """The target's memory of a key runs from the first call, so a second call keeps the first one's times."""
    if earlier is not None:
        return replace(earlier, state="running", ended=0)
    return Step(name, "running", remedy, now, rerun_until=now + rerun_within if remedy == "rerun" else 0)


def finished(step: Step, result: bytes, now: int) -> Step:
    return replace(step, state="done", ended=now, result=result, cause="")


def doubted(step: Step, cause: str, now: int) -> Step:
    return replace(step, state="unknown", ended=now, cause=cause)


def left_to_a_person(step: Step) -> Step:
    return step if step.remedy == "result" else replace(step, remedy="hold")


def without_usable_result(step: Step, cause: str, now: int) -> Step:
    """The step took effect, so nothing may run it again, but only a person can say what it returned."""
    return replace(doubted(step, cause, now), remedy="result")


def has_room(record: Record, name: str, result: bytes) -> bool:
    return len(result) + sum(len(step.result) for step in record.steps if step.name != name) <= MAX_RESULT_BYTES


def put(record: Record, name: str, step: Step | None) -> Record:
    """The record with `step` under that name, or with no such step for None."""
    new = () if step is None else (step,)
    for index, listed in enumerate(record.steps):
        if listed.name == name:
            return replace(record, steps=record.steps[:index] + new + record.steps[index + 1 :])
    return replace(record, steps=record.steps + new)


def interrupted(record: Record, cause: str, now: int) -> Record:
    """The record once its attempt has stopped: a step that was still running is in doubt."""
    if not record.steps:
        return record
    return replace(
        record, steps=tuple(doubted(step, cause, now) if step.state == "running" else step for step in record.steps)
    )


def released(listed: tuple[Step, ...]) -> tuple[Step, ...]:
    """The steps that remain when what was in doubt did not happen."""
    return tuple(step for step in listed if step.state == "done" or step.remedy == "result")


def without_results(listed: tuple[Step, ...]) -> tuple[Step, ...]:
    return tuple(replace(step, result=b"") for step in listed)
