import json
import random
from datetime import datetime

import numpy as np
import psutil
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espalier.catalog.apply import apply_changes
from espalier.catalog.changes import Change
from espalier.catalog.filters.parser import parse
from espalier.catalog.given_sids import given_sids
from espalier.catalog.schema import Schema
from espalier.catalog.stored import FILE, load_catalog, save_catalog
from espalier.catalog.table import Catalog
from espalier.errors import Damaged, InvalidInput
from tests.support.catalog import SCHEMA, START, Masks, catalogs, table_of

FULL = {"id": "A", "price": 9.5, "brand": "é", "sale": False, "added": START, "tags": ["", "DE"]}


@settings(max_examples=60)
@given(catalogs())
def test_items_survive_arrow_take_and_a_file(tmp_path_factory, records):
    folder, source = tmp_path_factory.getbasetemp(), pa.Table.from_pylist(records, SCHEMA.arrow)
    assert Catalog.from_arrow(source.slice(1)).to_arrow() == source.slice(1)
    items = Catalog.from_arrow(pa.concat_tables([source.slice(0, 2), source.slice(2)]))
    save_catalog(items.take(np.arange(len(records))[::-2]), folder)
    assert load_catalog(folder).to_arrow().to_pylist() == records[::-2]


@settings(max_examples=60)
@given(
    st.lists(st.text("a07\0é😀/ ", min_size=1, max_size=3), unique=True), st.text("a7\0\ud800", max_size=4)
)
def test_ids_are_found_and_ranked_by_their_bytes(ids, other):
    items = table_of([{"id": id} for id in ids])
    assert items.rows([other, *ids]).tolist() == [ids.index(other) if other in ids else -1, *range(len(ids))]
    assert items.ids(np.argsort(items.id_rank())) == sorted(ids, key=str.encode)


def test_a_table_grows_far_past_its_room():
    items, ids = table_of([FULL]), [f"new-{n}" for n in range(2000)]
    apply_changes(items, [Change(id, {"brand": id * 2}) for id in ids], 5, "map")
    rows = items.rows(ids)
    assert rows.tolist() == list(range(1, 2001))
    assert items.values(rows, ["brand", "sale"]) == [{"brand": id * 2, "sale": None} for id in ids]
    assert [items.clock(row, "brand") for row in (0, 1, 2000)] == [0, 5, 5]
    assert items.take(np.array([0])).nbytes == table_of([FULL]).nbytes + 8  # One clock, and no dead strings.


def test_values_are_ready_for_json():
    items = table_of([FULL, {"id": "B", "price": float("inf")}])
    assert json.loads(json.dumps(items.values(np.array([1, 0]), list(SCHEMA)), allow_nan=False)) == [
        dict.fromkeys(SCHEMA),
        {
            "price": 9.5,
            "cost": None,
            "brand": "é",
            "sale": False,
            "added": "2025-03-01T00:00:00Z",
            "tags": ["", "DE"],
        },
    ]
    with pytest.raises(InvalidInput, match="did you mean 'brand'"):
        items.values(np.array([0]), ["brnd"])


@settings(max_examples=30)
@given(catalogs(), st.sampled_from(["price", "brand", "sale", "added"]))
def test_groups_are_equal_where_values_are(records, name):
    items = table_of(records)
    groups = [items.groups(name, np.array([row]))[0] for row in range(len(records))]
    values = [record[name] for record in records]
    assert [group is None for group in groups] == [value is None for value in values]
    assert [groups.index(group) for group in groups] == [values.index(value) for value in values]


def test_narrower_arrow_types_are_read():
    columns = {
        "id": pa.array(["A", "B"]).dictionary_encode(),
        "stock": pa.array([3, None], pa.int16()),
        "brand": pa.array([None, "x"]).dictionary_encode(null_encoding="encode"),
        "added": pa.array([datetime(2025, 3, 1), None], pa.timestamp("ns")),
    }
    assert Catalog.from_arrow(pa.table(columns)).to_arrow().to_pylist() == [
        {"id": "A", "available": True, "stock": 3.0, "brand": None, "added": START},
        {"id": "B", "available": True, "stock": None, "brand": "x", "added": None},
    ]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": ["A", "B", "A"]}, "the ID 'A' appears twice"),
        ({"id": ["A", None]}, "an item has no ID"),
        ({"id": [""]}, "an item has no ID"),
        ({"id": [7]}, "a text column named 'id'"),
        ({"id": ["A"], "available": ["yes"]}, "must hold true or false"),
        ({"id": ["A"], "_sid": ["1"]}, "'_sid' is reserved"),
        ({"id": ["A"], "sizes": [[1]]}, "which no attribute can"),
        ({"id": ["A"], "tags": [["a", None]]}, "column 'tags': a list holds a null"),
        ({"id": ["A"], "added": pa.array([2**62], pa.timestamp("us"))}, "outside the years"),
    ],
)
def test_unusable_tables_are_refused(columns, message):
    with pytest.raises(InvalidInput, match=message):
        Catalog.from_arrow(pa.table(columns))


