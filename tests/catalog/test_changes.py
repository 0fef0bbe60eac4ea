import random
import re
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espalier.catalog.apply import apply_changes
from espalier.catalog.changes import Change, parse_change, parse_changes, parse_entry, salvage_change
from espalier.catalog.given_sids import given_sids
from espalier.catalog.schema import Kind, Schema
from espalier.catalog.stored import load_catalog, save_catalog
from espalier.catalog.values import DAY, SECOND
from espalier.errors import InvalidInput
from tests.support.catalog import ATTRIBUTES, SCHEMA, START, micros, table_of

NOW = micros(START)
BLANK = {"available": False} | dict.fromkeys(SCHEMA)
SEED = {"id": "A", **BLANK, "available": True, "price": 5.0, "brand": "Acme"}


def apply(items, *records, at=NOW):
    return apply_changes(items, parse_changes(records, items.schema, at), at, "map-1")


def live(items):
    return {record["id"]: record for record in items.to_arrow(np.flatnonzero(~items.deleted)).to_pylist()}


@st.composite
def logs(draw):
    fields = st.fixed_dictionaries({}, optional={"available": st.booleans(), **ATTRIBUTES}).filter(len)
    entry = st.tuples(st.sampled_from("AB"), fields, st.integers(-4, 0))
    return [
        {"id": id, **fields, "_as_of": START + timedelta(seconds=seconds)}
        for id, fields, seconds in draw(st.lists(entry, max_size=8))
    ]


@settings(max_examples=200)
@given(logs(), st.integers(0, 8))
def test_any_order_of_arrival_equals_time_order_across_a_checkpoint(tmp_path_factory, log, split):
    expected = {"A": SEED}
    for record in sorted(log, key=lambda record: record["_as_of"]):
        before = expected.get(record["id"], BLANK)
        expected[record["id"]] = before | {name: record[name] for name in record if name != "_as_of"}

    items, folder = table_of([SEED]), tmp_path_factory.getbasetemp()
    apply(items, *log[:split])
    save_catalog(items.take(np.arange(len(items))[::-1]), folder)
    items = load_catalog(folder)
    apply(items, *log[split:])
    unknown = {"B": {"id": "B", **BLANK}}  # An ID that has only been sold out is no item.
    assert unknown | live(items) == unknown | expected


@settings(max_examples=200)
@given(logs(), st.integers(-4, 0))
def test_a_deletion_applies_whole_or_not_at_all(log, seconds):
    items, time = table_of([SEED]), START + timedelta(seconds=seconds)
    apply(items, *log)
    before = live(items)
    described = any(
        record["id"] == "A" and record["_as_of"] > time and record.keys() & SCHEMA.keys() for record in log
    )
    assert apply(items, {"id": "A", "_delete": True, "_as_of": time}).dropped == described
    assert live(items) == {id: item for id, item in before.items() if described or id != "A"}
    assert not (items.available & items.deleted).any()


def test_a_change_is_no_later_than_its_entry():
    items, ahead = table_of([SEED]), START + timedelta(minutes=4)
    for step, record in enumerate([{"available": True, "price": 1, "_as_of": ahead}, {"available": False}]):
        change, _ = salvage_change({"id": "A", **record}, SCHEMA, NOW + step)
        assert apply_changes(items, [change], 0, "").dropped == 0
    assert not items.available[0]
    apply(items, {"id": "A", "_delete": True}, at=NOW + 2)
    assert live(items) == {}


def test_unknown_and_deleted_ids_stay_unavailable_until_told():
    items = table_of([SEED])
    applied = apply(
        items, {"id": "A", "_delete": True}, {"id": "B", "price": 1}, {"id": "C", "_delete": True}
    )
    assert applied.rows == [0, 1, 2]
    assert items.values(np.array([0]), ["brand"]) == [{"brand": "Acme"}]  # It still counts as history.
    apply(items, {"id": "A", "price": 2})
    assert live(items) == {"A": {"id": "A", **BLANK, "price": 2}, "B": {"id": "B", **BLANK, "price": 1}}
    apply(items, {"id": "A", "available": True})
    assert items.available.tolist() == [True, False, False]


