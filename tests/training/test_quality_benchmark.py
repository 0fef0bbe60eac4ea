"""The protocols of `benchmarks.quality`, and the command on a small shop."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.quality_protocols import PROTOCOLS, some_users
from espalier.files import write_items
from espalier.training.evaluation import baselines_for, measure_baselines
from espalier.training.events import EventLog
from tests.support import forked
from tests.support.logs import DAY, make_typed_shop

SHOP = make_typed_shop(items=60, users=400, visits=2)
# Users come a day apart, so that some are new in any stretch of the log.
_LATER = np.array([int(user[5:]) for user in SHOP.events["user"].to_pylist()]) * DAY * 10**6
LOG = SHOP.events.set_column(
    2, "time", pa.array(SHOP.events["time"].cast(pa.int64()).to_numpy() + _LATER, SHOP.events["time"].type)
)
EVENTS = EventLog.of(LOG, SHOP.items)


def test_late_visitors_are_new_and_want_all_their_later_carts_and_purchases():
    trial = PROTOCOLS["google-store"].trial(EVENTS, validation=False)
    cases = trial.test
    assert len(trial.training) / len(EVENTS) == pytest.approx(0.8, abs=0.002)
    assert EVENTS.times[EVENTS.firsts[cases.cuts]].min() > trial.training.times.max()
    assert len(cases) > 4 * len(np.unique(EVENTS.firsts[cases.cuts])) > 200
    assert len(np.unique(cases.cuts - EVENTS.firsts[cases.cuts])) > 5
    for cut, wanted in zip(cases.cuts, np.split(cases.positions, cases.starts[1:-1]), strict=True):
        rows = np.sort(EVENTS.rows[EVENTS.firsts[cut] == EVENTS.firsts])
        history, later = np.split(rows, [cut - EVENTS.firsts[cut]])
        assert trial.events.rows[EVENTS.firsts[cut] : cut].tolist() == history.tolist() != []
        assert trial.events.rows[wanted].tolist() == later[LOG["type"].to_numpy()[later] != "view"].tolist()


@pytest.mark.parametrize("name", ["beauty", "grocery", "google-store"])
def test_validation_figures_do_not_depend_on_test_events(name):
    protocol, log = PROTOCOLS[name], LOG
    if name == "beauty":
        log = LOG.select(["user", "item"])  # Otherwise another item could sort elsewhere in its order.
    events = EventLog.of(log, SHOP.items)
    tested = protocol.trial(events, validation=False).test.positions
    items = log["item"].to_numpy().copy()
    items[events.rows[tested]] = "item-0"
    changed = EventLog.of(log.set_column(1, "item", pa.array(items)), SHOP.items)

    def figures(events, validation):
        trial = protocol.trial(events, validation)
        return measure_baselines(baselines_for(trial), trial, protocol.filter_seen)

    assert figures(changed, validation=True) == figures(events, validation=True)
    assert figures(changed, validation=False) != figures(events, validation=False)


def test_a_sample_has_whole_users():
    kept = some_users(EVENTS, 500)
    assert 500 <= kept.sum() < 550
    assert np.array_equal(kept, kept[EVENTS.firsts])


def test_a_kept_model_is_reused_unless_it_may_know_the_test_events(tmp_path):
    folder, models = tmp_path / "google-store", tmp_path / "models"
    folder.mkdir()
    pq.write_table(LOG, folder / "events.parquet")
    write_items(SHOP.items, folder / "items.csv")

    def run(*flags):
        return forked.run("benchmarks.quality", folder, "--models", models, "--epochs=1", *flags)

    first = run("--json")
    assert first.returncode == 0, first.stderr
    result = json.loads(first.stdout)
    figures = result["google-store"]
    assert figures["rule_recall@10"] > figures["popularity_recall@10"]
    best = max(figures[f"{name}_recall@10"] for name in ("rule", "own_counts", "buy_again", "item_to_item"))
    assert result["ratios"] == {"google-store_over_best_baseline": figures["model_recall@10"] / best}
    assert json.loads(run("--json").stdout) == result  # Another training would take another time.

    pq.write_table(LOG[: len(LOG) * 2 // 3], folder / "events.parquet")
    assert "was not trained on this set's training events alone" in run().stderr
