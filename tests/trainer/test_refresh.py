"""What one training learns from, what it tests on, and when it publishes."""

from datetime import UTC, timedelta
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from espalier.engine.times import micros_of
from espalier.errors import InvalidInput
from espalier.experiments.lifecycle import started
from espalier.trainer import refresh
from espalier.trainer.comparison import Comparison, TooFewEvents
from espalier.trainer.inputs import Live, Logged
from espalier.trainer.records import Outcome
from espalier.training import fit
from espalier.training.fit import train
from espalier.training.settings import Settings
from espalier.versions.messages import Arm, NewExperiment
from tests.trainer.shop import END, FILE, ITEMS, NEW_TASTE, NOW, OLD_TASTE, events, first_model

SHIFTED = events(NEW_TASTE, 1500, days_ago=2)


def newest(table):
    return max(table["time"].to_pylist()).replace(tzinfo=UTC)


def with_record(**fields):
    record = first_model().record | fields
    return first_model().changed(record={name: value for name, value in record.items() if value is not None})


@pytest.fixture
def trained_on(monkeypatch):
    """The events of each run that the trainer starts."""
    tables = []
    monkeypatch.setattr(
        refresh, "train", lambda table, *a, **k: tables.append(table) or train(table, *a, **k)
    )
    return tables


def test_a_model_records_how_far_its_events_went():
    assert first_model().record["until"] == micros_of(newest(FILE))
    older, once = events(OLD_TASTE, 50, days_ago=60), Settings(epochs=1)
    assert train(older, ITEMS, once, origin=first_model()).record["until"] == micros_of(newest(FILE))
    untimed = train(older.drop_columns("time"), ITEMS, once)
    assert untimed.record["until"] is train(older, ITEMS, once, origin=untimed).record["until"] is None


def test_a_better_model_is_tested_on_unseen_events_and_published_with_all(shop, trained_on):
    shop.open()
    late = events(NEW_TASTE, 5, days_ago=1)
    shop.log.add(FILE, SHIFTED)
    shop.log.on_reading = lambda number: number == 2 and shop.log.add(late)
    before = shop.liked()

    training = shop.trainer().once()

    assert (training.outcome, training.model) == (Outcome.PUBLISHED, shop.live())
    tested, final = trained_on
    assert newest(FILE) < newest(tested) < training.tested_from < training.tested_until == newest(SHIFTED)
    assert len(final) == training.events == len(FILE) + len(SHIFTED) + len(late)
    assert shop.live_model().record["until"] == micros_of(newest(late))
    (figures,) = training.figures.values()
    assert figures.cases == 300 and figures.new_ndcg > figures.live_ndcg + 0.05
    assert shop.liked() >= before + 4
    assert shop.records().trainings == [training]
    assert shop.registry.get_sample_value("espalier_trainings_total", {"outcome": "published"}) == 1
    assert shop.trainer().once().outcome is Outcome.WAITING
    assert shop.operator.rollback().model == shop.first


def test_a_worse_model_is_recorded_and_not_tried_again_on_the_same_events(shop, monkeypatch):
    monkeypatch.setattr(fit, "plan_epochs", lambda *_, **__: 12)
    shop.open().log.add(events(NEW_TASTE, 800, days_ago=3), events(OLD_TASTE, 200, days_ago=2))
    training = shop.trainer().once()
    figures = training.figures["seen_filtered"]
    assert training.outcome is Outcome.WORSE and figures.new_ndcg < figures.live_ndcg - 0.05
    assert f"{figures.new_ndcg:.4f}" in training.summary()
    assert shop.stored_models() == {shop.live()} == {shop.first}
    assert "0 events or orders are newer than the last test's" in shop.trainer().once().cause
    assert shop.records().trainings == [training]


@pytest.mark.parametrize(
    ("logged", "cause"),
    [
        ([], "holds no event"),
        ([FILE], "0 events or orders are newer than the live model's, and 400"),
        ([FILE, SHIFTED[:399]], "399 events"),
        (
            [FILE, events(NEW_TASTE, 500, days_ago=0).set_column(2, "time", [[NOW + timedelta(9)] * 500])],
            "0 ev",
        ),
        ([events(range(500, 520), 500, days_ago=1)], "holds no event for an item of the catalog"),
    ],
)
def test_with_too_few_new_events_nothing_is_done(shop, trained_on, logged, cause):
    shop.open().log.add(*logged)
    training = shop.trainer().once()
    assert training.outcome is Outcome.WAITING and cause in training.summary()
    assert trained_on == shop.records().trainings == []


def test_events_that_all_have_one_time_cannot_be_split():
    table = SHIFTED.set_column(2, "time", [[NOW] * len(SHIFTED)])
    table = table.set_column(0, "user", [[str(row) for row in range(len(table))]])
    with pytest.raises(TooFewEvents, match="one time"):
        Comparison.of(table, ITEMS, 0)


def test_a_gain_on_repeats_cannot_hide_a_loss_on_other_items():
    later = pa.array([time + timedelta(milliseconds=1) for time in SHIFTED["time"].to_pylist()])
    tests = Comparison.of(pa.concat_tables([SHIFTED, SHIFTED.set_column(2, "time", later)]), ITEMS, 0).tests
    assert {filtered: len(cases) for filtered, cases in tests.items()} == {True: 300, False: 600}


