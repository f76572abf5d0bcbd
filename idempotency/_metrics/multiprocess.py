"""The store's gauges in prometheus_client's multiprocess mode.

In that mode an app's own endpoint reads the files in one directory, and calls no collector of ours. So we keep one
more file there, which holds the latest count of open cases. Ordinary gauges would not do, because this mode can
never remove a series: a settled group of cases would stay, and an outage would look like the last good reading.

The file is replaced whole. Its modification time says when the next reading is due, which lets the workers take
turns without a lock that a frozen worker could keep.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Iterator
from hashlib import sha256
from pathlib import Path

from prometheus_client.metrics_core import Metric
from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.multiprocess import MultiProcessCollector

from idempotency._engine.reporter import logger
from idempotency._metrics.open_cases import OpenCases

INTERVAL = 5.0
# How long the other workers leave a reading to the one that began it.
_TURN = 30.0
# A due time further off than this means that the clock was set back.
_LONGEST_REST = 600.0


class Publisher:
    """Keeps the file up to date, from a thread, because a worker that gets no requests must report too."""

    def __init__(self, cases: OpenCases, directory: str, prefix: str) -> None:
        self._cases = cases
        # prometheus_client takes the type and the mode from the name. The last part stands where a pid would.
        self._path = Path(directory, f"gauge_max_idempotency-{sha256(prefix.encode()).hexdigest()[:8]}.db")
        self._thread: threading.Thread | None = None

    def keep_running(self) -> None:
        """Start the thread, unless this process has it already. A forked worker does not inherit it."""
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._run, name="idempotency-metrics", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        failing = False
        while True:
            time.sleep(INTERVAL / 5)
            try:
                if self._is_due():
                    self._publish()
                failing = False
            except (OSError, RuntimeError) as error:
                if not failing and threading.main_thread().is_alive():
                    logger.error("The count of open cases could not be written for Prometheus: %s", error)
                failing = True

    def _is_due(self) -> bool:
        try:
            return not 0 < self._path.stat().st_mtime - time.time() < _LONGEST_REST
        except FileNotFoundError:
            return True

    def _publish(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            _set_due(self._path, _TURN)
        families = self._cases.read_to_the_end()
        draft = self._path.with_suffix(f".{os.getpid()}-{threading.get_ident()}.tmp")
        try:
            _write(draft, families)
            _set_due(draft, min(max(INTERVAL, self._cases.rest), _LONGEST_REST))
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)


class WorkerMetrics:
    """Everything in the directory except the store's gauges, for an endpoint that reads those afresh."""

    def __init__(self, cases: OpenCases) -> None:
        self._left_out = {family.name for family in cases.describe()}

    def collect(self) -> Iterator[Metric]:
        families = MultiProcessCollector(None).collect()  # type: ignore[no-untyped-call]
        return (family for family in families if family.name not in self._left_out)


def _set_due(path: Path, seconds: float) -> None:
    due = time.time() + seconds
    os.utime(path, (due, due))


def _write(path: Path, families: Iterable[Metric]) -> None:
    with contextlib.closing(MmapedDict(str(path))) as file:  # type: ignore[no-untyped-call]
        for family in families:
            for sample in family.samples:
                names, values = list(sample.labels), list(sample.labels.values())
                key = mmap_key(family.name, sample.name, names, values, family.documentation)
                file.write_value(key, sample.value, 0.0)  # type: ignore[no-untyped-call]
