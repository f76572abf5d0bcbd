"""The commands that change nothing."""

import json
from typing import Any

import click

from idempotency._cases.case import OPEN, Case, Status
from idempotency._cases.cases import Cases
from idempotency._cli.options import Shared, caller_option, duration, filter_options, route_option, shared_options
from idempotency._cli.output import Exit, age, counted, emit, fields, moment, say, table

_PAGE = 50
_GROUPS = 20


@click.command()
@click.option("--check", is_flag=True, help="Exit with 1 if a case needs attention.")
@click.option(
    "--older-than", type=duration, metavar="AGE", help="With --check: only a case this old does. 90s, 5m, 2h."
)
@shared_options
async def status(shared: Shared, check: bool, older_than: float | None) -> int:
    """Count open cases, by state and by route and cause."""
    if older_than is not None and not check:
        raise click.UsageError("--older-than needs --check. To list old cases, use `cases --older-than`.")
    async with Cases(shared.open()) as cases:
        found = await cases.status()
    if shared.json:
        emit(found)
    else:
        _print_status(found, shared.prefix)
    return Exit.ATTENTION if check and found.oldest_age is not None and found.oldest_age >= (older_than or 0) else 0


@click.command("cases")
@filter_options
@click.option(
    "--limit", type=click.IntRange(0), metavar="N", help=f"0 is all.  [default: {_PAGE} in a table, all with --json]"
)
@shared_options
async def list_cases(shared: Shared, limit: int | None, **filters: Any) -> None:
    """List open cases, the oldest first."""
    async with Cases(shared.open()) as cases:
        if shared.json:
            async for case in cases.list(**filters, limit=limit or None):
                emit(case)
            return
        limit = _PAGE if limit is None else limit
        found = [case async for case in cases.list(**filters, limit=limit + 1 if limit else None)]
    if not found:
        return say("No open case matches." if any(filters.values()) else "No open cases.")
    table(
        ("Operation", "State", "Age", "Key", "Caller", "Request", "Cause", "Next"),
        (
            (case.id, case.state, age(case.age), case.key, case.caller, _request(case), case.cause, case.next)
            for case in found[: limit or None]
        ),
    )
    if 0 < limit < len(found):
        say(f"These are the oldest {limit:,}, and there are more. Use a filter, --limit or --json.", err=True)


@click.command()
@click.argument("key")
@caller_option
@route_option
@shared_options
async def show(shared: Shared, key: str, caller: str | None, route: str | None) -> None:
    """Show one operation, in any state. KEY is its key or its id."""
    async with Cases(shared.open()) as cases:
        case = await cases.get(key, caller=caller, route=route)
    if shared.json:
        emit(case)
    else:
        _print_case(case)


def _print_status(found: Status, prefix: str) -> None:
    total = sum(found.counts[state] for state in OPEN)
    oldest = f" The oldest has been open for {age(found.oldest_age)}." if total else ""
    say(f"{counted(total, 'open case') if total else 'No open cases'} under prefix {prefix!r}.{oldest}")
    say("  ".join(f"{state} {count:,}" for state, count in found.counts.items()))
    if found.groups:
        say()
        table(
            ("Cases", "State", "Route", "Cause", "Oldest"),
            ((f"{g.count:,}", g.state, g.route, g.cause, age(g.oldest_age)) for g in found.groups[:_GROUPS]),
        )
    if len(found.groups) > _GROUPS:
        say(f"And {counted(len(found.groups) - _GROUPS, 'smaller group')}: --json has them all.")


def _print_case(case: Case) -> None:
    response = f"{case.response_status}, {'kept' if case.has_response else 'without its body'}"
    without = f", without {', '.join(case.withheld)}" if case.withheld else ""
    fields(
        [
            ("Operation", case.id),
            ("State", case.state),
            ("Outcome", case.outcome if case.outcome != case.state else ""),
            ("Cause", case.cause),
            ("Key", case.key),
            ("Caller", case.caller),
            ("Request", _request(case)),
            ("Route", case.route if case.route != _request(case) else ""),
            ("Created", moment(case.created)),
            ("Opened", f"{moment(case.opened)}, {age(case.age)} ago" if case.opened else ""),
            ("Trace", case.trace_id),
            ("Turned away", f"{case.turned_away:,}" if case.state in OPEN or case.turned_away else ""),
            ("Response", response if case.response_status else ""),
            ("Redelivery", f"request kept{without}" if case.has_request else ""),
            *(("Note", f"{name} = {json.dumps(fact, ensure_ascii=False)}") for name, fact in case.notes.items()),
            *(("Settled", f"{s.action} by {s.by} at {moment(s.at)}: {s.reason}") for s in case.settlements),
            ("Next", case.next),
        ]
    )
    if case.attempts:
        say()
        table(
            ("Attempt started", "Lasted", "Outcome", "Cause", "Trace"),
            (
                (moment(a.started), f"{(a.ended - a.started).total_seconds():.3f}s", a.outcome, a.cause, a.trace_id)
                for a in case.attempts
            ),
        )


def _request(case: Case) -> str:
    return f"{case.method} {case.path}".strip()


COMMANDS = (status, list_cases, show)
