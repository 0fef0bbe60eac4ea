"""Pages of products with variants, against a reference that is worked out here from plain dicts."""

import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espalier.catalog.apply import apply_changes, refuse_second_level
from espalier.catalog.changes import parse_changes
from espalier.catalog.filters.parser import parse
from espalier.catalog.stored import load_catalog, save_catalog
from espalier.catalog.table import Catalog
from espalier.catalog.values import DAY
from espalier.engine.explain import explain
from espalier.engine.index import Index, sorted_for_default
from espalier.engine.messages import ExplainRequest
from espalier.engine.recommend import recommend
from espalier.engine.resolve import resolve
from espalier.engine.snapshot import Snapshot
from espalier.errors import InvalidInput
from espalier.serving.messages import from_values
from tests.engine.catalogs import TableModel
from tests.support.tables import TableDecoder

PRODUCTS, VARIANTS = [f"p{n}" for n in range(7)], [f"v{n}" for n in range(14)]
ATTRIBUTES = ("price", "size", "brand")
MODEL = TableModel(
    {id: [n % 3, n // 3] for n, id in enumerate(PRODUCTS)}, TableDecoder.random(2, 4, owners=4)
)
COLUMNS = pa.schema(
    {
        "id": "string",
        "available": "bool",
        "price": "double",
        "size": "string",
        "brand": "string",
        "_parent": "string",
    }
)
FILTERS = {
    "size = 'M'": lambda offer: offer["size"] == "M",
    "size = 'M' AND price < 30": lambda offer: offer["size"] == "M" and offer["price"] == 10,
    "NOT price < 30": lambda offer: offer["price"] == 50,
    "brand != 'a'": lambda offer: offer["brand"] == "b",
    "size IS NULL": lambda offer: offer["size"] is None,
    "id < 'p3'": lambda offer: offer["product"] < "p3",
    "variant_id > 'v3' OR id = 'p0'": lambda offer: (
        (offer["variant"] or "") > "v3" or offer["product"] == "p0"
    ),
    "variant_id IS NULL": lambda offer: offer["variant"] is None,
}

values = {
    "available": st.sampled_from([True, True, True, False]),
    "price": st.sampled_from([10, 50, None]),
    "size": st.sampled_from(["S", "M", None]),
    "brand": st.sampled_from(["a", "b", None]),
}
parents = st.sampled_from([*PRODUCTS[:5], "missing"])
catalogs = st.tuples(
    *(st.fixed_dictionaries({"id": st.just(id), "_parent": st.none(), **values}) for id in PRODUCTS),
    *(st.fixed_dictionaries({"id": st.just(id), "_parent": parents, **values}) for id in VARIANTS[:10]),
).flatmap(st.permutations)
changes = st.one_of(
    st.fixed_dictionaries({"id": st.sampled_from(PRODUCTS + VARIANTS[:10])}, optional=values),
    st.fixed_dictionaries({"id": st.sampled_from(VARIANTS), "_parent": st.sampled_from(PRODUCTS), **values}),
    st.fixed_dictionaries({"id": st.sampled_from(PRODUCTS + VARIANTS[:10]), "_delete": st.just(True)}),
)
filters, some_ids = st.sampled_from(list(FILTERS)), st.lists(st.sampled_from(PRODUCTS + VARIANTS), max_size=6)
asks = st.fixed_dictionaries(
    {
        "k": st.sampled_from([2, 10]),
        "filter": st.none() | filters,
        "history": some_ids.map(lambda ids: ids[:1]),
        "exclude": some_ids.map(lambda ids: ids[:1]),
        "candidates": st.none() | st.none() | some_ids,
        "boosts": st.lists(st.fixed_dictionaries({"filter": filters, "factor": st.just(300.0)}), max_size=1),
        "slots": st.lists(st.fixed_dictionaries({"filter": filters, "positions": st.just([2])}), max_size=1),
        "caps": st.lists(st.just({"attribute": "brand", "max": 1}), max_size=1),
        "fields": st.just(list(ATTRIBUTES)),
    }
)


class Reference:
    def __init__(self, records):
        self.items = {record["id"]: record | {"deleted": False} for record in records}
        self.split = {record["_parent"] for record in records}

    def apply(self, change):
        blank = {"available": False, **dict.fromkeys(ATTRIBUTES)}
        item = self.items.setdefault(change["id"], blank | {"id": change["id"], "deleted": False})
        if "_delete" in change:
            item |= {"deleted": True, "available": False}
        elif not item["deleted"] or change.keys() - {"id", "available"}:
            item |= (blank if item["deleted"] else {}) | change | {"deleted": False}
            self.split.add(item["_parent"])

    def offers(self, id):
        """Filled in, and in order of ID."""
        item = self.items.get(id, {"_parent": None})
        product = self.items.get(item["_parent"] or id, dict.fromkeys(ATTRIBUTES) | {"available": False})
        members = [each for _, each in sorted(self.items.items()) if each["_parent"] == id]
        return [
            {name: product[name] if each[name] is None else each[name] for name in ATTRIBUTES}
            | {"product": each["_parent"] or id, "variant": each["_parent"] and each["id"]}
            | {
                "available": each["available"] and product["available"],
                "hidden": each["deleted"] and not item["deleted"],
            }
            for each in (members if id in self.split else [item] * (id in self.items))
        ]

    def page(self, asked, key):
        """(product, variant, source, boost, fields) for each place, and each eligible product's variant."""

        def seen(ids):
            visible = [id for id in ids if id in self.items]
            return [
                id
                for id in visible
                if not key or any(FILTERS[key](o) and not o["hidden"] for o in self.offers(id))
            ]

        def first(product, *more):
            for offer in self.offers(product):
                admitted = named is None or product in named or offer["variant"] in named
                tests = [FILTERS[text] for text in (key, asked["filter"], *more) if text]
                if offer["available"] and admitted and all(test(offer) for test in tests):
                    return offer
            return None

        def boost(product):
            return math.prod(rule["factor"] for rule in asked["boosts"] if first(product, rule["filter"]))

        def fill(position, source, *more):
            taken = [place[0] for place in places.values()]
            for product in ranked:
                brand = self.items[product]["brand"]
                capped = asked["caps"] and brand and brand in [self.items[other]["brand"] for other in taken]
                if product not in taken and not capped and (offer := first(product, *more)):
                    fields = {name: offer[name] for name in ATTRIBUTES}
                    places[position] = product, offer["variant"], source, boost(product), fields
                    return

        named = None if asked["candidates"] is None else seen(asked["candidates"])
        history, excluded = (
            [self.items[id]["_parent"] or id for id in seen(asked[name])] for name in ("history", "exclude")
        )
        scores = MODEL.decoder.score(list(MODEL.sids.values()), len(set(history) & set(PRODUCTS)))
        ranked = [id for id in PRODUCTS if id not in history + excluded and first(id)]
        ranked.sort(key=lambda id: -scores[PRODUCTS.index(id)] - math.log(boost(id)))
        places = {}
        for slot in asked["slots"]:
            fill(2, "slot", slot["filter"])
        for position in set(range(1, asked["k"] + 1)) - places.keys():
            fill(position, "model")
        return [places[position] for position in sorted(places)], {id: first(id)["variant"] for id in ranked}


def served(records):
    catalog = Catalog.from_arrow(pa.Table.from_pylist(records, COLUMNS))
    return Snapshot(catalog, {"model": Index.build(MODEL, catalog)})


def change(snapshot, *records, at=1):
    apply_changes(snapshot.catalog, parse_changes(records, snapshot.catalog.schema, at), at, "")


def request(snapshot, key=None, **asked):
    schema = snapshot.catalog.schema
    return resolve(
        from_values({"item_id": "", **asked}, ExplainRequest), schema, key and parse(key, None, schema)
    )


def page(snapshot, **asked):
    (answer,) = recommend(snapshot, [request(snapshot, **asked)]).pages
    if isinstance(answer, Exception):
        raise answer
    return [(item.id, item.variant_id, item.source, item.boost, item.fields) for item in answer.items]


@settings(max_examples=150)
@given(catalogs, st.lists(st.lists(changes, max_size=4), max_size=3), asks, st.none() | filters)
def test_pages_and_explanations_follow_the_reference_through_changes(records, rounds, asked, key):
    records[0]["brand"] = records[0]["brand"] or "a"
    snapshot, reference = served(records), Reference(records)
    for time, batch in enumerate([[], *rounds], 1):
        change(snapshot, *batch, at=time)
        for record in batch:
            reference.apply(record)
        if not any(reference.items[id]["brand"] for id in PRODUCTS):
            asked["caps"] = []
        expected, eligible = reference.page(asked, key)
        assert page(snapshot, key=key, **asked) == expected
    for id in PRODUCTS:
        told = explain(snapshot, request(snapshot, key, **asked), id)
        assert (told.eligible, told.variant_id) == (id in eligible, eligible.get(id))
        assert all(told.boost == boost for product, _, _, boost, _ in expected if product == id)


@settings(max_examples=25)
@given(catalogs, st.lists(changes, max_size=6), filters)
def test_variants_survive_a_build_a_file_and_an_export(tmp_path_factory, records, batch, filter):
    snapshot, folder = served(records), tmp_path_factory.mktemp("version")
    change(snapshot, *batch)
    catalog, expected = snapshot.catalog, page(snapshot, filter=filter)
    built, indexes = sorted_for_default(catalog, {"": Index.build(MODEL, catalog)}, catalog.expired(99 * DAY))
    save_catalog(built, folder)
    assert page(Snapshot(load_catalog(folder), indexes), filter=filter) == expected
    assert Catalog.from_arrow(table := catalog.to_arrow()).to_arrow() == table


SMOCK = [
    {"id": "p0", "available": True, "price": 42.0},
    {"id": "p1", "available": True, "price": 9.0, "brand": "a"},
    {"id": "v2", "_parent": "p0", "available": True, "size": "M"},
    {"id": "v1", "_parent": "p0", "available": True, "size": "S", "price": 20.0},
]


def test_one_variant_must_pass_the_whole_filter():
    shop = served(SMOCK)
    assert page(shop, filter="size = 'M' AND price < 30") == []
    assert page(shop, filter="size = 'M'", fields=["price"]) == [("p0", "v2", "model", 1, {"price": 42})]
    change(shop, {"id": "v2", "available": False})
    assert page(shop, filter="size = 'M'") == [] and ("p0", "v1") in [item[:2] for item in page(shop)]
    told = [explain(shop, request(shop, filter="size = 'M'"), id).reasons for id in ("p0", "v1", "v2")]
    assert told == [["filtered"], ["filtered"], ["unavailable"]]


def test_the_first_variant_reaches_cached_masks_and_its_product_never_stands_alone_again():
    shop = served(SMOCK[:2])
    assert {item[:2] for item in page(shop)} == {("p0", None), ("p1", None)}
    change(shop, SMOCK[2])
    assert {item[:2] for item in page(shop)} == {("p0", "v2"), ("p1", None)}
    change(shop, {"id": "v2", "_delete": True})
    assert [item[0] for item in page(shop)] == ["p1"]


def test_a_cap_on_what_only_variants_have_is_refused():
    with pytest.raises(InvalidInput, match=r"caps\[1\].attribute: only variants have 'size'"):
        page(served(SMOCK), caps=[{"attribute": name, "max": 1} for name in ("brand", "size")])


@pytest.mark.parametrize(
    "records",
    [
        [{"id": "new", "_parent": "v1"}],
        [{"id": "p0", "_parent": "p1"}],
        [{"id": "a", "_parent": "b"}, {"id": "b", "_parent": "p1"}],
    ],
)
def test_a_second_level_is_refused_and_if_logged_anyway_is_never_served(records):
    shop = served(SMOCK)
    with pytest.raises(InvalidInput, match="cannot"):
        refuse_second_level(shop.catalog, parse_changes(records, shop.catalog.schema, 1))
    change(shop, *(record | {"available": True, "size": "XL"} for record in records))
    products = dict(
        zip(
            *shop.catalog.to_arrow(np.arange(len(shop.catalog)))
            .select(["id", "_parent"])
            .to_pydict()
            .values(),
            strict=True,
        )
    )
    assert all(
        products[variant] == id and not products[id] for id, variant, *_ in page(shop, filter="size = 'XL'")
    )
