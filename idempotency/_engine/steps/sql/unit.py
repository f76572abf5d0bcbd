"""One step's use of a session: what is refused, and the statements that claim, fill and commit its receipt."""

import contextlib
import os
from collections.abc import Callable
from typing import Literal, NoReturn

from msgspec.structs import asdict
from sqlalchemy import ColumnElement, Connection, Engine, bindparam
from sqlalchemy.exc import DBAPIError, UnboundExecutionError
from sqlalchemy.orm import Session, SessionTransactionOrigin

from idempotency._core.receipts import Receipt
from idempotency._engine.steps.sql.databases import BY_DIALECT, Database, MySQL
from idempotency._engine.steps.sql.table import NAME, RECEIPTS
from idempotency._engine.steps.sql.watch import ENDED_BY_FUNCTION, Watch

# Every round but the last has lost to another transaction, and few attempts at one operation overlap.
_ROUNDS = 5

# Every step runs this, and building a statement costs SQLAlchemy more than running it.
_FILL = RECEIPTS.update().where(
    RECEIPTS.c.operation == bindparam("of_operation"),
    RECEIPTS.c.step == bindparam("of_step"),
    RECEIPTS.c.result.is_(None),
)

# "ours" means that no earlier call committed, and that none can until this transaction ends.
Claimed = Receipt | Literal["ours", "locked"]


class Unit:
    """Making one reserves the session for the step, until `close`. Neither of the two touches the database."""

    def __init__(self, session: Session, step: str, store_file: str | None) -> None:
        self._session = session
        self._step = step
        self._watch = Watch.of(session)
        if self._watch.step is not None:
            self._refuse(f"step {self._watch.step!r} is using its session. Give parallel steps a session each")
        self._engine = self._checked_engine(store_file)
        self._check_session()
        self._watch.step = step

    def close(self) -> None:
        self._watch.step = self._watch.guarded = self._watch.refusal = None

    def claim(self, blank: Receipt, is_stale: Callable[[Receipt], bool], wait: int) -> Claimed:
        """Insert the receipt, or return the one that is there. `wait` is how many milliseconds a lock may take."""
        if not self._session.in_transaction():
            self._session.begin()
        connection = self._session.connection(bind_arguments={"bind": self._engine})
        self._watch.follow(connection)
        database = BY_DIALECT[connection.dialect.name](connection)
        conflict: DBAPIError | None = None
        for _ in range(_ROUNDS):
            try:
                claimed = self._contend(database, blank, is_stale, wait)
            except DBAPIError as error:
                match database.trouble(error):
                    case "no table":
                        self._refuse(
                            f"the table {NAME} is missing. Call idempotency.sqlalchemy.receipts_table(Base.metadata) "
                            "beside your models, and create the table with `create_all` or a migration"
                        )
                    case "locked":
                        return "locked"
                    case None:
                        raise
                # The session's own rollback would expire the objects that the handler has loaded.
                connection.connection.rollback()
                conflict = error
                continue
            if claimed == "ours":
                if conflict is not None:
                    # The rollback dropped the locks and settings that the app gave this transaction.
                    raise conflict
                self._watch.guarded = connection
            if claimed is not None:
                return claimed
        return "locked"

    def flush(self) -> None:
        """Call this when the function has returned. It raises unless the receipt's transaction is still open."""
        if self._watch.refusal is not None or not self._guarded().in_transaction():
            self._watch.refuse(ENDED_BY_FUNCTION)
        self._session.flush()

    def fill(self, blank: Receipt, result: str) -> None:
        values = {"of_operation": blank.operation, "of_step": blank.step, "result": result}
        if self._guarded().execute(_FILL, values).rowcount != 1:
            self._watch.refuse("the database ended its transaction early. Let database errors leave the function")

    def commit(self) -> None:
        self._watch.guarded = None
        self._session.commit()

    def roll_back(self) -> None:
        self._watch.guarded = None
        # A rollback fails when the connection is lost, which ends the transaction too. The first error says more.
        with contextlib.suppress(Exception):
            self._session.rollback()

    def _contend(
        self, database: Database, blank: Receipt, is_stale: Callable[[Receipt], bool], wait: int
    ) -> Claimed | None:
        """None if the receipt changed between two statements."""
        if database.autocommits():
            self._refuse("its connection is in autocommit mode. Give it a session on an engine without AUTOCOMMIT")
        with database.contending(wait):
            # Only an insert waits for a row that is not yet committed. A SELECT, even FOR UPDATE, would find none.
            if database.insert(asdict(blank)):
                return "ours"
            query = RECEIPTS.select().where(_row_of(blank))
            if isinstance(database, MySQL):  # There, only a locking read sees past the transaction's snapshot.
                query = query.with_for_update(read=True)
            if (row := database.connection.execute(query).mappings().first()) is None:
                return None
            if not is_stale(found := Receipt(**row)):
                return found
            take_over = RECEIPTS.update().where(_row_of(blank), RECEIPTS.c.expires == found.expires)
            return "ours" if database.connection.execute(take_over.values(asdict(blank))).rowcount else None

    def _guarded(self) -> Connection:
        assert self._watch.guarded is not None
        return self._watch.guarded

    def _checked_engine(self, store_file: str | None) -> Engine:
        try:
            engine = self._session.get_bind(clause=RECEIPTS.insert())
        except UnboundExecutionError:
            self._refuse("its session has no engine for the receipt. Make the session with `bind=engine`")
        if not isinstance(engine, Engine):
            self._refuse("its session is bound to a connection, whose owner decides what commits. Bind it to an engine")
        if engine.dialect.name not in BY_DIALECT:
            self._refuse(f"receipts need PostgreSQL, MySQL, MariaDB or SQLite, not {engine.dialect.name}")
        file = engine.url.database if engine.dialect.name == "sqlite" else None
        if file and store_file and os.path.realpath(file) == os.path.realpath(store_file):
            self._refuse("its transaction would lock the store out of their SQLite file. Give the store its own file")
        return engine

    def _check_session(self) -> None:
        session = self._session
        if session.in_nested_transaction():
            self._refuse("its session has an open savepoint. Take the step outside `begin_nested()`")
        if (transaction := session.get_transaction()) and transaction.origin is SessionTransactionOrigin.BEGIN:
            self._refuse("its session is inside `begin()`, and the step must commit. Open the session without that")
        if session.new or session.deleted or any(map(session.is_modified, session.dirty)) or self._watch.has_written:
            self._refuse(
                "its session has changes from before the step. Make them in the step's function, or commit them first"
            )

    def _refuse(self, reason: str) -> NoReturn:
        raise RuntimeError(f"Step {self._step!r} was not run, because {reason}.")


def _row_of(receipt: Receipt) -> ColumnElement[bool]:
    return (RECEIPTS.c.operation == receipt.operation) & (RECEIPTS.c.step == receipt.step)
