"""`query`, against a plain reading of each item's words."""

import random

import numpy as np
import pyarrow as pa
import pytest

from espalier.catalog import matches, postings, word_index
from espalier.catalog.apply import apply_changes
from espalier.catalog.changes import Change
from espalier.catalog.filters.parser import parse
from espalier.catalog.journal import KEPT_ROWS
from espalier.catalog.schema import Schema
from espalier.catalog.stored import load_catalog, save_catalog
from espalier.catalog.table import Catalog
from espalier.engine.explain import explain
from espalier.engine.messages import Boost, Cap, RecommendRequest, Slot
from espalier.engine.recommend import recommend
from espalier.engine.resolve import resolve
from espalier.engine.snapshot import Snapshot
from espalier.engine.trends import Trends
from espalier.errors import InvalidFilter, InvalidInput, LimitExceeded
from espalier.versions.reindex import reindex
from tests.engine.test_newcomers import IDS
from tests.models.test_builtin import model_of
from tests.support.engine import change, unsorted

# How each word may be written.
WORDS = {
    "red": ["red", "RED"],
    "reed": ["Reed"],
    "re": ["ré", "re\u0301"],
    "strasse": ["Straße", "STRASSE"],
    "strap": ["strap"],
    "insaat": ["İnşaat", "inşaat"],
    "42": ["42"],
    "s": ["S"],
}
PLAIN = {written: word for word, ways in WORDS.items() for written in ways}
TEXTS = ["title", "category", "tags"]
SCHEMA = Schema({"title": "text", "category": "text", "price": "number", "tags": "list"})


def shop_of(records):
    table = pa.Table.from_pylist([{"available": True} | each for each in records], SCHEMA.arrow)
    return unsorted(model_of("every part"), Catalog.from_arrow(table))


def request_for(snapshot, attributes=None, key=None, **fields):
    schema = snapshot.catalog.schema
    return resolve(RecommendRequest(**fields), schema.only(attributes), key and parse(key, None, schema))


def page(snapshot, trends=None, **fields):
    request = request_for(snapshot, **fields)
    request.trends = trends or request.trends
    (found,) = recommend(snapshot, [request]).pages
    assert found.certified
    return found


def ids(snapshot, **fields):
    return sorted(item.variant_id or item.id for item in page(snapshot, **fields).items)


def described(rng, chance):
    def some(most):
        return rng.choices(list(PLAIN), k=rng.randrange(most + 1))

    values = {"title": " ".join(some(3)), "category": " ".join(some(1)), "tags": some(2)}
    return {
        name: value if rng.random() < 0.8 else None for name, value in values.items() if rng.random() < chance
    }


def reference(catalog, typed, attributes):
    """The IDs of the rows whose text, with their product's, holds the words."""
    records = {each["id"]: each for each in catalog.to_arrow().to_pylist()}

    def words(record):
        values = [record[name] or "" for name in attributes]
        return {PLAIN[word] for each in values for word in (each.split() if isinstance(each, str) else each)}

    found = []
    for id, record in records.items():
        held = words(record) | words(records[record.get("_parent") or id])
        if held >= set(typed[:-1]) and any(word.startswith(typed[-1]) for word in held):
            found.append(id)
    products = {each.get("_parent") for each in records.values()}
    return [id for id in found if id not in products]


