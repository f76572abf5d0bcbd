"""What a function returned, as JSON and back. It is never pickled, so a store can't make a worker run code."""

import functools
import inspect
import typing
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from datetime import date, time
from decimal import Decimal
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

# The return annotations that had to be resolved, which is slow. A closure's entry goes when the closure does.
_resolved: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class UnusableResultError(TypeError):
    """A result can't be written as JSON, or does not fit its type. The text never quotes the result."""


def encode(value: object) -> bytes:
    try:
        return _encoder.encode(value)
    except Exception as error:
        reason = error if isinstance(error, UnusableResultError) else type(error).__name__
        raise UnusableResultError(f"it can't be written as JSON ({reason})") from None


def encode_in_order(value: object) -> bytes:
    """JSON that is the same in every process, whatever the order of the value's sets and dicts."""
    return _encoder.encode(msgspec.to_builtins(value, str_keys=True, order="deterministic", enc_hook=_dumped))


def decoder_for(function: Callable[..., Any], returns: object = None) -> Callable[[bytes], Any]:
    """What turns the function's stored result into `returns`, or else into its return annotation.

    Raises TypeError if no JSON could become that type, so that the mistake shows before the function is called.
    """
    try:
        return _decoder(_annotation(function) if returns is None else returns)
    except (TypeError, NameError) as error:
        raise TypeError(
            f"A result of this type can't be stored: {error}. Have the function return plain data, a dataclass or a "
            "Pydantic model, or name such a type with `returns=`."
        ) from None


def _annotation(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, type):
        return function
    function = inspect.unwrap(function if inspect.isroutine(function) else getattr(function, "__wrapped__", function))
    if not inspect.isroutine(function):
        function = type(function).__call__
    written = getattr(function, "__annotations__", {}).get("return", Any)
    if written is Any or isinstance(written, type):
        return written
    function = getattr(function, "__func__", function)
    if function not in _resolved:
        _resolved[function] = _resolve(written, getattr(function, "__globals__", {}))
    return _resolved[function]


def _resolve(written: Any, names: dict[str, Any]) -> Any:
    # Only this annotation is resolved, because those of the arguments may name types that are not imported.
    only = SimpleNamespace(__annotations__={"return": written})
    written = typing.get_type_hints(only, names, include_extras=True)["return"]
    return typing.get_args(written)[-1] if typing.get_origin(written) in (Awaitable, Coroutine) else written


@functools.lru_cache(maxsize=1024)
def _decoder(wanted: Any) -> Callable[[bytes], Any]:
    if wanted in (object, typing.NoReturn, typing.Never):
        wanted = Any
    for unknown in _classes_in(msgspec.inspect.type_info(wanted), set()):
        if not hasattr(unknown, "model_validate"):
            raise TypeError(f"{getattr(unknown, '__qualname__', unknown)} can't be made from JSON")
    decoder = msgspec.json.Decoder(wanted, dec_hook=_validated)

    def decode(data: bytes) -> Any:
        try:
            return decoder.decode(data)
        except Exception:
            raise UnusableResultError(f"it does not fit the type {getattr(wanted, '__name__', wanted)}") from None

    return decode


def _classes_in(node: object, visited: set[int]) -> Iterator[Any]:
    """The classes within a type that msgspec does not know."""
    if isinstance(node, msgspec.inspect.CustomType):
        if node.cls is not object:
            yield node.cls
    elif isinstance(node, msgspec.Struct | tuple) and id(node) not in visited:
        visited.add(id(node))
        for part in node if isinstance(node, tuple) else msgspec.structs.astuple(node):
            yield from _classes_in(part, visited)


def _dumped(value: Any) -> Any:
    # msgspec takes no subclass of these, such as Django's SafeString, NumPy's float64 or Pendulum's DateTime.
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, date | time | Decimal):
        return str(value) if isinstance(value, Decimal) else value.isoformat()
    if not hasattr(value, "model_dump"):
        raise UnusableResultError(f"it holds a {type(value).__name__}")
    model: Any = type(value)
    return value.model_dump(mode="json", by_alias=not _needs_field_names(model), round_trip=True)


def _validated(model: Any, value: object) -> Any:
    if model is object:
        return value
    if _needs_field_names(model):
        return model.model_validate(value, strict=False, by_name=True, by_alias=True)
    return model.model_validate(value, strict=False)


@functools.lru_cache(maxsize=1024)
def _needs_field_names(model: Any) -> bool:
    """Whether a field is dumped under one alias and read under another, so that it would come back as its default.

    Pydantic can read such a field by its name from version 2.11.
    """
    return _has_lopsided_field(model, set()) and "by_name" in inspect.signature(model.model_validate).parameters


def _has_lopsided_field(kind: Any, visited: set[int]) -> bool:
    """A model dumps and reads the models within it, so their fields count too."""
    if id(kind) in visited:
        return False
    visited.add(id(kind))
    fields = getattr(kind, "model_fields", {}).values()
    reads_aliases = not fields or getattr(kind, "model_config", {}).get("validate_by_alias", True)
    if any(field.serialization_alias != (field.validation_alias if reads_aliases else None) for field in fields):
        return True
    parts = *typing.get_args(kind), *(field.annotation for field in fields)
    return any(_has_lopsided_field(part, visited) for part in parts)


_encoder = msgspec.json.Encoder(enc_hook=_dumped)
