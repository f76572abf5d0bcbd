from __future__ import annotations

import asyncio
import contextlib
import getpass
import re
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Self

import msgspec

from idempotency._cases import redelivery
from idempotency._cases.case import OPEN, Case, Change, Group, Status, describe, describe_unreadable, summary
from idempotency._core import transitions
from idempotency._core.errors import ConflictError, ContendedError, NotFoundError, StoreError, UnreadableError
from idempotency._core.identity import operation_id
from idempotency._core.policy import seconds, whole_number
from idempotency._core.record import Record, StoredResponse
from idempotency._core.verdicts import Reconcile
from idempotency._engine import responses
from idempotency._engine.arrival import take
from idempotency._engine.engine import Engine
from idempotency._engine.ownership import new_owner
from idempotency._engine.reconciling import reconcile, settlement
from idempotency._engine.records import Seen, as_seen, from_entry, read, to_write, update
from idempotency._engine.reporter import Reporter
from idempotency.stores._backend import Entry, Write
from idempotency.stores._open import backend_of, existing, open_store
from idempotency.stores._store import Store

if TYPE_CHECKING:
    from starlette.responses import Response

_FIRST_PAGE = 64
_BATCH = 200


class Cases:
    """Find operations that need attention, and settle them.

    Wherever a method takes `key`, it takes an operation's id or a `Case` too. A `Case` is settled only if no
    other attempt has begun since it was read, because the evidence was about that attempt.
    With `dry_run`, a method returns or raises as it would have, and writes nothing.
    Any method may raise StoreError; those that take `key` also NotFoundError and ConflictError.
    """

    def __init__(self, store: str | Store) -> None:
        self._store = backend_of(store if isinstance(store, Store) else existing(open_store(store)))
        self._engine = Engine(self._store, Reporter())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._engine.aclose()
        await self._store.aclose()

    async def status(self) -> Status:
        counts = dict.fromkeys((*OPEN, "running"), 0)
        ages: dict[tuple[str, str, str], list[float]] = {}
        async for name, entry in self._entries([due.name for due in await self._store.due()]):
            try:
                record = from_entry(self._store, name, entry)
                route, (state, cause, since) = record.route, summary(record, entry.now)
            except UnreadableError as error:
                route, state, cause, since = "", "unreadable", str(error), min(entry.written, entry.now)
            if state in counts:
                counts[state] += 1
            if since is not None:
                ages.setdefault((route, state, cause), []).append((entry.now - since) / 1000)
        groups = [
            Group(route=route, state=state, cause=cause, count=len(each), oldest_age=max(each))
            for (route, state, cause), each in ages.items()
        ]
        groups.sort(key=lambda group: (-group.count, -group.oldest_age))
        oldest = max((group.oldest_age for group in groups), default=None)
        return Status(counts=counts, oldest_age=oldest, groups=tuple(groups))

    async def list(
        self,
        *,
        state: str | None = None,
        route: str | None = None,
        cause: str | None = None,
        caller: str | None = None,
        older_than: float | timedelta | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[Case]:
        """Open cases, oldest first. `route` is a template or a path, with or without the method."""
        states = OPEN if state is None else (state.strip().lower(),)
        if states[0] not in (*OPEN, "running"):
            raise ValueError(f"state must be one of {', '.join(OPEN)} or running, not {state!r}")
        least_age = 0 if older_than is None else seconds("older_than", older_than, least=0)
        left = -1 if limit is None else whole_number("limit", limit, least=1)
        async for name, entry in self._indexed():
            case = self._describe(name, entry)
            if (
                case.state in states
                and (case.age or 0) >= least_age
                and caller in (None, case.caller)
                and (cause is None or cause.lower().split() == case.cause.lower().split())
                and (route is None or _endpoint(route) in _names_of_route(case))
            ):
                yield case
                if not (left := left - 1):
                    return

    async def get(self, key: str | Case, *, caller: str | None = None, route: str | None = None) -> Case:
        """An operation in any state. A settled one whose key came from `Policy.key` needs `route`: "POST /path"."""
        return self._describe(*await self._find(key, caller, route))

    async def confirm(
        self,
        key: str | Case,
        *,
        evidence: str,
        response: Response | None = None,
        caller: str | None = None,
        by: str | None = None,
        force: bool = False,
        dry_run: bool = False,
    ) -> Change:
        """It happened. Retries get `response`, or else the kept response, or else `response_unavailable`."""
        stored = None if response is None else await responses.compressed(responses.given_by_hand(response))
        return await self._settle("confirm", key, caller, _required("evidence", evidence), by, force, dry_run, stored)

    async def release(
        self,
        key: str | Case,
        *,
        reason: str,
        caller: str | None = None,
        by: str | None = None,
        force: bool = False,
        dry_run: bool = False,
    ) -> Change:
        """It did not happen. The next retry runs, with its attempts reset."""
        return await self._settle("release", key, caller, _required("reason", reason), by, force, dry_run)

    async def discard(
        self,
        key: str | Case,
        *,
        reason: str,
        caller: str | None = None,
        by: str | None = None,
        force: bool = False,
        dry_run: bool = False,
    ) -> Change:
        """Give up on it. Retries get 410 until the record expires."""
        return await self._settle("discard", key, caller, _required("reason", reason), by, force, dry_run)

    async def reconcile(self, key: str | Case, function: Reconcile, *, caller: str | None = None) -> Change:
        """Put a case in doubt to a reconcile function. `changed` says whether that settled the doubt.

        An erased case is left for a person, because the function would find no notes.
        """
        name, entry = await self._find(key, caller)

        def choose(seen: Seen | None) -> Record | None:
            found = _present(name, seen)
            if found.record.state == "running":
                raise ConflictError("It is running under a live lease.")
            may_check = transitions.may_check(found.record)
            return transitions.begin_check(found.record, new_owner(), found.now) if may_check else None

        with _as_conflicts():
            run = await take(self._engine.keeper(), name, choose, as_seen(self._store, name, entry))
        changed = run is not None and await reconcile(run, function, for_retry=False) == "settled"
        return Change(case=await self.get(name), changed=changed)

    async def redeliver(
        self,
        key: str | Case,
        *,
        to: str,
        headers: Mapping[str, str] | None = None,
        caller: str | None = None,
        timeout: float | timedelta = 60,
    ) -> Change:
        """Send the kept request to the API at the base URL `to`, with `headers` for credentials.

        The returned case says how that attempt ended. Raises ConflictError if the API ran nothing, and OSError
        if it gave no answer.
        """
        courier = redelivery.Courier(to, headers or {}, seconds("timeout", timeout))
        name, _ = await self._find(key, caller)
        ticket, digest = redelivery.new_ticket(name)
        record, now, changed = await self._update(name, lambda old, now: transitions.issue_ticket(old, digest))
        if not changed or record.request is None:
            return Change(case=describe(name, record, now), changed=False)
        try:
            status, body = await asyncio.to_thread(courier.deliver, record.method, record.request, ticket)
        finally:
            with contextlib.suppress(StoreError):
                await self._update(name, lambda old, now: transitions.revoke_ticket(old, digest))
        case = await self.get(name)
        if case._owner == record.owner:
            withheld = ", ".join(record.request.withheld) or "none"
            raise ConflictError(f"The API ran nothing: {_explained(status, body)} Credentials not kept: {withheld}.")
        return Change(case=case, changed=True)

    async def erase(self, *, caller: str, dry_run: bool = False) -> int:
        """Remove a caller's responses, kept requests and notes. Its operations still count as having run.

        It reads every record, and returns how many it changed. If some could not be read it does the rest, and
        then raises ConflictError.
        """
        _required("caller", caller)
        erased, unreadable = 0, set()
        async for names in self._store.scan():
            async for name, entry in self._entries(names):
                try:
                    if from_entry(self._store, name, entry).caller == caller:
                        erased += (await self._update(name, _erased, dry_run))[2]
                except UnreadableError:
                    unreadable.add(name)
                except NotFoundError:
                    pass  # It has just expired.
        if unreadable:
            raise ConflictError(
                f"Erased {erased}, but {len(unreadable)} records can't be read and may be this caller's. "
                "Supply every encryption key, and erase again."
            )
        return erased

    async def _settle(
        self,
        action: str,
        key: str | Case,
        caller: str | None,
        reason: str,
        by: str | None,
        force: bool,
        dry_run: bool,
        response: StoredResponse | None = None,
    ) -> Change:
        name, entry = await self._find(key, caller)
        seen = self._describe(name, entry)
        owner = (key if isinstance(key, Case) else seen)._owner
        verdict = settlement(action, by or _whoami(), reason, entry.now)

        if seen.state == "unreadable" and action == "discard" and force:
            tombstone = transitions.tombstone(verdict)
            write = to_write(self._store, name, tombstone, entry.now)
            if not dry_run and await self._store.replace(name, entry.version, write) is None:
                raise ConflictError("It has just changed. Look at it again.")
            return Change(case=describe(name, tombstone, entry.now), changed=True)

        def settle(record: Record, now: int) -> Record | None:
            settled = transitions.settle(record, verdict, response, force=force)
            if settled is not None and record.owner != owner:
                raise ConflictError("Another attempt has begun since it was read. Look at it again.")
            return settled

        record, now, changed = await self._update(name, settle, dry_run)
        return Change(case=describe(name, record, now), changed=changed)

    async def _update(
        self, name: str, change: Callable[[Record, int], Record | None], dry_run: bool = False
    ) -> tuple[Record, int, bool]:
        """The record after `change`, the time, and whether anything was written."""
        after: tuple[Record, int, bool]

        def decide(seen: Seen | None) -> Write | None:
            nonlocal after
            found = _present(name, seen)
            old, now = found.record, found.now
            new = change(old, now)
            after = new or old, now, new is not None
            if new is None or dry_run:
                return None
            return to_write(self._store, name, new, now, keep_ttl=new.state == old.state != "running")

        with _as_conflicts():
            await update(self._store, name, decide, await read(self._store, name))
        return after

    async def _find(self, key: str | Case, caller: str | None, route: str | None = None) -> tuple[str, Entry]:
        text = key.id if isinstance(key, Case) else key
        # The id goes first, so that no client can put its own operation in the way by using an id as its key.
        names = [text.strip().lower()] if re.fullmatch(r"\s*[0-9a-fA-F]{32}\s*", text) else []
        if not isinstance(key, Case):
            for spelling in dict.fromkeys((text, text.strip().removeprefix('"').removesuffix('"'))):
                for endpoint in dict.fromkeys((_endpoint(route or ""), "")):
                    names.append(operation_id(self._store.prefix, caller, endpoint, spelling))
        for name in names:
            if entry := await self._store.get(name):
                seen = self._describe(name, entry)
                if caller in (None, seen.caller) or not seen.key:  # An unreadable record shows neither.
                    return name, entry

        # A key that `Policy.key` found has a path in its name, so look among the open cases.
        same_key = [] if isinstance(key, Case) else [case async for case in self.list(route=route) if case.key == text]
        found = [case for case in same_key if case.caller == caller]
        if len(found) > 1:
            raise ConflictError(f"Several routes have that key. Give an id: {', '.join(c.id for c in found[:5])}.")
        if found:
            return await self._find(found[0], None)
        hint = "Check the caller and the prefix, or give its id. A webhook's key needs its route: 'POST /path'."
        if same_key:
            hint = f"Caller {same_key[0].caller!r} has one." if same_key[0].caller else "There is one without a caller."
        raise NotFoundError(f"No operation {text!r}{f' for caller {caller!r}' if caller else ''}. {hint}")

    async def _indexed(self) -> AsyncIterator[tuple[str, Entry]]:
        first = await self._store.due(_FIRST_PAGE)
        async for item in self._entries([due.name for due in first]):
            yield item
        if len(first) == _FIRST_PAGE:
            seen = {due.name for due in first}
            async for item in self._entries([due.name for due in await self._store.due() if due.name not in seen]):
                yield item

    async def _entries(self, names: Sequence[str]) -> AsyncIterator[tuple[str, Entry]]:
        for start in range(0, len(names), _BATCH):
            batch = names[start : start + _BATCH]
            for name, entry in zip(batch, await self._store.get_many(batch), strict=True):
                if entry is not None:
                    yield name, entry

    def _describe(self, name: str, entry: Entry) -> Case:
        try:
            return describe(name, from_entry(self._store, name, entry), entry.now)
        except UnreadableError as error:
            return describe_unreadable(name, str(error), entry.written, entry.now)


def _present(name: str, seen: Seen | None) -> Seen:
    if seen is None:
        raise NotFoundError(f"Operation {name} is gone: it expired, or its attempt was rejected.")
    return seen


@contextlib.contextmanager
def _as_conflicts() -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        raise ConflictError(f"Its record can't be read: {error}.") from None
    except ContendedError:
        raise ConflictError("It keeps changing. Try again.") from None


def _erased(record: Record, now: int) -> Record | None:
    erased = transitions.erase(record)
    return None if erased == record else erased


def _endpoint(route: str) -> str:
    route = route.strip()
    method, _, path = route.partition(" ")
    return route if route.startswith("/") or not path else f"{method.upper()} {path.strip()}"


def _names_of_route(case: Case) -> tuple[str, ...]:
    template = case.route.removeprefix(f"{case.method} ")
    paths = template, re.sub(r":\w+}", "}", template), case.path
    return *paths, *(f"{case.method} {path}" for path in paths)


def _required(name: str, text: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"{name} must be text, and not empty")
    return text


def _whoami() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # A container's user may have no name.
        return socket.gethostname()


def _explained(status: int, body: bytes) -> str:
    try:
        return f"status {status}, {msgspec.json.decode(body)['detail']!r}."
    except (ValueError, LookupError, TypeError, msgspec.DecodeError):
        return f"status {status}."