def test_declare_adds_and_retypes_but_never_removes():
    items = table_of([FULL])
    apply_changes(items, [Change("A", {"price": 1.0})], 5, "map")
    before = items.schema
    items.declare(Schema({"brand": "text"}))
    assert items.schema is before
    items.declare(Schema({"sizes": "list", "price": "text"}))
    assert list(items.schema) == [*SCHEMA, "sizes"]
    assert items.values(np.array([0]), ["price", "sizes", "brand"]) == [
        {"price": None, "sizes": None, "brand": "é"}
    ]
    apply_changes(items, [Change("A", {"price": "low"})], 4, "map")
    assert items.values(np.array([0]), ["price"]) == [{"price": "low"}]


def test_a_schema_survives_json_and_refuses_nonsense():
    assert list(Schema(json.loads(json.dumps(SCHEMA.to_json()))).items()) == list(SCHEMA.items())
    for nonsense in ({"price": "money"}, {"price": []}, {"id": "text"}, {"": "text"}):
        with pytest.raises(InvalidInput):
            Schema(nonsense)


def test_a_loaded_catalog_is_mapped_and_its_changes_stay_its_own(tmp_path):
    save_catalog(table_of([FULL | {"id": f"a{n}", "brand": f"b{n}"} for n in range(20_000)]), tmp_path)
    saved, items = (tmp_path / FILE).read_bytes(), load_catalog(tmp_path)
    fields = {"price": 1.0, "brand": "new", "available": True}
    apply_changes(items, [Change("a7", fields), Change("new", fields)], 5, "map")
    assert items.values(items.rows(["a7", "new"]), ["brand"]) == [{"brand": "new"}] * 2
    (mapping,) = [each for each in psutil.Process().memory_maps() if each.path == str(tmp_path / FILE)]
    assert 0 < mapping.anonymous < len(saved) / 10 and (tmp_path / FILE).read_bytes() == saved


def test_a_missing_file_or_a_later_format_is_refused(tmp_path):
    with pytest.raises(Damaged, match=FILE):
        load_catalog(tmp_path)
    with pa.ipc.new_file(tmp_path / FILE, pa.schema([], {"format": "3"})):
        pass
    with pytest.raises(Damaged, match="its format is 3, and this release reads up to 2"):
        load_catalog(tmp_path)


def test_a_damaged_file_is_refused_or_safe_to_use(tmp_path, monkeypatch):
    monkeypatch.setattr("espalier.catalog.stored._LEAST_ROOM", 0)  # Damage to spare room is never read.
    items = table_of([FULL, {"id": "B"}, FULL | {"id": "C", "tags": []}])
    apply_changes(items, [Change("D", {"price": 1.0}, sid=(1, 2)), Change("B", delete=True)], 5, "map")
    save_catalog(items, tmp_path)
    sound, generator, refused = (tmp_path / FILE).read_bytes(), random.Random(0), 0
    filter = parse("brand > 'a' OR 'DE' IN tags OR id = 'A'", None, SCHEMA)
    for step in range(1500):
        damaged, at = bytearray(sound), generator.randrange(len(sound))
        damaged[at : at + 1 if step % 20 else None] = [generator.choice([0, 1, 0x7F, 0xFF, sound[at] ^ 8])]
        (tmp_path / FILE).unlink()  # The last round's catalog still maps it.
        (tmp_path / FILE).write_bytes(damaged)
        try:
            loaded = load_catalog(tmp_path)
        except Damaged as error:
            refused += 1
            assert "\n" not in str(error)
            continue
        rows = np.arange(len(loaded))
        assert loaded.rows(loaded.ids(rows)).tolist() == rows.tolist()
        json.dumps(loaded.values(rows, list(loaded.schema)), allow_nan=False)
        given_sids(loaded, rows, "map", 3)
        loaded.take(rows).to_arrow().validate(full=True)
        if loaded.schema == SCHEMA:
            Masks(loaded, len(loaded), 0).get(filter)
    assert refused > 300


@pytest.mark.parametrize(("changed", "stock"), [(5, "stock"), (0, None)])
def test_format_1_has_a_stock_attribute_if_its_unchanged_rows_follow_one(tmp_path, changed, stock):
    columns = {"id": ["A", "B", "C"], "available": [True, False, True], "_delete": [False] * 3}
    table = pa.table(
        columns | {"stock": [2.0, 0, 0], "_clock:stock": [0, 0, changed]}, metadata={"format": "1"}
    )
    with pa.ipc.new_file(tmp_path / FILE, table.schema) as writer:
        writer.write_table(table)
    assert load_catalog(tmp_path).schema.stock == stock


def test_many_ids_are_looked_up_at_once():
    catalog = Catalog.from_arrow(pa.table({"id": [f"i{number}" for number in range(700)]}))
    numbers = range(999, 0, -3)
    assert catalog.rows([f"i{n}" for n in numbers]).tolist() == [n if n < 700 else -1 for n in numbers]