def test_stock_alone_never_undoes_a_deletion_however_long_it_goes_on():
    items = table_of([SEED])
    items.declare(Schema(SCHEMA, "cost"))
    apply(items, {"id": "A", "_delete": True})
    for days, stock in ((1, {"available": True}), (20, {"cost": 3}), (45, {"cost": 3, "available": True})):
        assert not items.expired(NOW + days * DAY).any()
        apply(items, {"id": "A", **stock}, at=NOW + days * DAY)
        assert live(items) == {}
    apply(items, {"id": "A", "_delete": False, "available": True}, at=NOW + 46 * DAY)
    assert live(items) == {"A": SEED}


@pytest.mark.parametrize(
    "stock", [{"quantity": 4}, {"in_stock": True}, {"discontinued": False}, {"_parent": "B"}]
)
def test_stock_under_any_name_leaves_an_item_deleted_and_counts_once_it_is_back(stock):
    items = table_of([SEED])
    items.declare(Schema({"quantity": Kind.NUMBER, "in_stock": Kind.BOOLEAN, "discontinued": Kind.BOOLEAN}))
    apply(items, {"id": "A", "_delete": True})
    apply(items, {"id": "A", "available": True, **stock}, at=NOW + 1)
    assert live(items) == {}
    apply(items, {"id": "A", "brand": "Back"}, at=NOW + 2)
    assert live(items)["A"]["available"]


@pytest.mark.parametrize(
    ("kind", "change", "available"),
    [
        (Kind.BOOLEAN, {"sold_out": True}, False),
        (Kind.BOOLEAN, {"sold_out": False}, True),
        (Kind.TIME, {"discontinued": "2020-01-01", "cost": 3}, False),
        (Kind.TIME, {"discontinued": "2999-01-01", "cost": 3}, True),
    ],
)
def test_an_attribute_beside_the_stock_can_rule_an_item_out(kind, change, available):
    items = table_of([SEED])
    items.declare(Schema({**SCHEMA, next(iter(change)): kind}, "cost"))
    apply(items, {"id": "A", **change})
    assert items.available.tolist() == [available]


def test_an_export_does_not_put_a_product_on_sale_that_has_lost_its_variants():
    items = table_of([SEED, SEED | {"id": "B"}, SEED | {"id": "C"}])
    apply(items, *({"id": f"{id}/M", "_parent": id, "available": True} for id in "AB"))
    apply(items, {"id": "A/M", "_delete": True})
    exported = {item["id"]: item["available"] for item in items.export().to_pylist()}
    assert exported == {"A": False, "B": True, "B/M": True, "C": True}


def test_a_sell_out_makes_no_item_but_beats_an_older_arrival():
    items = table_of([SEED])
    apply(items, {"id": "B", "available": False})
    assert "B" not in live(items) and not items.expired(NOW).any()
    apply(items, {"id": "B", "available": True, "price": 1, "_as_of": "2025-02-28"})
    assert live(items)["B"] == {"id": "B", **BLANK, "price": 1}


@pytest.mark.parametrize(
    ("name", "kind", "out", "back"),
    [
        ("stock", "number", 0, 3),
        ("stock", "number", -2, 0.5),
        ("sold_out", "boolean", True, False),
        ("out_of_stock", "number", 1, 0),
        ("state", "text", "Out of stock", "10+"),
    ],
)
def test_availability_follows_the_stock_attribute_unless_the_change_names_it(name, kind, out, back):
    schema = Schema({name: kind}, name)
    for value, available in ((out, False), (back, True)):
        raw, _ = parse_entry({"id": "A", name: str(value)}, schema, NOW)
        for change in (raw, parse_change({"id": "A", name: value}, schema, NOW)):
            assert change.fields == {name: value, "available": available}
        told = parse_change({"id": "A", name: value, "available": not available}, schema, NOW)
        assert told.fields["available"] is not available
    assert parse_change({"id": "A", name: None}, schema, NOW).fields == {name: None}
    assert parse_entry({"id": "A", name: "soon"}, schema, NOW)[0].fields["available"] is False


