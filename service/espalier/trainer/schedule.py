"""The trainer as a process: when it trains, and how it reports."""

import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge

from espalier.errors import EspalierError, InvalidInput, NotReady
from espalier.events.log import Log
from espalier.feed.lease import Busy
from espalier.trainer.lease import sole_trainer
from espalier.trainer.records import RETRY_SECONDS, Outcome, Records, Training
from espalier.trainer.refresh import Refresh, Stopped
from espalier.trainer.settings import TrainerSettings
from espalier.versions.background import trim_allocators
from espalier.versions.store import Store

_BUSY_SECONDS = 10.0

logger = structlog.get_logger()


class Trainer:
    """Any number can run on a store. They share one schedule, and whichever gets the lease trains."""

    def __init__(
        self,
        store: Store,
        log: Log,
        settings: TrainerSettings,
        registry: CollectorRegistry,
        stop: threading.Event,
        on_training: Callable[[Training], None] = lambda _: None,
    ) -> None:
        self._store, self._log, self._settings = store, log, settings
        self._stop, self._on_training = stop, on_training
        trainings = Counter(
            "espalier_trainings", "Trainings from the event log", ["outcome"], registry=registry
        )
        self._counts = {each.value: trainings.labels(each) for each in Outcome if each != Outcome.UNFINISHED}
        # The records also know of trainings that were killed, but not of failures to begin one.
        self._failures = 0
        meaning = "The latest trainings in a row that failed or were killed"
        Gauge("espalier_failed_trainings", meaning, registry=registry).set_function(lambda: self._failures)

    def once(self) -> Training:
        """Train now, due or not. Raises Busy if another is at work, and Stopped once `stop` is set."""
        with sole_trainer(self._store):
            return self._train(Records.read(self._store.folder))

    def run(self, every: float) -> None:
        """Train once in each period of `every` seconds, until `stop` is set."""
        pause = 0.0
        while not self._stop.wait(pause):
            try:
                pause = self._step(every)
            except Stopped:
                return
            except (Busy, NotReady) as error:
                pause = min(every, _BUSY_SECONDS)
                logger.debug("not training", cause=str(error))
            except Exception as error:
                self._counts[Outcome.FAILED].inc()
                self._failures += 1
                pause = every if isinstance(error, InvalidInput) else min(every, RETRY_SECONDS)
                expected = isinstance(error, EspalierError | OSError)
                logger.error("cannot train", cause=str(error), exc_info=not expected)
            trim_allocators()

    def _step(self, every: float) -> float:
        """Train if that is due, and return the seconds to wait."""
        with sole_trainer(self._store):
            records = Records.read(self._store.folder)
            if seconds := records.seconds_until_due(every, datetime.now(UTC)):
                self._failures = records.failures
                return seconds
            self._failures = max(self._failures, records.failures)
            return max(0.0, every - self._train(records).seconds)

    def _train(self, records: Records) -> Training:
        training = Refresh(self._store, self._log, self._settings, records, self._stop).run()
        self._counts[training.outcome].inc()
        self._failures = records.failures
        logger.info("training", **msgspec.to_builtins(training))
        self._on_training(training)
        return training


def be_first_to_be_killed() -> None:
    """If the host runs out of memory, Linux should end this process and not a worker."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
