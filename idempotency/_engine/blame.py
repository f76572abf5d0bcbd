"""What a case says of an exception: its type and its place. Its message is left out, since it may quote a request."""

import asyncio
import itertools
import sys
import traceback
from types import FrameType

_FRAMEWORKS = frozenset(("blacksheep", "django", "falcon", "fastapi", "flask", "litestar", "quart", "starlette"))
_NEVER_THE_APP = sys.stdlib_module_names | _FRAMEWORKS | {"idempotency", "anyio", "asgiref"}
_STEPS = "idempotency._engine.steps."


def blame(error: BaseException) -> tuple[str, str]:
    """The cause, and the app's innermost module and function in the traceback, as `module:function`."""
    frames = _frames(error)
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
        frames += _frames(error)
    if isinstance(error, asyncio.CancelledError):
        return "cancelled", ""
    candidates = [frame for frame in frames if _package(frame) not in _NEVER_THE_APP]
    own = [frame for frame in candidates if "-packages" not in frame.f_code.co_filename]
    if candidates and not own:
        # The app is installed like a library, so we take it to be the package that the framework called last.
        last = max((index for index, frame in enumerate(frames) if _package(frame) in _FRAMEWORKS), default=0)
        app = _package(next((frame for frame in frames[last:] if frame in candidates), candidates[-1]))
        own = [frame for frame in candidates if _package(frame) == app]
    where = f"{_module(own[-1])}:{own[-1].f_code.co_qualname}" if own else ""
    return type(error).__name__[:100], where[:200]


def left_the_app(error: BaseException) -> bool:
    """Whether an exception has travelled up into a web framework, so that the handler did not catch it itself."""
    # A step's function may use a framework too, as for Django's ORM or mail. Only the frames above the step count.
    above = itertools.takewhile(lambda frame: not _module(frame).startswith(_STEPS), _frames(error))
    # A handler calls `run_in_threadpool` itself, so that module doesn't count.
    return any(_package(frame) in _FRAMEWORKS and _module(frame) != "starlette.concurrency" for frame in above)


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]
