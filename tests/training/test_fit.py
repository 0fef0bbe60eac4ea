"""Whole training runs on small shops."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

from espalier.files import SidMap
from espalier.training import learner, validation
from espalier.training.evaluation import Trial, evaluate
from espalier.training.events import EventLog, Split, newest_items
from espalier.training.fit import train
from espalier.training.ranking import Ranker
from espalier.training.settings import Settings
from espalier.training.synthetic import make_shop
from tests.support.shop import trained_shop

SMALL = make_shop(items=50, users=60)
BRIEF = Settings(split=Split.LAST, epochs=1)


def weights(model):
    tensors = [tensor.flatten() for tensor in model.network.state_dict().values()]
    return torch.cat(tensors).tolist(), model.known.vectors.tolist(), model.known.sids.tolist()


def sids_by_id(model):
    return dict(zip(model.known.ids.to_pylist(), model.known.sids.tolist(), strict=True))


def figures(model, events, items=None, cold=0.0):
    trial = Trial.of(EventLog.of(events, items), Split.LAST, cold, 1000)
    return evaluate(Ranker.of(model, trial.events, trial.eligible, "cpu"), trial)


def replaced(table, name, column):
    return table.set_column(table.column_names.index(name), name, column)


def test_the_same_seed_gives_the_same_model():
    first, again, other = (train(SMALL.events, SMALL.items, replace(BRIEF, seed=seed)) for seed in (1, 1, 2))
    assert weights(first) == weights(again) != weights(other)
    assert first.sid_map == again.sid_map != other.sid_map


def test_the_spelling_of_ids_never_reaches_the_model():
    events = replaced(SMALL.events, "item", pc.utf8_reverse(SMALL.events["item"]))
    items = replaced(SMALL.items, "id", pc.utf8_reverse(SMALL.items["id"]))
    assert weights(train(events, items, BRIEF)) == weights(train(SMALL.events, SMALL.items, BRIEF))


def test_held_out_events_never_reach_the_model():
    rows = SMALL.events.to_pylist()
    for last in {row["user"]: row for row in rows}.values():
        last["item"] = "item-0"
    changed = pa.Table.from_pylist(rows, SMALL.events.schema)
    assert weights(train(changed, SMALL.items, BRIEF)) == weights(train(SMALL.events, SMALL.items, BRIEF))


def test_the_content_of_cold_items_never_reaches_the_model():
    settings, cold = replace(BRIEF, cold=0.2), newest_items(SMALL.items, 0.2)
    changed = replaced(SMALL.items, "title", pc.if_else(cold, "boots", SMALL.items["title"]))
    model = train(SMALL.events, SMALL.items, settings)
    assert weights(model) == weights(train(SMALL.events, changed, settings))
    assert set(sids_by_id(model)) == set(SMALL.items["id"].filter(~cold).to_pylist())


def test_defaults_suit_a_shop_of_fifty_items():
    shop = make_shop(items=50, users=150)
    result = figures(train(shop.events, shop.items, Settings(split=Split.LAST)), shop.events, shop.items)
    assert result["seen_kept"]["model"]["ndcg@10"] > 1.5 * result["seen_kept"]["popularity"]["ndcg@10"]
    assert result["warnings"] == []


@pytest.mark.parametrize(("users", "items"), [("u", "a"), ("uuu", "aaa"), ("uvw", "abc"), ("uuvv", "abba")])
def test_the_smallest_logs_train(users, items):
    log = pa.table({"user": list(users), "item": list(items)})
    model, events = train(log), EventLog.of(log)
    ranker = Ranker.of(model, events, np.ones(len(events.catalog), bool), "cpu")
    prior = ranker.rank(events.cases(np.array([0])), len(events.catalog), filter_seen=True)
    assert sorted(prior.items[0]) == list(range(len(events.catalog)))
    assert prior.certified.all()


def test_what_follows_an_item_comes_first_though_the_item_is_most_like_itself():
    starts = np.random.default_rng(0).integers(200, size=500)
    items = (starts[:, None] + np.arange(8)).ravel() % 200
    log = pa.table({"user": np.arange(500).repeat(8).astype(str), "item": items.astype(str)})
    assert figures(train(log, settings=replace(BRIEF, epochs=2)), log)["seen_kept"]["model"]["recall@1"] > 0.9


def test_an_empty_history_gets_popular_items():
    shop = trained_shop()
    events = EventLog.of(shop.events, shop.items)
    ranker = Ranker.of(shop.model, events, np.ones(len(events.catalog), bool), "cpu")
    counts = np.bincount(events.items)
    ranked = ranker.rank(events.cases(np.array([0])), 10, filter_seen=True).items
    assert counts[ranked].mean() > 2 * counts.mean()


@pytest.mark.parametrize(("plateau", "epochs"), [(1, 8), (7, 10)])
def test_a_run_stops_once_validation_has_fallen_and_returns_its_best_epoch(monkeypatch, plateau, epochs):
    curve = dict(enumerate([0.1, 0.3, *[0.299] * plateau], 1))
    monkeypatch.setattr(
        validation.Validation, "measure", lambda _, model: {"ndcg@10": curve.get(model.record["epoch"], 0.2)}
    )
    monkeypatch.setattr(validation, "_LEAST_CASES", 1)
    kept = []
    model = train(SMALL.events, settings=Settings(split=Split.LAST), on_best=kept.append)
    assert [each.record["epoch"] for each in kept] == [1, 2]
    assert model.record["epoch"] == 2 and weights(model)[1] == weights(kept[1])[1]
    assert len(model.record["curve"]) == epochs


def test_given_sids_are_kept():
    ids = SMALL.items["id"].to_pylist()[:45]
    codes = np.random.default_rng(0).integers(3, size=(45, 4), dtype=np.int32)
    found = sids_by_id(train(SMALL.events, SMALL.items, BRIEF, origin=SidMap(ids, codes, [])))
    assert [found[id] for id in ids] == codes.tolist()
    assert len(found) == 50


@pytest.mark.parametrize("with_items", [True, False])
def test_a_refresh_keeps_sids_and_content_and_learns_new_items(with_items):
    shop = trained_shop()
    habit = pa.table({"user": [f"fan-{n // 2}" for n in range(200)], "item": ["item-5", "new"] * 100})
    log = pa.concat_tables([shop.events[:500].drop_columns("time"), habit])
    model = train(log, shop.items if with_items else None, Settings(epochs=4), origin=shop.model)
    before, after = sids_by_id(shop.model), sids_by_id(model)
    assert after.pop("new") not in before.values()
    assert (after, model.sid_map) == (before, shop.model.sid_map)
    assert figures(model, habit, shop.items)["recall@1"] == 1

    twin = replaced(shop.items[7:8], "id", pa.array(["twin"]))
    assert model.place(twin).sids[0, :-1].tolist() == before["item-7"][:-1]


def test_a_refresh_starts_from_what_was_learned():
    shop = trained_shop()
    refreshed, fresh = (
        figures(
            train(shop.events[:300], shop.items, Settings(epochs=1), origin=origin), shop.events, shop.items
        )
        for origin in (shop.model, None)
    )
    assert refreshed["ndcg@10"] > fresh["ndcg@10"]


def terms_by_id(model):
    starts, columns, _ = model.content.known
    words = model.content.vocabulary.take(columns).to_pylist()
    return {id: set(words[starts[row] : starts[row + 1]]) for row, id in enumerate(model.ids.to_pylist())}


def test_a_partial_item_file_changes_only_the_content_that_it_gives():
    shop = trained_shop()
    before = terms_by_id(shop.model)
    rows = replaced(shop.items[:2], "id", pa.array(["item-0", "new"]))
    rows = replaced(rows, "title", pa.array(["zither", "zither"]))
    whole_rows, titles_alone = (
        terms_by_id(train(shop.events[:200], items, Settings(epochs=1), origin=shop.model))
        for items in (rows, rows.select(["id", "title"]))
    )
    assert titles_alone == before | {"new": {"zither"}}
    assert "zither" in whole_rows.pop("new") & whole_rows.pop("item-0")
    assert whole_rows == {id: terms for id, terms in before.items() if id != "item-0"}


@pytest.mark.parametrize("least_validation", [1, 200])
def test_a_refresh_that_does_harm_gives_the_model_that_it_began_with(monkeypatch, least_validation):
    shop = trained_shop()
    monkeypatch.setattr(validation, "_LEAST_CASES", least_validation)
    export, kept = learner.Learner.export, []

    def mixed_up(self):
        network, known = export(self)
        names = ("vectors", "biases", "lookalikes", "similarity")
        return network, replace(known, **{name: getattr(known, name)[::-1].copy() for name in names})

    monkeypatch.setattr(learner.Learner, "export", mixed_up)
    model = train(shop.events, shop.items, Settings(epochs=1), origin=shop.model, on_best=kept.append)
    assert (model.record["epoch"], kept) == (0, [])
    assert weights(model) == weights(shop.model)
    assert model.record["validation"] == shop.model.record["validation"]
    assert (model.known.lookalikes == shop.model.known.lookalikes).all()


def test_an_embedding_column_alone_places_new_items_and_a_refresh_remembers_it():
    shop = make_shop(items=200, users=300)
    brands = pc.dictionary_encode(shop.items["brand"].combine_chunks()).indices.to_numpy()
    kinds = pc.dictionary_encode(shop.items["category"].combine_chunks()).indices.to_numpy()
    vectors = np.hstack([np.eye(2)[brands], np.eye(6)[kinds]]) + 0.01 * np.random.default_rng(0).random(
        (200, 8)
    )
    items = shop.items.append_column("vector", pa.array(map(str, vectors.tolist())))
    settings = replace(BRIEF, cold=0.2, text_columns=(), embedding_column="vector")
    model = train(shop.events, items, settings)
    table = figures(model, shop.events, items, cold=0.2)["seen_filtered"]
    assert table["model"]["recall@5"] > 2 * table["random"]["recall@5"]
    for given in (items, items[:5], shop.items, None):
        refreshed = train(shop.events[:50], given, BRIEF, origin=model)
        assert refreshed.content.source == model.content.source
        assert terms_by_id(model).items() <= terms_by_id(refreshed).items()
