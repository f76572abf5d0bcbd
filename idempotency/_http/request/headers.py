"""What a request's headers say: the key, the credentials, and the rest that we need, found in one pass."""

import re
from collections.abc import Iterable, Sequence

from idempotency._cases import redelivery
from idempotency._core.identity import digest
from idempotency._core.record import Headers
from idempotency._http.response.problems import Refusal

TICKET = redelivery.HEADER.encode()

_PRINTABLE = re.compile(r"[ -~]{1,255}")
_PLAIN_KEY = re.compile(rb"[!#-~]{1,255}")
_QUOTED = re.compile(r'"((?:[^"\\]|\\["\\]){1,255})"')
_CREDENTIAL = re.compile(rb"auth|token|key|user|tenant|account|session")
_NOT_CREDENTIAL = re.compile(rb"^user-agent$|[cx]srf")
_WANTED = frozenset(
    (b"accept-encoding", b"content-length", b"content-type", b"cookie", b"host", b"traceparent", TICKET)
)
_KEY, _SECRET, _OTHER = b"(key)", b"(credential)", b""


def is_key(text: object) -> bool:
    return isinstance(text, str) and _PRINTABLE.fullmatch(text) is not None


def parse_key(lines: Sequence[bytes]) -> str:
    """The key in these header lines: bare, or an RFC 9651 string."""
    if len(lines) == 1 and _PLAIN_KEY.fullmatch(lines[0]):
        return lines[0].decode()
    key = None
    for line in lines:
        text = line.strip(b" \t").decode("latin-1")
        if text.startswith('"'):
            match = _QUOTED.fullmatch(text)
            text = re.sub(r"\\(.)", r"\1", match[1]) if match else ""
        if not _PRINTABLE.fullmatch(text):
            raise Refusal("key_invalid")
        if key is not None and text != key:
            raise Refusal("key_invalid", "The request has two key headers that disagree. Send one.")
        key = text
    if key is None:
        raise Refusal("key_missing")
    return key


class Roles(dict[bytes, bytes]):
    """What each header name means to us, worked out once."""

    def __init__(self, key_header: bytes) -> None:
        self._key_header = key_header

    def __missing__(self, name: bytes) -> bytes:
        lower = name.lower()
        if lower == self._key_header:
            role = _KEY
        elif lower in _WANTED:
            role = lower
        else:
            role = _SECRET if _CREDENTIAL.search(lower) and not _NOT_CREDENTIAL.search(lower) else _OTHER
        if len(self) < 1000 and len(name) < 100:  # Clients choose the names.
            self[name] = role
        return role


def is_credential(name: bytes, key_header: bytes) -> bool:
    return Roles(key_header)[name] in (_SECRET, b"cookie")


class RequestHeaders:
    __slots__ = ("credentials", "found", "keys")

    def __init__(self, headers: Iterable[tuple[bytes, bytes]], roles: Roles) -> None:
        self.keys: list[bytes] = []
        self.credentials: Headers = []
        self.found: dict[bytes, bytes] = {}
        found = self.found
        for name, value in headers:
            role = roles[name]
            if role is _OTHER:
                continue
            if role is _KEY:
                self.keys.append(value)
            elif role is _SECRET:
                self.credentials.append((name.lower(), value.strip()))
            elif role in found:
                found[role] += (b";" if role == b"cookie" else b",") + value
            else:
                found[role] = value

    def credentials_digest(self, operation: str) -> bytes:
        """Empty if there are none. Salted with the operation, so that records don't show who shares a password."""
        credentials = self.credentials
        if not credentials:
            if b"cookie" not in self.found:
                return b""
            crumbs = (crumb.strip().partition(b"=") for crumb in self.found[b"cookie"].split(b";"))
            credentials = [(b"cookie " + name, value) for name, equals, value in crumbs if name or equals]
        fields = [operation.encode()]
        for name, value in sorted(credentials, key=_name) if len(credentials) > 1 else credentials:
            if name == b"authorization" and len(words := value.split(None, 1)) == 2:
                value = words[0].lower() + b" " + words[1]
            fields.append(b"%d:%b%d:%b" % (len(name), name, len(value), value))
        return digest(b"".join(fields))


def _name(header: tuple[bytes, bytes]) -> bytes:
    return header[0]
