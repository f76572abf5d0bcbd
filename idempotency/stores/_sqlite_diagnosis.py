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
    yield _version(sqlite3.sqlite_version_info)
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


def _version(number: tuple[int, int, int]) -> Finding:
    name = f"SQLite {'.'.join(map(str, number))}"
    if number >= (3, 51, 3) or (3, 50, 7) <= number < (3, 51) or (3, 44, 6) <= number < (3, 45):
        return Finding("version", "ok", name)
    detail = f"{name} has a rare bug that can damage a file in WAL mode when several processes write to it."
    remedy = "Use a Python whose SQLite is 3.51.3 or later, 3.50.7 or 3.44.6, unless your system has patched its own."
    return Finding("version", "warning", detail, remedy)