def test_no_restock_offers_a_discontinued_item():
    items = table_of([SEED])
    items.declare(SCHEMA.extended({"discontinued": "boolean"}))
    for record, available in (
        ({"discontinued": True}, False),
        ({"available": True}, False),
        ({"discontinued": False}, False),
        ({"available": True}, True),
    ):
        apply(items, {"id": "A", **record})
        assert items.available[0] == available


def test_the_stock_attribute_is_stored_and_ends_when_it_cannot_give_stock(tmp_path):
    items = table_of([SEED])
    items.declare(Schema(SCHEMA, "cost"))
    save_catalog(items.take(np.arange(1)), tmp_path)
    schema = load_catalog(tmp_path).schema
    assert schema.stock == schema.extended({"cost": "text"}).stock == "cost"
    assert schema.extended({"cost": "list"}).stock is None


def test_a_stale_change_is_dropped_field_by_field():
    items, earlier = table_of([SEED]), "2025-02-28"
    apply(items, {"id": "A", "price": 7})
    assert apply(items, {"id": "A", "price": 6, "_as_of": earlier}).dropped == 1
    assert apply(items, {"id": "A", "price": 6, "brand": "New", "_as_of": earlier}).dropped == 1
    assert live(items)["A"] == SEED | {"price": 7, "brand": "New"}


def test_tombstones_last_thirty_days():
    items = table_of([SEED, {"id": "B"}])
    assert not items.expired(NOW).any()
    apply(items, {"id": "A", "_delete": True})
    assert items.expired(NOW + 30 * DAY).tolist() == [False, False]
    assert items.expired(NOW + 30 * DAY + 1).tolist() == [True, False]


def test_an_item_keeps_the_latest_sid_for_each_of_its_latest_maps():
    items = table_of([SEED])
    for number in range(10):
        apply(items, {"id": "A", "_sid": [number], "_sid_map": f"m{number}"}, at=NOW + 2 * number)
    assert apply(items, {"id": "A", "_sid": [77], "_sid_map": "m5"}, at=NOW + 9).dropped == 1
    assert apply(items, {"id": "A", "_sid": [88], "_sid_map": "m4"}, at=NOW + 9).dropped == 0
    kept = [given_sids(items, np.arange(1), f"m{number}", 1).item() for number in range(10)]
    assert kept == [-1, -1, 2, 3, 88, 5, 6, 7, 8, 9]


def test_a_given_sid_holds_only_for_its_map(tmp_path):
    items = table_of([SEED])
    apply(items, {"id": "B", "_sid": [1, 0.0]}, {"id": "C", "_sid": [4, 5, 6], "_sid_map": "map 2"})
    apply(items, {"id": "D", "_sid": [1, 2, 3, 4]})
    save_catalog(items, tmp_path)
    items, rows, none = load_catalog(tmp_path), np.arange(4), [-1, -1, -1]
    assert given_sids(items, rows, "map-1", 3).tolist() == [none, [1, 0, -1], none, none]
    assert given_sids(items, rows, "map 2", 3).tolist() == [none, none, [4, 5, 6], none]
    assert items.schema == SCHEMA


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([], "a change is an object"),
        ({"id": "A", "delete": True}, "did you mean '_delete'?"),
        ({"price": 1}, "a change needs an id"),
        ({"id": 7}, "id: expected text"),
        ({"id": ""}, "id: expected text"),
        ({"id": "\ud800"}, "id: expected text"),
        ({"id": "A", "prise": 1}, "item 'A': unknown attribute 'prise'; did you mean 'price'?"),
        ({"id": "A", "price": "9.5"}, "price: expected a finite number, got '9.5'"),
        ({"id": "A", "price": True}, "price: expected a finite number"),
        ({"id": "A", "price": float("nan")}, "price: expected a finite number"),
        ({"id": "A", "price": 10**400}, "price: expected a finite number"),
        ({"id": "A", "price": 346218760129241551}, "more digits than a number holds exactly; make the"),
        ({"id": "A", "available": None}, "available: expected true or false"),
        ({"id": "A", "available": "false"}, "available: expected true or false"),
        ({"id": "A", "tags": "DE"}, "tags: expected a list of text"),
        ({"id": "A", "tags": ["DE", None]}, "tags: expected a list of text"),
        ({"id": "A", "added": "1701010100000"}, "added: expected an ISO 8601"),
        ({"id": "A", "added": "0001-01-01T00:00+01:00"}, "added: expected an ISO 8601"),
        ({"id": "A", "_as_of": "2025-03-01T00:05:01Z"}, "more than five minutes ahead"),
        ({"id": "A", "_sid": [1, -1]}, "_sid: expected a list of codes"),
        ({"id": "A", "_sid": []}, "_sid: expected a list of codes"),
    ],
)
def test_strict_parsing_names_the_fault(record, message):
    with pytest.raises(InvalidInput, match=r"^items\[1\]: .*" + re.escape(message)):
        parse_changes([{"id": "fine"}, record], SCHEMA, NOW)


