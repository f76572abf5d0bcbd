"""Keeps a step's effect and its receipt in one transaction, by listening to SQLAlchemy's events.

The listeners are on the classes `Session` and `Engine`, because a session writes before a step first sees it, and
neither SQLAlchemy nor MySQL can say afterwards whether it has. Outside a step they only take note of that.
"""

import re
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, ref

from sqlalchemy import Connection, Engine, RootTransaction, event
from sqlalchemy.orm import Session

_COMMENTS = r"(?:\s|/\*.*?\*/|--[^\n]*\n)*+"
_FLAGS = re.IGNORECASE | re.DOTALL
_WRITES = re.compile(_COMMENTS + r"(?:INSERT|UPDATE|DELETE|REPLACE|MERGE)\b", _FLAGS)
_ENDS = re.compile(_COMMENTS + r"(?:COMMIT|END|ABORT|ROLLBACK(?!\s+(?:(?:WORK|TRANSACTION)\s+)?TO\b))\b", _FLAGS)
_ENDS_ON_MYSQL = re.compile(
    _COMMENTS + r"(?:(?:CREATE|DROP)(?!\s+(?:OR\s+REPLACE\s+)?TEMPORARY\b)|BEGIN(?!\s+NOT\b)"
    r"|ALTER|RENAME|TRUNCATE|LOCK|GRANT|REVOKE|OPTIMIZE|REPAIR|FLUSH|START|ANALYZE\s+TABLE)\b",
    _FLAGS,
)

ENDED_BY_FUNCTION = (
    "its function committed or rolled back by itself. The step commits, so call `flush()` where the function needs an "
    "id, raise to roll back, and use `begin_nested()` to undo a part"
)
_COMMITS_ON_MYSQL = "its function sent a statement, such as CREATE TABLE, at which MySQL commits. Move that elsewhere"
_SECOND_DATABASE = (
    "its function wrote to another database than the one that holds the receipt. Give the step a session that is "
    "bound to one engine"
)


class Watch:
    """What is known of one session."""

    def __init__(self) -> None:
        # The step that is using the session, and the connection that holds its receipt while its function runs.
        self.step: str | None = None
        self.guarded: Connection | None = None
        # It is kept, so that a function which catches the exception still can't have its work committed.
        self.refusal: RuntimeError | None = None
        # The last transaction that wrote. A strong reference would keep its connection in `_by_connection` for ever.
        self._written: ref[RootTransaction] | None = None

    @staticmethod
    def of(session: Session) -> "Watch":
        if (watch := _by_session.get(session)) is None:
            watch = _by_session.setdefault(session, Watch())
        return watch

    def follow(self, connection: Connection) -> None:
        _by_connection[connection] = self

    @property
    def has_written(self) -> bool:
        transaction = None if self._written is None else self._written()
        return transaction is not None and transaction.is_active

    def see(self, connection: Connection, statement: str) -> None:
        if self.guarded is None:
            if _WRITES.match(statement) and (transaction := connection.get_transaction()) is not None:
                self._written = ref(transaction)
        elif _ENDS.match(statement) or self.guarded.closed:
            self.refuse(ENDED_BY_FUNCTION)
        elif connection.dialect.name in ("mysql", "mariadb") and _ENDS_ON_MYSQL.match(statement):
            self.refuse(_COMMITS_ON_MYSQL)
        elif connection is not self.guarded and _WRITES.match(statement):
            self.refuse(_SECOND_DATABASE)

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or RuntimeError(f"Step {self.step!r} was rolled back, because {reason}.")
        raise self.refusal


_by_session: WeakKeyDictionary[Session, Watch] = WeakKeyDictionary()
_by_connection: WeakKeyDictionary[Connection, Watch] = WeakKeyDictionary()


@event.listens_for(Session, "after_begin")
def _session_began(session: Session, transaction: object, connection: Connection) -> None:
    Watch.of(session).follow(connection)


@event.listens_for(Engine, "before_cursor_execute")
def _statement_is_sent(connection: Connection, cursor: object, statement: str, *rest: Any) -> None:
    if (watch := _by_connection.get(connection)) is not None:
        watch.see(connection, statement)


@event.listens_for(Session, "before_commit")
def _session_commits(session: Session) -> None:
    watch = _by_session.get(session)
    if watch is not None and watch.guarded is not None and not session.in_nested_transaction():
        watch.refuse(ENDED_BY_FUNCTION)


@event.listens_for(Engine, "commit")
def _connection_commits(connection: Connection) -> None:
    watch = _by_connection.get(connection)
    if watch is not None and watch.guarded is not None:
        # SQLAlchemy takes a failed commit to have ended the transaction, and would send no rollback.
        connection.connection.rollback()
        watch.refuse(ENDED_BY_FUNCTION)
