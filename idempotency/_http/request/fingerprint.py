"""A digest of what a request means. It is part of the stored format: docs/storage.md defines it.

Wherever meaning is in doubt we fall back to the bytes. That can refuse a retry, but never replays the wrong answer.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from hashlib import sha256
from operator import attrgetter, itemgetter
from urllib.parse import unquote_to_bytes

import msgspec

from idempotency._core.identity import digest
from idempotency._core.policy import MIB

MAX_PARSED = MIB
MAX_DEPTH = 100
MAX_PARTS = 10_000  # And fields of a form.
_MAX_PART_HEAD = 16 * 1024

# Floats stay as they were written: no two different numbers may round to one.
_json_decoder = msgspec.json.Decoder(float_hook=msgspec.Raw)
_json_encoder = msgspec.json.Encoder(order="sorted")
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')
_COLON, _BACKSLASH = b":\\"
_BRACKETS = bytes.maketrans(b"{}", b"[]")
_BOUNDARY = re.compile(rb';\s*boundary\s*=\s*(?:"([^"]{1,200})"|([^\s;"]{1,200}))\s*(?:;|$)', re.IGNORECASE)
_SLICE = re.compile(rb".{1,16384}[^%]*", re.DOTALL)
_FIELD_NAME = re.compile(rb'^content-disposition:form-data; ?name=(?:"([^"\r]*)"|([^\s;]*))', re.I | re.M)


def fingerprint(method: str, path: str, query: bytes, body: bytes) -> bytes:
    """`body` comes from `small_body`, `large_body` or `chosen_body`."""
    head = f"{method} {path}".encode("utf-8", "surrogatepass")
    query = query and _fields(query)
    return digest(b"%d:%b%d:%b%b" % (len(head), head, len(query), query, body))


def small_body(content_type: bytes, body: bytes) -> bytes:
    """For a body of up to MAX_PARSED bytes."""
    if body:
        kind = _kind(content_type)
        if kind == "json":
            if (canonical := _json(body)) is not None:
                return b"j" + canonical
        elif kind == "form":
            if body.count(b"&") < MAX_PARTS:
                return b"f" + _fields(body)
        elif kind == "multipart":
            return large_body(content_type, [body])
    return b"b" + sha256(body).digest()


def large_body(content_type: bytes, chunks: Iterable[bytes]) -> bytes:
    """`chunks` may be read twice."""
    boundary = _kind(content_type) == "multipart" and _BOUNDARY.search(content_type)
    if boundary and (parts := _multipart(boundary[1] or boundary[2], chunks, b"form-data" in content_type.lower())):
        return b"m" + parts
    context = sha256()
    for chunk in chunks:
        context.update(chunk)
    return b"b" + context.digest()


def chosen_body(chosen: bytes) -> bytes:
    return b"c" + chosen


@lru_cache(maxsize=64)
def _kind(content_type: bytes) -> str:
    media = content_type.partition(b";")[0].strip().lower()
    if media == b"application/json" or media.endswith(b"+json"):
        return "json"
    if media == b"application/x-www-form-urlencoded":
        return "form"
    return "multipart" if media.startswith(b"multipart/") else "bytes"


def _json(body: bytes) -> bytes | None:
    try:
        canonical = _json_encoder.encode(_json_decoder.decode(body))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    # Parsers disagree on which of two members with one name counts. Ours kept one, and so lost a colon.
    colons = body.count(_COLON)
    if _BACKSLASH in body:
        escapes = body.replace(b"\\\\", b"")
        colons += escapes.count(b"\\u003a") + escapes.count(b"\\u003A")
    if colons != canonical.count(_COLON) or (len(canonical) > 2 * MAX_DEPTH and _too_deep(canonical)):
        return None
    return canonical


def _too_deep(canonical: bytes) -> bool:
    """Where the parser gives up depends on the stack beneath it, and a fingerprint must not."""
    if canonical.count(b"[") + canonical.count(b"{") <= MAX_DEPTH:
        return False
    if _BACKSLASH in canonical:
        canonical = canonical.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = canonical.translate(_BRACKETS, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


def _fields(encoded: bytes) -> bytes:
    fields = []
    for field in encoded.replace(b"+", b" ").split(b"&"):
        if field:
            name, equals, value = field.partition(b"=")
            if b"%" in field:
                name, value = _unquote(name), _unquote(value)
            fields.append((name, equals + value))
    fields.sort(key=itemgetter(0))
    return b"".join(b"%d:%b%d:%b" % (len(name), name, len(value), value) for name, value in fields)


def _unquote(text: bytes) -> bytes:
    # In slices that split no escape, because unquoting takes sixty times the memory of its input.
    return b"".join(unquote_to_bytes(piece[0]) for piece in _SLICE.finditer(text))


def _multipart(boundary: bytes, chunks: Iterable[bytes], is_form: bool) -> bytes | None:
    """A digest of the parts, or None if the body is not a well-formed multipart.

    We split at the boundary ourselves. A parser's leniency changes between releases, and the fingerprint may not.
    """
    parts: list[_Part] = [_Part(head=b"")]  # The preamble has no headers.
    for piece in _split(chunks, b"\r\n--" + boundary):
        if piece is not None:
            if not parts[-1].feed(piece):
                return None
        elif parts[-1].head is None or len(parts) > MAX_PARTS + 1:
            return None
        else:
            parts.append(_Part())
    closing = parts.pop()
    if len(parts) < 2 or closing.head is not None or closing.pending.rstrip(b"\r\n") != b"--":
        return None
    if is_form and all(part.name for part in parts[1:]):
        parts.sort(key=attrgetter("name"))
    return sha256(b"".join((part.head or b"") + part.content.digest() for part in parts)).digest()


class _Part:
    """Holds only digests: of the headers, of the field name and of the content."""

    def __init__(self, head: bytes | None = None) -> None:
        self.head = head
        self.name = self.pending = b""
        self.content = sha256()

    def feed(self, piece: bytes) -> bool:
        """False if this can't be a part."""
        if self.head is None:
            self.pending += piece
            end = self.pending.find(b"\r\n\r\n", 0, _MAX_PART_HEAD)
            if end < 0:
                return len(self.pending) < _MAX_PART_HEAD
            if not self.pending.startswith(b"\r\n"):
                return False
            lines = [line.partition(b":") for line in self.pending[2:end].split(b"\r\n")]
            headers = sorted(((name.lower(), colon + value.strip()) for name, colon, value in lines), key=itemgetter(0))
            head = b"\r\n".join(name + value for name, value in headers)
            self.head = sha256(head).digest()
            if match := _FIELD_NAME.search(head):
                self.name = sha256(match[1] or match[2] or b"").digest()
            piece, self.pending = self.pending[end + 4 :], b""
        self.content.update(piece)
        return True


def _split(chunks: Iterable[bytes], delimiter: bytes) -> Iterator[bytes | None]:
    """The stream in pieces, with None for each delimiter. The first delimiter need not follow a line break."""
    tail = b"\r\n"
    for chunk in chunks:
        data, start = tail + chunk, 0
        while (end := data.find(delimiter, start)) >= 0:
            yield data[start:end]
            yield None
            start = end + len(delimiter)
        keep = max(start, len(data) - len(delimiter) + 1)
        yield data[start:keep]
        tail = data[keep:]
    yield tail
