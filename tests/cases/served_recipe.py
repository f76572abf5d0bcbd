"""The app without SQLAlchemy from docs/exactly-once.md, with a short lease, and the fault that FAULT names."""

import functools
import os
import re
import signal
import sqlite3
import threading
from pathlib import Path

import idempotency


def fault(point, number):
    if os.environ["FAULT"] == point and threading.current_thread() is not threading.main_thread():
        os.environ["FAULT"] = ""
        signal.raise_signal(number)


class Faulty(sqlite3.Connection):
    def execute(self, *arguments):
        fault("pause", signal.SIGSTOP)
        return super().execute(*arguments)

    def commit(self):
        fault("before", signal.SIGKILL)
        super().commit()
        fault("after", signal.SIGKILL)


page = (Path(__file__).parents[2] / "docs/exactly-once.md").read_text()
os.chdir(os.environ["DIRECTORY"])
sqlite3.connect = functools.partial(sqlite3.connect, factory=Faulty)
idempotency.Policy = functools.partial(idempotency.Policy, lease=1)
exec(re.search(r"## Without SQLAlchemy.*?```python\n(.*?)```", page, re.S)[1])
