import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path


@contextmanager
def transaction(path: Path, schema: str) -> Iterator[sqlite3.Connection]:
    """One transaction at a time, across all processes."""
    with closing(sqlite3.connect(path, timeout=30)) as db, db:
        db.row_factory = sqlite3.Row
        # Unsynced commits survive a killed process. Only a power cut loses them, which a demo can bear.
        db.executescript(f"PRAGMA synchronous = OFF; BEGIN IMMEDIATE; {schema}")
        yield db