@pytest.mark.parametrize("seed", range(6))
def test_a_query_gives_the_page_of_the_items_that_hold_its_words(seed, monkeypatch, tmp_path):
    """Through edits, newcomers, variants and versions, with limits so low that every layer is used."""
    monkeypatch.setattr(postings, "CHUNK_ROWS", 16)
    monkeypatch.setattr(postings, "LEAST_COMMON", 8)
    monkeypatch.setattr(matches, "MOST_UNINDEXED", 4)
    monkeypatch.setattr(matches, "_SMALL_ORDER", 8)
    monkeypatch.setattr(word_index, "EDITED_SHARE", 4)
    rng, products, variants, filled = random.Random(seed), IDS[:60], [], 0
    snapshot = shop_of([{"id": id, "price": rng.randrange(9)} | described(rng, 1) for id in products])
    for step in range(70):
        for _ in range(rng.choice([0, 1, 1, 3, 9])):
            id, kind = rng.choice(products + variants), rng.randrange(10)
            record = {"id": id} | described(rng, 0.5)
            if kind == 0:
                record = {"id": id, "available": rng.random() < 0.5}
            elif kind == 1:
                record = {"id": id, "_delete": True}
            elif kind == 2:
                products.append(id := f"new-{len(products)}")
                record = {"id": id, "available": True, "price": 3} | described(rng, 1)
            elif kind in (3, 4) and seed % 2:
                variants.append(id := f"variant-{len(variants)}")
                record |= {"id": id, "_parent": rng.choice(products[:20]), "available": True}
                record["price"] = rng.choice([None, 1, 8])
            change(snapshot, record)
        if step % 25 == 24:
            catalog, indexes = reindex(snapshot, {"model": snapshot.default.model})
            (folder := tmp_path / str(step)).mkdir()
            save_catalog(catalog, folder)
            snapshot = Snapshot(load_catalog(folder), indexes)

        typed = rng.choices(list(WORDS), k=rng.choice([1, 1, 2, 3]))
        typed[-1] = typed[-1][: rng.randrange(1, 6)]
        query = rng.choice([" ", ", ", "-"]).join(
            [*(rng.choice(WORDS[word]) for word in typed[:-1]), typed[-1]]
        )
        seen = rng.choice([TEXTS, TEXTS, ["title"], ["tags", "category"]])
        fields = {
            "attributes": [*seen, "price"],
            "history": rng.sample(products, 3),
            "k": rng.choice([4, 200]),
        }
        fields |= rng.choice([{}, {"filter": "price < 6"}, {"key": "price > 1"}])
        fields |= rng.choice(
            [
                {},
                {"slots": [Slot("price > 6", [1, 3])], "boosts": [Boost("price < 3", 50)]},
                {"caps": [Cap("price", 1)]},
                {"shelf": "again", "history": products[::2]},
                {"shelf": "trending", "trends": Trends(products[:30], np.arange(1.0, 31))},
            ]
        )
        holding = reference(snapshot.catalog, typed, seen)
        named = rng.choice([None, None, rng.sample(products + variants, 40)])
        if named is not None:
            rows = snapshot.catalog.rows(holding)
            theirs = snapshot.catalog.ids(snapshot.catalog.products(rows))
            holding = [id for id, product in zip(holding, theirs, strict=True) if {id, product} & set(named)]
        expected = page(snapshot, candidates=holding, **fields).items
        assert page(snapshot, query=query, candidates=named, **fields).items == expected
        filled += bool(expected)
    assert filled > 35


@pytest.fixture
def shop():
    shop = shop_of(
        [
            {"id": IDS[0], "title": "Linen smock", "category": "Tops", "price": 40, "tags": ["Summer Sale"]},
            {"id": IDS[1], "title": "Linen shoe", "category": "shoes", "price": 9},
            {"id": IDS[2], "title": "Wool hat", "category": "Men's Hats", "price": 5},
        ]
    )
    change(
        shop,
        {"id": "A", "_parent": IDS[0], "available": True, "title": "Red", "price": 20},
        {"id": "B", "_parent": IDS[0], "available": True, "title": "Blue"},
    )
    return shop


def test_one_variant_must_hold_every_word_and_pass_the_filter(shop):
    assert ids(shop, query="linen") == ["A", IDS[1]]
    assert ids(shop, query="blue linen") == ["B"]
    assert ids(shop, query="red blue") == ids(shop, query="blue", filter="price < 30") == []
    assert page(shop, query="blue", boosts=[Boost("price < 30", 2)]).items[0].boost == 1


