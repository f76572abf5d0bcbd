"""Finds one operation from its id or key, and lists those that a filter matches."""

import re
from collections.abc import AsyncGenerator, AsyncIterator
from typing import NamedTuple

from idempotency._cases import reading
from idempotency._cases.case import Case
from idempotency._cases.describing import describe, describe_entry
from idempotency._cases.filters import Filter, endpoint, unquoted
from idempotency._core import casework
from idempotency._core.errors import ConflictError, NotFoundError, UnreadableError
from idempotency._core.identity import CALL, guard_space, operation_id
from idempotency._engine.records import Seen, as_seen
from idempotency._engine.reporter import logger
from idempotency.stores._backend import Backend, Due, Entry


class Found(NamedTuple):
    """An operation, and the entry from which it was read."""

    case: Case
    entry: Entry


class Progress(NamedTuple):
    """One record's worth of a listing. `case` is None if it did not match. The listing can go on after `place`."""

    case: Case | None
    place: Due | None


async def find(store: Backend, key: str | Case, caller: str | None, route: str | None = None) -> Found:
    """The operation that an id, a key or a `Case` names, in any state. Raises NotFoundError or ConflictError."""
    if isinstance(key, Case):
        text, found, same_key = key.id, await _read(store, [key.id], caller), []
    else:
        text, found = key, await _read(store, _possible_ids(store, key, caller, route), caller)
        # A key that `Policy.key` found has a path in its id, so without the route it must be sought among the cases.
        same_key = [] if found else [case async for case in listed(store, Filter(route=route)) if case.key == key]
    if found:
        return found

    theirs = [case for case in same_key if case.caller == caller]
    if len(theirs) > 1:
        raise ConflictError(f"Several routes have that key. Give an id: {', '.join(c.id for c in theirs[:5])}.")
    if theirs:
        return await find(store, theirs[0], None)
    hint = (
        "Check the caller and the prefix, or give its id. A webhook's key needs its route: 'POST /path'. "
        "A guarded call's needs the guard's name as its route."
    )
    if same_key:
        hint = f"Caller {same_key[0].caller!r} has one." if same_key[0].caller else "There is one without a caller."
    raise NotFoundError(f"No operation {text!r}{f' for caller {caller!r}' if caller else ''}. {hint}")


async def listed(store: Backend, wanted: Filter) -> AsyncIterator[Case]:
    """Every case that the filter matches, once."""
    async for case, _ in walk(store, wanted):
        if case is not None:
            yield case


async def walk(store: Backend, wanted: Filter, after: Due | None = None) -> AsyncGenerator[Progress, None]:
    """A listing that also reports what it passes over, so that its reader can stop at any time and go on later."""
    seen: set[str] = set()
    if wanted.search is not None:
        ids = _possible_ids(store, wanted.search, wanted.caller, wanted.route)
        if found := await _read(store, ids, wanted.caller):
            seen.add(found.case.id)
            if after is None and _matches_directly(store, wanted, found):
                yield Progress(found.case, None)
            # An id names one operation, and so does a key with its caller. A key alone may be other callers' too.
            if wanted.caller is not None or found.case.id == wanted.search.strip().lower():
                return

    steps = _released(store, wanted) if wanted.state == "released" else _indexed(store, wanted, after)
    async for case, place in steps:
        if case is None or case.id in seen:
            yield Progress(None, place)
        else:
            seen.add(case.id)
            yield Progress(case, place)


def released_case(name: str, seen: Seen, wanted: Filter) -> Case | None:
    """The operation, if it is released and passes the filter. Its age is counted from the release."""
    record, now = seen.record, seen.now
    if not casework.is_released(record):
        return None
    case = describe(name, record, now)
    age = max(0, now - record.settlements[-1].at) / 1000
    return case if wanted.admits(case, age) and wanted.finds(case) else None


def warn_of_unreadable(scan: reading.Scan) -> None:
    if scan.unreadable:
        logger.warning(
            "Records that can't be read were passed over: %d. Supply every encryption key, or upgrade.",
            len(scan.unreadable),
        )


async def _indexed(store: Backend, wanted: Filter, after: Due | None) -> AsyncIterator[Progress]:
    async for page in reading.indexed(store, after):
        for place, entry in page.entries:
            case = None if entry is None else describe_entry(store, place.name, entry)
            yield Progress(case if case is not None and wanted.matches(case) else None, place)


async def _released(store: Backend, wanted: Filter) -> AsyncIterator[Progress]:
    # A released operation needs no attention, so it is not in the index.
    scan = reading.Scan(store)
    async for batch in scan.batches():
        for name, seen in batch:
            if case := released_case(name, seen, wanted):
                yield Progress(case, None)
        yield Progress(None, None)
    warn_of_unreadable(scan)


def _matches_directly(store: Backend, wanted: Filter, found: Found) -> bool:
    """An operation that a search names exactly is listed even if it is settled, unless a state was asked for."""
    case, entry = found
    if wanted.state != "released":
        return wanted.state in (None, case.state) and wanted.admits(case, case.age)
    try:
        return released_case(case.id, as_seen(store, case.id, entry), wanted) is not None
    except UnreadableError:
        return False


def _possible_ids(store: Backend, text: str, caller: str | None, route: str | None) -> list[str]:
    # The id goes first, so that no client can put its own operation in the way by using an id as its key.
    ids = [text.strip().lower()] if re.fullmatch(r"\s*[0-9a-fA-F]{32}\s*", text) else []
    route = endpoint(route or "")
    name = route.removeprefix(f"{CALL} ")
    # A route with no method and no path is a guard's name, and a request with the same key is not what was asked for.
    is_guard = name and " " not in name and not name.startswith("/")
    for spelling in dict.fromkeys((text, unquoted(text))):
        for key_space in [guard_space(name)] if is_guard else dict.fromkeys((route, "")):
            ids.append(operation_id(store.prefix, caller, key_space, spelling))
    return ids


async def _read(store: Backend, ids: list[str], caller: str | None) -> Found | None:
    """The first of these operations that exists and is the caller's."""
    for name in ids:
        if entry := await store.get(name):
            case = describe_entry(store, name, entry)
            if caller in (None, case.caller) or not case.key:  # An unreadable record shows neither.
                return Found(case, entry)
    return None