@pytest.mark.parametrize("until", [None, micros_of(NOW + timedelta(days=9000))], ids=["missing", "future"])
def test_a_model_that_cannot_say_what_it_saw_is_tested_from_when_it_was_first_served(shop, until):
    shop.open(with_record(until=until)).log.add(FILE, SHIFTED)
    assert "0 events" in shop.trainer().once().cause
    records = shop.records()
    assert records.served_since == {shop.first: shop.versions().history()[0].created}
    records.served_since[shop.first] = END - timedelta(days=10)  # Retention has removed such a version.
    records.write(shop.versions())
    assert shop.trainer().once().outcome is Outcome.PUBLISHED
    assert shop.live_model().record["until"] == micros_of(newest(SHIFTED))


def test_a_short_log_does_not_replace_what_a_long_file_taught(shop):
    shop.open(with_record(events=100_000)).log.add(SHIFTED)
    training = shop.trainer().once()
    assert (training.outcome, shop.live()) == (Outcome.WAITING, shop.first)
    assert "Wait for 25,000, or add its training file" in training.cause
    shop.log.received = NOW - timedelta(days=91)
    assert shop.trainer().once().outcome is Outcome.PUBLISHED


def test_variants_count_for_their_products_in_todays_catalog(shop, trained_on):
    operator = shop.open().operator
    variants = [{"id": f"item-{n}-M", "_parent": f"item-{n}", "available": True} for n in NEW_TASTE]
    operator.change(*variants, {"id": "item-500", "title": "new", "available": True})
    operator.change({"id": "item-60-M", "_delete": True})
    shop.log.add(SHIFTED.set_column(1, "item", [[f"{id}-M" for id in SHIFTED["item"].to_pylist()]]))
    assert shop.trainer().once().outcome is Outcome.PUBLISHED
    assert trained_on[-1]["item"].to_pylist() == SHIFTED["item"].to_pylist()
    assert set(shop.live_model().ids.to_pylist()) == {*ITEMS["id"].to_pylist(), "item-500"}


def test_only_the_newest_events_are_read_from_a_long_log(shop):
    shop.open().log.add(SHIFTED, FILE)
    read = Logged.read(shop.log, Live.of(shop.store()), NOW, 1000).events
    assert read["item"].to_pylist() == SHIFTED["item"][-1000:].to_pylist()


def test_a_change_of_model_during_the_training_stands(shop):
    shop.open()
    with_record(note="another").save(shop.folder / "other")
    other = shop.versions().add_model(shop.folder / "other")
    shop.operator.publish(other)
    shop.log.add(SHIFTED)
    shop.log.on_reading = lambda number: number == 2 and shop.operator.rollback()
    training = shop.trainer().once()
    assert (training.outcome, training.model, shop.live()) == (Outcome.OVERTAKEN, None, shop.first)
    assert shop.stored_models() == {shop.first, other}


def test_stock_changes_and_an_experiment_during_the_training_are_kept(shop):
    def meanwhile(number):
        if number == 2:
            shop.operator.change({"id": "item-61", "available": False}, {"id": "item-62", "available": True})
            shop.operator.switch(
                partial(started, NewExperiment("trial", "home", [Arm("a"), Arm("b")])), "start"
            )

    shop.open().log.add(SHIFTED)
    shop.log.on_reading = meanwhile
    assert shop.trainer().once().outcome is Outcome.PUBLISHED
    (experiment,) = shop.versions().history()[-1].experiments
    assert {arm.model for arm in experiment.arms} == {shop.first}
    shop.operator.reach_version(shop.versions().history()[-1].number)
    assert shop.operator.served(candidates=["item-61", "item-62"]) == {"item-62"}


def test_a_final_run_that_went_astray_is_not_published(shop, monkeypatch):
    def second_fails(table, *arguments, **options):
        model = train(table, *arguments, **options)
        if shop.log.readings == 2:
            model.known.biases[np.isin(model.ids, SHIFTED["item"])] = -1e4
            model.known.similarity[:] = 0
        return model.changed()

    monkeypatch.setattr(refresh, "train", second_fails)
    shop.open().log.add(SHIFTED)
    assert "final run" in shop.trainer().once().cause
    assert shop.stored_models() == {shop.first}


def test_an_imported_model_is_refused(shop):
    from espalier.models.folder import load_model
    from tests.support.checkpoints import Checkpoint
    from tests.trainer.processes import in_process

    checkpoint, out = Checkpoint("llama", shop.folder), shop.folder / "imported"
    flags = "--checkpoint", checkpoint.path, "--sids", checkpoint.sids_path, "--head", "dense", "--out", out
    in_process("import-model", *flags)
    shop.operator = shop.worker(model=out, items=shop.items_path(pa.table({"id": load_model(out).ids})))
    shop.log = shop.stop = None
    with pytest.raises(InvalidInput, match=f"{shop.live()}, is an imported one"):
        shop.trainer().once()