def test_explain_has_a_reason_of_its_own_and_knows_no_hidden_word(shop):
    def told(id, **fields):
        explanation = explain(shop, request_for(shop, **fields), id)
        return explanation.reasons, explanation.variant_id

    assert [told(id, query="blue") for id in (IDS[0], "A", IDS[1])] == [
        ([], "B"),
        *[(["unmatched"], None)] * 2,
    ]
    assert told(IDS[1], query="shoes") == ([], None)
    assert told(IDS[1], query="shoes", attributes=["title"]) == (["unmatched"], None)
    assert ids(shop, query="linen", attributes=[]) == ids(shop, query=IDS[1]) == []


def test_a_query_with_no_words_narrows_nothing_and_a_bad_one_is_refused(shop):
    assert [page(shop, query=query) for query in ("", "  ", "?! 🙂")] == [page(shop)] * 3
    with pytest.raises(LimitExceeded, match=r"query.*256 characters") as refusal:
        page(shop, query="x" * 257)
    assert refusal.value.field == "query"
    with pytest.raises(InvalidInput, match="must be text"):
        page(shop, query="\ud800")


def test_typing_adds_no_mask(shop):
    page(shop, filter="price < 30")
    before = shop.masks.recent(99), shop.masks.nbytes
    for end in range(1, 11):
        assert ids(shop, query="linen shoe"[:end], filter="price < 30")
    assert (shop.masks.recent(99), shop.masks.nbytes) == before


def test_it_follows_new_attributes_and_edits_that_the_journal_has_forgotten(shop):
    assert ids(shop, query="wool") == [IDS[2]]
    shop.catalog.declare(Schema({"title": "list", "category": "number", "note": "text"}))
    assert ids(shop, query="wool") == ids(shop, query="hats") == []
    apply_changes(shop.catalog, [Change(IDS[1], {"note": "woollen"})], 1, "")
    shop.catalog.journal.record([0] * 3 * KEPT_ROWS, ["available"])
    assert ids(shop, query="wool") == [IDS[1]]


@pytest.mark.parametrize(
    ("fields", "hints"),
    [
        ({"filter": "category = 'Shoes'"}, ["category = 'shoes'"]),
        ({"filter": "category IN ('men''s hats', 'x') AND price > 0"}, ["category = 'Men''s Hats'"]),
        ({"filter": "'summer-sale' IN tags"}, ["'Summer Sale' IN tags"]),
        ({"filter": f"id = '{IDS[0].upper()}'"}, [f"id = '{IDS[0]}'"]),
        ({"filter": f"id = '{IDS[0].upper()}'", "key": "price > 99"}, []),
        ({"filter": f"id = '{IDS[0]}' AND price > 99 OR variant_id = '{IDS[0].upper()}'"}, []),
        ({"filter": "variant_id = 'b' OR id = 'a'"}, ["variant_id = 'B'"]),
        ({"filter": "category = 'Shoes' OR price < 6"}, []),
        ({"filter": "category = 'shoes' AND price > 99"}, []),
        ({"filter": "category = 'hats' OR id = 'X' OR category = ''"}, []),
        ({"filter": "category = 'Shoes'", "key": "price > 10"}, []),
        ({"filter": "category = 'tops'", "key": "price > 10"}, ["category = 'Tops'"]),
    ],
    ids=str,
)
def test_an_empty_page_names_a_spelling_that_the_key_may_see(shop, fields, hints):
    assert page(shop, **fields).notices == [f"did_you_mean: {hint}" for hint in hints]
    assert all(page(shop, filter=hint).items for hint in hints)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("id = item-12", r"if 'item-12' is text, put it in single quotes \(column 6"),
        ("category = t-shirt", r"if 't-shirt' is text, put it in single quotes \(column 12"),
        ("price > now - 7d", r"the present time is now\(\)"),
        ("prcie - 7d > 1", "did you mean 'price'"),
    ],
)
def test_a_filters_error_says_what_to_write(text, hint):
    with pytest.raises(InvalidFilter, match=hint):
        parse(text, None, SCHEMA)