def test_a_raw_entry_means_what_its_json_twin_does():
    raw = {"id": "007", "available": "False", "price": " 9.5", "cost": "", "brand": " 7 ", "sale": "1"}
    raw |= {
        "added": "2025-03-01 01:00:00+01:00",
        "tags": '["é"]',
        "_sid": "[1,2]",
        "_as_of": "2025-02-28T23:55Z",
    }
    fields = {"available": False, "price": 9.5, "cost": None, "brand": " 7 ", "sale": True}
    twin = {"id": "007", **fields, "added": START, "tags": ["é"], "_sid": [1, 2], "_as_of": raw["_as_of"]}
    expected = Change("007", fields | {"added": NOW, "tags": ("é",)}, as_of=NOW - 300 * SECOND, sid=(1, 2))
    assert parse_entry({name.encode(): raw[name].encode() for name in raw}, SCHEMA, NOW) == (expected, [])
    assert parse_change(twin, SCHEMA, NOW) == expected


@pytest.mark.parametrize(
    ("fault", "effect"),
    [
        ({"colour": "red"}, {}),
        ({"price": "9,5"}, {"price": None}),
        ({"price": "1_0"}, {"price": None}),
        ({"price": "-346218760129241551"}, {"price": None}),
        ({"price": "inf"}, {"price": None}),
        ({"brand": b"\xff"}, {"brand": None}),
        ({"tags": "DE,FR"}, {"tags": None}),
        ({"tags": "[" * 100_000}, {"tags": None}),
        ({"_sid": "1 2"}, {}),
        ({"available": "maybe"}, {"available": False}),
        ({"available": ""}, {"available": False}),
        ({"_delete": "perhaps"}, {"available": False}),
        ({"_as_of": "yesterday"}, {"available": False}),
        ({"_as_of": "2025-03-02"}, {"available": False}),
    ],
)
def test_a_raw_entrys_other_fields_apply_despite_a_fault(fault, effect):
    change, problems = parse_entry(fault | {"id": "A", "cost": "1", "available": "true"} | fault, SCHEMA, NOW)
    assert change == Change("A", {"cost": 1.0, "available": True} | effect, as_of=NOW)
    assert len(problems) == 1
    assert next(iter(fault)) in problems[0]


def test_any_entry_is_applied_or_reported():
    names = ["id", "available", "_delete", "_as_of", "_sid", "_sid_map", "", "_x", "a\nb", *SCHEMA]
    texts = ["", "A", "true", "1", "-1e999", "null", "[]", "[1]", "[NaN]", '["\\ud800"]', '["a"]', "9" * 5000]
    texts += ["2025-03-01", "9999-12-31T23:59:59-23:00", "2025-02-30", "\0", "é", "1969-01-01"]
    others = [None, True, 1, 2**70, float("inf"), [], [[]], {}, [1.5], [2**31], ["a"]]
    generator, items, applied = random.Random(0), table_of([SEED]), 0
    for step in range(3000):
        raw = step % 2
        values = [*texts, generator.randbytes(3)] if raw else texts + others
        record = {"id": "A"} | {name: generator.choice(values) for name in generator.sample(names, 3)}
        change, problems = (parse_entry if raw else salvage_change)(record, SCHEMA, NOW + step)
        assert change or problems
        assert all(problem.isprintable() and len(problem) < 250 for problem in problems)
        applied += len(apply_changes(items, [change] if change else [], NOW, "map").rows)
    assert applied > 1000
    items.to_arrow().validate(full=True)
    assert given_sids(items, np.arange(len(items)), "map", 3).max() <= 1
