"""When trainings happen, and what one that breaks off leaves behind."""

import errno
import os
import shutil
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest

from espalier.cli.process_options import seconds_of
from espalier.errors import Damaged, InvalidInput, StoreUnavailable
from espalier.feed.lease import Busy
from espalier.trainer import refresh
from espalier.trainer.lease import sole_trainer
from espalier.trainer.records import Figures, Outcome, Records, Training
from espalier.versions import build
from espalier.versions.folder import VersionFolder
from tests.trainer.shop import NEW_TASTE, NOW, events

SHIFTED = events(NEW_TASTE, 600, days_ago=2)
HOUR = 3600


class Killed(BaseException):
    """Passes every `except Exception`."""


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1.5m", 90), ("24h", 86_400), ("7d", 604_800)])
def test_periods(text, seconds):
    assert seconds_of(text) == seconds


@pytest.mark.parametrize("text", ["", "24", "0h", "-1h", "1w", "nanh", "9999d", "1h30m"])
def test_what_is_no_period(text):
    with pytest.raises(InvalidInput, match="not a period"):
        seconds_of(text)


@pytest.mark.parametrize(
    ("outcomes", "age", "wait"),
    [
        ([], 0, 0),
        ([Outcome.PUBLISHED], 600, 3000),
        ([Outcome.FAILED, Outcome.WORSE], 600, 3000),
        ([Outcome.PUBLISHED], 2 * HOUR, 0),
        ([Outcome.PUBLISHED], -99 * HOUR, 0),
        ([Outcome.PUBLISHED, Outcome.UNFINISHED], 1, 0),
        ([Outcome.FAILED, Outcome.UNFINISHED], 10, 50),
        ([Outcome.UNFINISHED] * 200, 600, 3000),
    ],
)
def test_the_next_training_is_due_by_the_stores_records(outcomes, age, wait):
    records = Records(trainings=[Training(NOW - timedelta(seconds=age), each, "m") for each in outcomes])
    assert records.seconds_until_due(HOUR, NOW) == wait


def test_a_restart_trains_only_if_that_is_due(shop, monkeypatch):
    shop.open().log.add(SHIFTED)
    pauses = []
    monkeypatch.setattr(shop.stop, "wait", lambda seconds: pauses.append(seconds) or seconds > 1)
    for age, live_changes in ((0.5, False), (1.5, True)):
        Records(trainings=[Training(NOW - timedelta(days=age), Outcome.WORSE, "m")]).write(shop.versions())
        shop.trainer().run(24 * HOUR)
        assert (shop.live() != shop.first) == live_changes
    assert [round(seconds / HOUR) for seconds in pauses if seconds > 1] == [12, 24]


def test_one_trains_at_a_time_and_builds_go_on(any_shop):
    shop = any_shop.open()
    with sole_trainer(shop.store()):
        with pytest.raises(Busy, match="another trainer"):
            shop.trainer().once()
        assert shop.operator.publish(shop.first).number == 2
    assert shop.trainer().once().outcome is Outcome.WAITING


def test_a_stop_ends_the_training_and_the_next_start_repeats_it(shop):
    shop.open().log.add(SHIFTED)
    shop.log.on_reading = lambda _: shop.stop.set()
    shop.trainer().run(HOUR)
    assert [each.outcome for each in shop.records().trainings] == [Outcome.UNFINISHED]
    assert shop.records().seconds_until_due(HOUR, NOW + timedelta(hours=0.5)) == 0


@pytest.mark.parametrize("step", [(shutil, "copyfile"), (build, "save_catalog")], ids=["model", "version"])
def test_a_full_disk_leaves_the_store_as_it_was(shop, monkeypatch, step):
    shop.open().log.add(SHIFTED)
    trainer, before = shop.trainer(), set((shop.folder / "data").glob("*/*"))
    monkeypatch.setattr(*step, raising(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))))
    with pytest.raises(StoreUnavailable, match="No space"):
        trainer.once()
    assert set((shop.folder / "data").glob("*/*")) == before
    (training,) = shop.records().trainings
    assert training.outcome is Outcome.FAILED and "No space" in training.cause and training.figures


def test_the_loop_counts_a_failure_and_goes_on(shop, monkeypatch):
    def on_reading(number):
        if number == 1:
            raise StoreUnavailable("Redis is away")

    shop.open().log.on_reading = on_reading
    shop.trainer(lambda _: shop.stop.set()).run(0.01)
    for outcome in ("failed", "waiting"):
        assert shop.registry.get_sample_value("espalier_trainings_total", {"outcome": outcome}) == 1
    assert shop.registry.get_sample_value("espalier_failed_trainings") == 0


def test_failures_in_a_row_include_those_that_killed_an_earlier_trainer(shop):
    def on_reading(number):
        seen.append(shop.registry.get_sample_value("espalier_failed_trainings"))
        if number == 2:
            shop.stop.set()
        raise StoreUnavailable("Redis is away")

    seen, shop.open().log.on_reading = [], on_reading
    killed = Training(NOW - timedelta(days=1), Outcome.UNFINISHED, "model")
    Records(trainings=[killed] * 3).write(shop.versions())
    shop.trainer().run(0.01)
    assert seen == [3, 4]


@pytest.mark.parametrize("published", [False, True])
def test_the_next_training_settles_a_kill_while_publishing(shop, monkeypatch, published):
    def switch_and_die(*arguments, **options):
        if published:
            build.switch_model(*arguments, **options)
        raise Killed

    shop.open().log.add(SHIFTED)
    monkeypatch.setattr(refresh, "switch_model", switch_and_die)
    with pytest.raises(Killed):
        shop.trainer().once()
    (new,) = shop.stored_models() - {shop.first}
    if not published:
        (shop.folder / f"data/models/.{new}.0a1b2c3d").mkdir()  # What a kill a moment earlier leaves.
    shop.log.table = SHIFTED[:0]
    shop.trainer().once()
    assert shop.stored_models() == {shop.first, shop.live()}
    (training,) = shop.records().trainings
    assert training.outcome is (Outcome.PUBLISHED if published else Outcome.UNFINISHED)


def test_a_killed_trainings_temporary_files_are_removed(shop, monkeypatch):
    (temporary := shop.folder / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    used = []
    shop.open().log.on_reading = lambda _: used.append(Path(tempfile.mkdtemp()))
    shop.trainer().once()
    used[0].mkdir(parents=True)  # As a kill would have left it.
    shop.trainer().once()
    assert list(temporary.iterdir()) == [] and tempfile.gettempdir() == str(temporary)


def test_stored_records_open_and_newer_or_damaged_ones_are_refused(tmp_path):
    folder, path = VersionFolder(str(tmp_path)), tmp_path / "trainings.json"
    shutil.copy(Path(__file__).with_name("trainings-1.json"), path)
    worse, published = Records.read(folder).trainings
    assert (worse.outcome, published.outcome, published.version) == (Outcome.WORSE, Outcome.PUBLISHED, 2)
    assert isinstance(published.figures["seen_filtered"], Figures)
    astray = path.read_text().replace(published.model, "../versions")
    for content, cause in (
        ('{"format": 2, "trainings": 1}', "has format 2"),
        ("{", "deleted"),
        (astray, "model"),
    ):
        path.write_text(content)
        with pytest.raises(Damaged, match=cause):
            Records.read(folder)
