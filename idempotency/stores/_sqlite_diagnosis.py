"""What `doctor` checks in a SQLite store."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from idempotency.stores._backend import Finding


def examine(path: Path) -> Iterator[Finding]:
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", timeout=5, uri=True)) as db:
            db.execute("SELECT 1 FROM idempotency_records LIMIT 0")
            (damage,) = db.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.Error as error:
        remedy = "Check the path: sqlite:///relative.db or sqlite:////absolute.db. The first keyed request makes it."
        yield Finding("reachability", "problem", f"SQLite: {error}", remedy)
        return
    yield Finding("reachability", "ok", "The file holds a store.")
    yield Finding("version", "ok", f"SQLite {sqlite3.sqlite_version}")
    if os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
        yield Finding("permissions", "ok", "This user may write the file and its directory.")
    else:
        detail = "This user may not write the file, or its directory."
        yield Finding("permissions", "problem", detail, "Allow both: SQLite keeps its log beside the file.")
    if damage == "ok":
        yield Finding("integrity", "ok", "No damage found.")
    else:
        yield Finding("integrity", "problem", damage, "Stop the app, and use the sqlite3 shell's .recover.")
    free = shutil.disk_usage(path.parent).free // 2**20
    if free < 100:
        yield Finding("disk", "warning", f"{free} MiB free.", "Make room: on a full disk keyed requests get 503.")
    else:
        yield Finding("disk", "ok", f"{free:,} MiB free.")
