"""Signals are noted, and acted on between steps. An exception from a handler could strike inside a lock."""

import signal
import sys
import time

_received: list[int] = []


def listen() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: _received.append(number))


def exit_if_asked() -> None:
    if _received:
        sys.exit(128 + _received[0])


def pause() -> None:
    time.sleep(0.1)
    exit_if_asked()
