"""What a handler sees of its operation."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from datetime import timedelta
from types import MappingProxyType
from typing import Any, Literal, Protocol, TypedDict, TypeVar, TypeVarTuple, Unpack, overload

import msgspec

from idempotency._core.identity import derived_key
from idempotency._core.verdicts import Verdict
from idempotency._engine.places import InThread, Place
from idempotency._engine.run import Run
from idempotency._engine.steps.call import Errors, StepCall, checked_call
from idempotency._engine.steps.flow import take_step

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
OnUnknown = Literal["hold", "rerun"] | Callable[["Operation"], Verdict | Awaitable[Verdict]]

MAX_NOTES = 16 * 1024
# Many providers forget a key after 24 hours.
RERUN_WITHIN = timedelta(hours=23)


class _StepOptions(TypedDict, total=False):
    on_unknown: OnUnknown
    harmless: Errors
    declines: Errors
    transaction: Any
    rerun_within: float | timedelta


class Operation:
    """One keyed request or guarded call, through all its attempts. Get it from `operation()`."""

    __slots__ = ("_run",)

    def __init__(self, _run: Run, /) -> None:
        self._run = _run

    @property
    def id(self) -> str:
        """The operation's id: 32 hex digits, the same on every attempt."""
        return self._run.name

    @property
    def key(self) -> str:
        """The idempotency key, as the client sent it."""
        return self._run.running.key

    @property
    def caller(self) -> str | None:
        """Whose key it is, or None if `caller` is not set."""
        return self._run.running.caller

    @property
    def attempt(self) -> int:
        """Counts from 1, and from 1 again after a release."""
        return self._run.running.count

    @property
    def notes(self) -> Mapping[str, Any]:
        """What `note` has stored, in this attempt or an earlier one."""
        return MappingProxyType(read_notes(self._run.running.notes))

    @property
    def sync(self) -> "SyncOperation":
        """`step` and `note` for `def` handlers, which run in a thread."""
        return SyncOperation(self, self._run)

    def derive(self, name: str) -> str:
        """A UUID to pass downstream as an idempotency key. Every attempt gets the same, even if the record was lost.

        Args:
            name: The effect that the key is for, such as a step's name. Each name gives another key.
        """
        return derived_key(self.id, name)

    async def note(self, /, **facts: Any) -> None:
        """Store `facts` at once, as JSON, for a reconcile function or an operator.

        Raises StoreError if they could not be stored, and ConflictError if the operation is no longer ours or
        has been erased.

        Args:
            facts: Values that fit into JSON. Each replaces an earlier one of its name. Notes may take 16 KiB in all.
        """
        await Place(self._run.keeper.loop).on_loop(_note(self._run, facts))

    @overload
    async def step(
        self,
        name: str,
        function: Callable[[*Arguments], Awaitable[T]],
        /,
        *args: *Arguments,
        returns: None = None,
        **options: Unpack[_StepOptions],
    ) -> T: ...
    @overload
    async def step(
        self,
        name: str,
        function: Callable[[*Arguments], T],
        /,
        *args: *Arguments,
        returns: None = None,
        **options: Unpack[_StepOptions],
    ) -> T: ...
    @overload
    async def step(
        self,
        name: str,
        function: Callable[[*Arguments], object],
        /,
        *args: *Arguments,
        returns: type[T],
        **options: Unpack[_StepOptions],
    ) -> T: ...
    @overload
    async def step(
        self,
        name: str,
        function: Callable[[*Arguments], object],
        /,
        *args: *Arguments,
        returns: Any,
        **options: Unpack[_StepOptions],
    ) -> Any: ...
    async def step(  # type: ignore[misc]
        self,
        name: str,
        function: Any,
        /,
        *args: Any,
        on_unknown: OnUnknown = "hold",
        harmless: Errors = (),
        declines: Errors = (),
        transaction: Any = None,
        returns: Any = None,
        rerun_within: float | timedelta = RERUN_WITHIN,
    ) -> Any:
        """Call `function(*args)` as a named effect, and store its result. A later attempt gets that without a call.

        A step that started and has no result is in doubt: its worker died, or its function raised. The function's
        exceptions propagate unchanged. It is not called unless its start was stored; otherwise this raises
        StoreError, or ConflictError if the operation is no longer ours.

        Args:
            name: Names the step in this operation, and is stored. In a loop, use one like `f"ship:{item.id}"`.
            function: Sync or async. It is called where the handler runs, and its result must fit into JSON.
            args: The function's arguments. They are not stored.
            on_unknown: What settles doubt. `"hold"` waits for a person. `"rerun"` calls the function again, and is
                for a target that honours `op.derive(name)`. A check function is given the `Operation`, looks at the
                target, and returns `Done(result=...)`, `NotDone()` or `StillUnknown()`.
            harmless: Exceptions which prove that this call did nothing, such as a refused connection.
            declines: Exceptions which are the target's final no for this step, so that they clear earlier doubt too.
            transaction: The SQLAlchemy session that the function uses. The step commits it, together with a receipt,
                and so takes effect exactly once. It takes the place of `on_unknown`.
            returns: The type that the result is decoded to. The default is the function's return annotation.
            rerun_within: For how long after its first start a `"rerun"` step may be called again, in seconds or as a
                `timedelta`. After that the target may have forgotten the key, and the step is held.
        """
        call = _checked(
            self._run,
            name,
            function,
            args,
            on_unknown=on_unknown,
            harmless=harmless,
            declines=declines,
            transaction=transaction,
            returns=returns,
            rerun_within=rerun_within,
        )
        return await take_step(self._run, self, Place(self._run.keeper.loop), call)

    def __repr__(self) -> str:
        return f"Operation(id={self.id!r}, key={self.key!r}, attempt={self.attempt})"


