"""The first app of docs/exactly-once.md, with a short lease, and a fault at the point that FAULT names."""

import functools
import os
import signal

from sqlalchemy import event
from sqlalchemy.orm import Session

import idempotency
from tests.support.docs import run_examples


def fault(number, *arguments):
    if os.environ.pop("FAULT", None):
        signal.raise_signal(number)


moment, name = os.environ["FAULT"].split()
event.listen(Session, moment, functools.partial(fault, signal.Signals[name]))
idempotency.Policy = functools.partial(idempotency.Policy, lease=1)
app = run_examples("docs/exactly-once.md", "A step in your transaction").app
