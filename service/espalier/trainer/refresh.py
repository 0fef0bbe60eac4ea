"""One training: refresh the live model, test it, and publish it if it is no worse."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from safetensors import SafetensorError

from espalier.catalog.values import datetime_of
from espalier.engine.times import micros_of
from espalier.errors import EspalierError, StoreUnavailable
from espalier.events.log import Log
from espalier.feed.lease import Busy, Fenced
from espalier.models.builtin.model import BuiltinModel
from espalier.trainer.comparison import Comparison, TooFewEvents, is_no_worse
from espalier.trainer.inputs import Live, Logged
from espalier.trainer.leftovers import scratch_folder, settle
from espalier.trainer.records import Outcome, Records, Training
from espalier.trainer.settings import TrainerSettings
from espalier.training.fit import train
from espalier.versions.build import switch_model
from espalier.versions.folder import Version, in_front
from espalier.versions.seen import model_digest
from espalier.versions.store import Store

# A refresh counts afresh what follows each item, so a short log would undo what a long file taught. The test
# cannot be trusted to show that, since a few days' events touch only part of the catalog.
LEAST_LOG_SHARE = 0.25  # Of the events that the live model learned from,
LONG_LOG = timedelta(days=90)  # unless the log has run for this long.
_BUSY_SECONDS = 0.1


class Stopped(Exception):
    """The process was told to stop."""


class _Overtaken(Exception):
    pass


@dataclass(frozen=True)
class Refresh:
    """The caller holds the trainer's lease."""

    store: Store
    log: Log
    settings: TrainerSettings
    records: Records
    stop: threading.Event

    def run(self) -> Training:
        """Whatever it raises, what is served stays as it was."""
        with scratch_folder(self.store) as scratch:
            for broken in self.records.trainings[-1:]:
                if broken.outcome is not Outcome.PUBLISHED and broken.model:
                    settle(self.store, broken)
                    self.records.write(self.store.folder)
            live = Live.of(self.store)
            training = Training(datetime.now(UTC), Outcome.UNFINISHED, live.version.model)
            logged = Logged.read(self.log, live, training.started, self.settings.max_events)
            training.events = len(logged.events)
            try:
                comparison = self._comparison(live, logged, training.started)
            except TooFewEvents as error:
                training.outcome, training.cause = Outcome.WAITING, str(error)
                return training
            training.tested_from = datetime_of(comparison.since)
            training.tested_until = datetime_of(comparison.until)
            self.records.trainings.append(training)
            self._record(training)  # A full disk shows now, and not after minutes of work.
            try:
                self._attempt(training, live, comparison, comparison.earlier(logged.events), scratch)
            except Exception as error:
                if not isinstance(error, Stopped):
                    training.outcome, training.cause = Outcome.FAILED, str(error) or repr(error)
                with suppress(EspalierError, OSError):  # The next training settles it.
                    settle(self.store, training)
                    self._record(training)
                if training.outcome is not Outcome.PUBLISHED:
                    raise
            else:
                settle(self.store, training)
                self._record(training)
            return training

    def _comparison(self, live: Live, logged: Logged, now: datetime) -> Comparison:
        lost = [
            micros_of(each.tested_until)
            for each in self.records.trainings
            if each.live == live.version.model and each.outcome is Outcome.WORSE and each.tested_until
        ]
        comparison = Comparison.of(
            logged.events, live.products(), self._seen_until(live), max(lost, default=0)
        )
        learned = live.model.record.get("events", 0)
        needed = int(LEAST_LOG_SHARE * min(learned, self.settings.max_events))
        if len(logged.events) < needed and logged.began and now - logged.began < LONG_LOG:
            raise TooFewEvents(
                f"it learned from {learned:,} events, which a refresh from the log's {len(logged.events):,} "
                f"would forget. Wait for {needed:,}, or add its training file with `espalier events push`"
            )
        return comparison

    def _seen_until(self, live: Live) -> int:
        """The time after which no event can have shaped the live model."""
        name, record = live.version.model, live.model.record
        if record.get("events") == 0:  # It goes by content alone.
            return 0
        versions = [live.version, *self.store.folder.history()]
        served = self.records.served_since.get(name) or min(
            version.created for version in versions if name in version.served
        )
        # A stray date in a file must not put off training until then.
        if (until := record.get("until")) is not None and until <= micros_of(served):
            return int(until)
        if name not in self.records.served_since:
            self.records.served_since = {name: served}
            self.records.write(self.store.folder)
        return micros_of(served)

    def _attempt(
        self, training: Training, live: Live, comparison: Comparison, earlier: pa.Table, scratch: Path
    ) -> None:
        training.figures = comparison.figures(live.model, self._refreshed(live, earlier))
        if not is_no_worse(training.figures):
            training.outcome, training.cause = Outcome.WORSE, "a refresh did worse on the newest events"
            return
        self._record(training)
        # Read again, since events have come and users may have been erased during the test.
        events = Logged.read(self.log, live, datetime.now(UTC), self.settings.max_events).events
        model, training.events = self._refreshed(live, events), len(events)
        if not is_no_worse(comparison.figures(live.model, model)):  # Only a run that went astray fails this.
            training.outcome, training.cause = Outcome.WORSE, "the final run did worse on events that it had"
            return
        try:
            model.save(scratch / "model")
        except SafetensorError as error:  # How that library reports a full disk.
            raise StoreUnavailable(f"the model cannot be written to {scratch}: {error}") from None
        training.model = model_digest(scratch / "model")
        self._record(training)  # From here on, a kill would leave the model in the store.
        try:
            training.version = self._publish(self.store.folder.add_model(scratch / "model"), live).number
            training.outcome = Outcome.PUBLISHED
        except _Overtaken as error:
            training.outcome, training.cause = Outcome.OVERTAKEN, str(error)

    def _refreshed(self, live: Live, events: pa.Table) -> BuiltinModel:
        model = train(
            events,
            live.products(),
            origin=live.model,
            device=self.settings.device,
            may_keep_origin=False,
            on_step=self._heed_stop,
        )
        # The log runs past all that the live model had, even if that model could not say how far that was.
        return model.changed(record={**model.record, "until": pc.max(events["time"]).value})

    def _publish(self, name: str, live: Live) -> Version:
        def choose(active: Version) -> tuple[str, ...]:
            if active.models != live.version.models:
                raise _Overtaken(f"model {active.model} was made the live one during the training")
            return in_front(name, active)

        while True:
            self._heed_stop()
            with suppress(Busy, Fenced):
                return switch_model(self.store, lambda *_: None, choose, "trainer", force=False)
            self.stop.wait(_BUSY_SECONDS)

    def _record(self, training: Training) -> None:
        training.seconds = round((datetime.now(UTC) - training.started).total_seconds(), 1)
        self.records.write(self.store.folder)

    def _heed_stop(self) -> None:
        if self.stop.is_set():
            raise Stopped