class SyncOperation:
    """What `Operation.sync` gives. Its methods block the calling thread, so they raise on the event loop."""

    __slots__ = ("_operation", "_run")

    def __init__(self, _operation: Operation, _run: Run, /) -> None:
        self._operation = _operation
        self._run = _run

    def note(self, /, **facts: Any) -> None:
        """The same as `Operation.note`."""
        place = InThread(self._run.keeper.loop)
        place.drive(place.on_loop(_note(self._run, facts)))

    @overload
    def step(
        self,
        name: str,
        function: Callable[[*Arguments], T],
        /,
        *args: *Arguments,
        returns: None = None,
        **options: Unpack[_StepOptions],
    ) -> T: ...
    @overload
    def step(
        self,
        name: str,
        function: Callable[[*Arguments], object],
        /,
        *args: *Arguments,
        returns: type[T],
        **options: Unpack[_StepOptions],
    ) -> T: ...
    @overload
    def step(
        self,
        name: str,
        function: Callable[[*Arguments], object],
        /,
        *args: *Arguments,
        returns: Any,
        **options: Unpack[_StepOptions],
    ) -> Any: ...
    def step(  # type: ignore[misc]
        self,
        name: str,
        function: Any,
        /,
        *args: Any,
        on_unknown: OnUnknown = "hold",
        harmless: Errors = (),
        declines: Errors = (),
        transaction: Any = None,
        returns: Any = None,
        rerun_within: float | timedelta = RERUN_WITHIN,
    ) -> Any:
        """The same as `Operation.step`, with the same arguments. The function runs in the caller's thread."""
        place = InThread(self._run.keeper.loop)
        if inspect.iscoroutinefunction(function):
            raise TypeError(f"Step {name!r} has an async function. Use `await op.step(...)` in an `async def` handler.")
        call = _checked(
            self._run,
            name,
            function,
            args,
            on_unknown=on_unknown,
            harmless=harmless,
            declines=declines,
            transaction=transaction,
            returns=returns,
            rerun_within=rerun_within,
        )
        return place.drive(take_step(self._run, self._operation, place, call))


class HasOperation(Protocol):
    @property
    def operation(self) -> Operation | None: ...


# The request or the call that the running code serves. A way in sets it before it knows whether there is an operation.
serving: ContextVar[HasOperation | None] = ContextVar("idempotency.serving", default=None)


def _checked(run: Run, name: object, function: object, args: tuple[Any, ...], **options: Any) -> StepCall:
    try:
        return checked_call(name, function, args, **options)
    except Exception as error:
        run.progress.mistakes.append(error)
        raise


async def _note(run: Run, facts: dict[str, Any]) -> None:
    notes = msgspec.json.encode(read_notes(run.running.notes) | facts)
    if len(notes) > MAX_NOTES:
        raise ValueError(f"An operation's notes may take {MAX_NOTES} bytes of JSON; these would take {len(notes)}.")
    await run.note(notes)


def read_notes(notes: bytes) -> dict[str, Any]:
    return msgspec.json.decode(notes, type=dict[str, Any]) if notes else {}
