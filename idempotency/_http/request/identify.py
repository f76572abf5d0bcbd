"""From a request to the claim that it makes: whose it is, its key and what it means."""

import inspect
from collections.abc import Callable
from time import perf_counter
from typing import Any
from uuid import UUID

from starlette.requests import ClientDisconnect, Request
from starlette.types import Scope

from idempotency._cases import redelivery
from idempotency._core.errors import StoreError
from idempotency._core.identity import operation_id
from idempotency._core.policy import terms_of
from idempotency._core.record import MAX_PATH, Record, Terms
from idempotency._core.sameness import NOBODY
from idempotency._engine.claim import Claim
from idempotency._engine.ownership import new_owner
from idempotency._engine.records import Seen
from idempotency._engine.reporter import logger
from idempotency._engine.stand_in import StandIn
from idempotency._http.request import fingerprint, kept
from idempotency._http.request.body import Body
from idempotency._http.request.headers import TICKET, RequestHeaders
from idempotency._http.request.key import is_key, parse_key, released_key
from idempotency._http.request.parsing import INLINE, forms_in_thread
from idempotency._http.response.problems import Refusal
from idempotency._http.routing.rules import Plan
from idempotency._http.settings import Settings

# Parsing a body of this size costs several times as much as asking the store whether it is a retry.
_LOOK_FIRST = 8 * 1024


async def call_hook(hook: Callable[[Request], Any], scope: Scope, body: Body) -> Any:
    request = Request(scope, body.reader())
    if body.loaded and not body.spooled:
        request._body = body.data
    result = hook(request)
    return await result if inspect.isawaitable(result) else result


def caller_name(answer: object) -> str:
    if answer is None or (isinstance(answer, str) and not answer.strip()):
        raise Refusal("caller_missing")
    # The text of most objects differs from one request to the next, and each retry would then run again.
    if isinstance(answer, bool) or not isinstance(answer, str | int | UUID):
        raise TypeError(f"caller must return a string, such as the tenant's id, not {type(answer).__name__}")
    return str(answer)


async def identify(
    settings: Settings,
    plan: Plan,
    scope: Scope,
    headers: RequestHeaders,
    body: Body,
    caller: str | None,
    trace_id: str,
) -> tuple[Claim, StandIn | None]:
    """The request's claim, and its stand-in if its key is folded."""
    policy, method, path = plan.policy, scope["method"], plan.paths[0] if plan.paths else scope["path"]
    ticket = key = folded = stand_in = None
    found = headers.found
    if TICKET in found:
        if (ticket := redelivery.read_ticket(found[TICKET])) is None:
            raise Refusal("redelivery_refused")
    elif policy.key is None:
        key = parse_key(headers.keys)
        folded = released_key(headers.keys, key)
    if not body.loaded:
        await body.load()
    if ticket is None and policy.key is not None:
        key = checked_key(await _ask(policy.key, "key", scope, body))

    endpoint = "" if policy.key is None else f"{method} {path}"
    name = ticket[0] if ticket else operation_id(settings.engine.store.prefix, caller, endpoint, key or "")
    query, content_type = scope.get("query_string", b""), found.get(b"content-type", b"")
    as_sent, seen, look_seconds = b"", None, 0.0
    if len(body.data) >= _LOOK_FIRST and policy.fingerprint is None and fingerprint.is_parsed(content_type):
        as_sent = fingerprint.as_sent(method, path, query, content_type, found.get(b"content-encoding", b""), body.data)
        if not (folded or settings.run_unprotected):
            began = perf_counter()
            seen = await settings.engine.look(name)
            look_seconds = perf_counter() - began

    if isinstance(seen, Seen) and seen.record.as_sent == as_sent:
        digest, meaning = seen.record.fingerprint, seen.record.meaning
    else:
        if policy.fingerprint is not None:
            forms = await _chosen_forms(policy.fingerprint, scope, body)
        elif body.size <= INLINE and b"content-encoding" not in found:
            forms = fingerprint.small_body(content_type, body.data)
        else:
            forms = await forms_in_thread(body, content_type, found.get(b"content-encoding", b""))
        digest, meaning = fingerprint.fingerprints(method, path, query, forms)

    if key and folded and not (stand_in := await _reserve(settings, caller, folded, name, key, terms_of(policy))):
        name, key = operation_id(settings.engine.store.prefix, caller, "", folded), folded
    credentials, identity = b"", None
    if caller is None:
        credentials, identity = headers.digests(name)
        if (identity or credentials) in (b"", NOBODY) and policy.key is None:
            settings.reporter.once(
                "A keyed request shows no credentials, so anybody who sends its key and body gets its response. "
                "If the API has several callers, set `caller` (on the gateway, `caller_header`)."
            )
    keeps = policy.keep_request and not body.spooled
    record = Record(
        "running",
        key or "",
        digest,
        method,
        path[:MAX_PATH],
        credentials,
        caller,
        new_owner(),
        terms=terms_of(policy),
        identity=identity,
        meaning=meaning,
        as_sent=as_sent,
        route=plan.route,
        trace_id=trace_id,
        request=kept.keep(scope, body.data, settings.key_header) if keeps else None,
        ticket=ticket[1] if ticket else b"",
    )
    return Claim(name, record, policy, settings.run_unprotected, seen, look_seconds), stand_in


async def _chosen_forms(hook: Callable[[Request], Any], scope: Scope, body: Body) -> fingerprint.Forms:
    chosen = await _ask(hook, "fingerprint", scope, body)
    if not isinstance(chosen, bytes | str):
        raise TypeError(f"fingerprint must return bytes, not {type(chosen).__name__}")
    return fingerprint.chosen_body(chosen.encode() if isinstance(chosen, str) else chosen)


async def _reserve(
    settings: Settings, caller: str | None, folded: str, name: str, key: str, terms: Terms
) -> StandIn | None:
    """The stand-in under a folded key's released id. None if the operation itself is recorded there."""
    store = settings.engine.store
    stand_in = StandIn(store, operation_id(store.prefix, caller, "", folded), name, key, terms)
    try:
        return stand_in if await stand_in.reserve() else None
    except StoreError:
        if not settings.run_unprotected:
            raise
        return stand_in


async def _ask(hook: Callable[[Request], Any], name: str, scope: Scope, body: Body) -> Any:
    try:
        return await call_hook(hook, scope, body)
    except (Refusal, ClientDisconnect):
        raise
    except Exception as error:
        # Only the type: the message may quote the request.
        logger.warning("The policy's %s function raised %s, so a request was refused.", name, type(error).__name__)
        raise Refusal("key_invalid", f"The request's {name} could not be read from it. Check its format.") from None


def checked_key(key: object) -> str:
    if key is None:
        raise Refusal("key_missing", "The request lacks the id by which this route recognises repeats. Include it.")
    if type(key) is int or isinstance(key, UUID):
        key = str(key)
    if not is_key(key):
        raise Refusal("key_invalid", "The request's id must be 1 to 255 printable ASCII characters.")
    return str(key)
