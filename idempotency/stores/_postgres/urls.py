"""PostgreSQL URLs as libpq, SQLAlchemy and hosting services write them.

No message here repeats a part of the URL that could be a password. libpq's own parser does, so it is not used.
"""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from psycopg import pq

# These tune another client's pool or statement cache, and mean nothing to the server.
_IGNORED = {
    *("async_fallback", "prepare_threshold", "prepared_statement_cache_size", "statement_cache_size"),
    *("pgbouncer", "connection_limit", "pool_timeout", "supa"),
}
_ALIASES = {"ssl": "sslmode", "schema": "search_path", "currentschema": "search_path", "database": "dbname"}
_SSL_MODES = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}
_HOST = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:\[\]]*))(?::(?P<port>[0-9]{0,5}))?")
_SEARCH_PATH = re.compile(r"(?<!\S)(?:-c\s*|--)search[_-]path=((?:\\.|\S)*)", re.IGNORECASE)
_MALFORMED = (
    "store must look like postgresql://user:password@host:port/database. "
    "Percent-encode any of '@/?%' in the user or password"
)


@dataclass(frozen=True)
class Address:
    """`options` are libpq's. The search path is kept apart, because PgBouncer refuses it when a client connects."""

    options: dict[str, str] = field(repr=False)
    search_path: str | None

    def __str__(self) -> str:
        host, port = self.options.get("host", ""), self.options.get("port", "").strip(",")
        return f"{host}{port and ':'}{port}/{self.options.get('dbname', '')}"


def parse(rest: str) -> Address:
    """`rest` is what follows "://"."""
    location, _, query = rest.partition("?")
    credentials, _, location = location.rpartition("@")
    user, _, password = credentials.partition(":")
    hosts, _, database = location.partition("/")
    if "/" in user or re.search("@.*/", credentials):
        raise ValueError(_MALFORMED)

    options = {"user": unquote(user), "password": unquote(password), "dbname": unquote(database)}
    options |= _hosts(hosts.split(","))
    options |= _query(query)
    if any("\0" in value for value in options.values()):
        raise ValueError(_MALFORMED)

    search_path = options.pop("search_path", None)
    if paths := _SEARCH_PATH.findall(options.get("options", "")):
        search_path = search_path or re.sub(r"\\(.)", r"\1", paths[-1])
        options["options"] = _SEARCH_PATH.sub("", options["options"]).strip()
    return Address({name: value for name, value in options.items() if value}, search_path or None)


def _hosts(hosts: list[str]) -> dict[str, str]:
    names, ports = [], []
    for host in hosts:
        if not (match := _HOST.fullmatch(host)):
            raise ValueError(_MALFORMED)
        names.append(unquote(match["ipv6"] or match["name"]))
        ports.append(match["port"] or "")
    return {"host": ",".join(names), "port": ",".join(ports) if any(ports) else ""}


def _query(query: str) -> dict[str, str]:
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()} | {"search_path"}
    options: dict[str, str] = {}
    hosts = []
    for pair in filter(None, query.split("&")):
        given, _, value = pair.partition("=")
        name = _ALIASES.get(given.lower(), given.lower())
        if name in _IGNORED:
            continue
        if name not in known:
            # An '@' here suggests that the query is really the end of a password with a '?' in it.
            raise ValueError(_MALFORMED if "@" in query else f"store has the unknown PostgreSQL option {given!r}")
        # SQLAlchemy writes a space as '+'. Elsewhere, as in a password, libpq takes '+' for itself.
        value = unquote(value.replace("+", " ") if name in ("options", "search_path") else value)
        if name == "host":
            hosts.append(value)
        options[name] = _SSL_MODES.get(value.lower(), value.lower()) if name == "sslmode" else value
    # SQLAlchemy lists servers as host=one:5432&host=two:5432. A socket's directory may have colons of its own.
    if len(hosts) > 1 or (hosts and re.fullmatch(r"[^/:]+:[0-9]+", hosts[0])):
        options |= {name: value for name, value in _hosts(hosts).items() if value}
    return options
