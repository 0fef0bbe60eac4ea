"""The last day's report, for Prometheus."""

import threading
import time
from collections.abc import Iterable
from contextlib import suppress

import duckdb
import structlog
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from espalier.catalog.values import DAY, now_micros
from espalier.errors import NotReady
from espalier.events.log import Log
from espalier.experiments.attribution import OTHER_PLACEMENTS, Products, tally, tally_reads_from
from espalier.experiments.messages import ReportRow
from espalier.versions.background import lower_priority

REFRESH_SECONDS = 60.0
MOST_PLACEMENTS = 20  # Callers name them, and each is a series for every shelf.
_REST_PER_WORK = 30  # A large log is read less often, so that reading takes little of a worker's time.
_MEANINGS = {
    "pages": "Pages shown in the last 24 hours, by all workers",
    "clicks": "Clicks credited to those pages",
    "purchases": "Purchases credited to those pages",
    "value": "The money value of those purchases",
}

logger = structlog.get_logger()


class ReportGauges(Collector):
    """A scrape gives the last result, and starts a refresh if one is due. Unscraped, it does nothing."""

    def __init__(self, log: Log, products: Products | None = None) -> None:
        self._log, self._products = log, products
        self._latest: tuple[float, list[ReportRow]] | None = None  # When it was read, and what.
        self._lock = threading.Lock()
        self._due = 0.0
        self._closed = False
        self._thread: threading.Thread | None = None
        self._db: duckdb.DuckDBPyConnection | None = None

    def collect(self) -> Iterable[Metric]:
        latest = self._latest
        self._refresh_if_due()
        if latest is None:
            return
        read, rows = latest
        yield GaugeMetricFamily(
            "espalier_recent_age_seconds", "How old the recent figures are", time.monotonic() - read
        )
        for name, meaning in _MEANINGS.items():
            # One series is always there, so that a shop with no pages differs from a log that cannot be read.
            sums: dict[tuple[str, str], float] = {} if rows else {("", OTHER_PLACEMENTS): 0}
            for row in rows:
                labels = row.shelf, row.placement or ""
                sums[labels] = sums.get(labels, 0) + getattr(row, name)
            family = GaugeMetricFamily(f"espalier_recent_{name}", meaning, labels=["shelf", "placement"])
            for labels, total in sums.items():
                family.add_metric(labels, total)
            yield family

    def close(self) -> None:
        """End a refresh that is under way. Call it before the log is closed."""
        with self._lock:
            self._closed = True
        while self._thread and self._thread.is_alive():
            if db := self._db:
                with suppress(duckdb.Error):  # It has just been closed.
                    db.interrupt()
            self._thread.join(0.02)  # An interrupt that falls between two queries is lost.

    def _refresh_if_due(self) -> None:
        with self._lock:
            busy = self._thread is not None and self._thread.is_alive()
            if not (busy or self._closed) and time.monotonic() >= self._due:
                self._thread = threading.Thread(target=self._refresh, name="reports")
                self._thread.start()

    def _refresh(self) -> None:
        began, now = time.monotonic(), now_micros()
        rest = REFRESH_SECONDS
        try:
            lower_priority()
            with self._log.reading(tally_reads_from(now - DAY)) as db:
                self._db = db
                self._latest = began, tally(db, now - DAY, now, self._products, MOST_PLACEMENTS)
        except NotReady:  # The worker has no catalog yet, so the next scrape tries again.
            rest = 0.0
        except Exception as error:  # The figures grow old, which their age shows.
            if not self._closed:
                logger.warning("cannot refresh the report's gauges", cause=str(error))
        finally:
            self._db = None
            self._due = began + max(rest, _REST_PER_WORK * (time.monotonic() - began))
