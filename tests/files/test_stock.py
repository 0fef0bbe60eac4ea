"""How an item file gives stock, and numbers that are too long to hold."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from espalier.catalog.filters.parser import parse
from espalier.catalog.schema import Schema
from espalier.catalog.table import Catalog
from espalier.engine.messages import RecommendRequest
from espalier.errors import InvalidFilter, InvalidInput
from espalier.files import FileOptions, read_changes, read_items, write_items
from espalier.serving.messages import from_json

SELLERS = [712345678901234561, 712345678901234562]


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "items.csv").write_text(text)
        return path

    return save


@pytest.mark.parametrize(
    ("header", "out", "there", "stock"),
    [
        ("Stock Level", "0", "14", "stock_level"),
        ("on_hand", "0", "1", "on_hand"),
        ("Qty Available", "-1", "2", "qty_available"),
        ("sold_out", "yes", "no", "sold_out"),
        ("Sold out?", "1", "0", "sold_out"),
        ("out_of_stock", "Out of stock", "In stock", "out_of_stock"),
        ("Discontinued", "TRUE", "", None),
        ("stock,discontinued", "5,1", "5,0", "stock"),
        ("in_stock,stock", "no,0", "yes,4", "stock"),
        ("in_stock,stock", "no,0", "yes,0", None),
        ("in_stock,quantity", "no,", "yes,6", None),
    ],
)
def test_stock_is_read_under_its_usual_names(saved, header, out, there, stock):
    items = read_items(saved(f"id,{header}\ngone,{out}\nhere,{there}\n"))
    assert items["available"].to_pylist() == [False, True]
    assert Schema.of(items).stock == stock


@pytest.mark.parametrize(
    ("header", "out", "there"),
    [("Warehouse inventory", "0", "3"), ("Lagerbestand", "0", "3"), ("State", "sold out", "in stock")],
)
def test_stock_under_another_name_stops_the_reader_until_a_flag_settles_it(saved, header, out, there):
    path = saved(f"id,{header}\ngone,{out}\nhere,{there}\n")
    with pytest.raises(InvalidInput, match=f"pass --available-column '{header}'"):
        read_items(path)
    named = read_items(path, FileOptions(available_column=header))
    assert named["available"].to_pylist() == [False, True]
    assert read_items(path, schema=Schema.of(named)).equals(named)
    assert read_items(path, FileOptions(available_column="none"))["available"].to_pylist() == [True, True]


@pytest.mark.parametrize(
    ("header", "out", "there", "stock"),
    [
        ("stock,sold_out", "0,", "3,", "stock"),
        ("stock,sold_out", "0,no", "3,no", "stock"),
        ("stock,sold_out", "3,yes", "3,no", "sold_out"),
        ("available,stock", ",0", ",3", "stock"),
        ("available,qty", ",0", ",3", "qty"),
        ("available,stock", ",0", "true,0", None),
        ("available,stock", "false,3", ",3", None),
        ("available,stock", ",0", "true,call us", None),
        ("available,in_stock", ",no", ",yes", None),
        ("on_hand,qty_available", "2,0", "2,1", "on_hand"),
        ("stock,warehouse_stock", "0,3", "3,0", "stock"),
        ("stock", "0 pcs", "4 pcs", "stock"),
        ("stock,discontinued", "3,2024-01-01", "3,2999-01-01", "stock"),
        ("stock,discontinued", "3,yes", "3,2999-01-01", "stock"),
    ],
)
def test_every_stock_column_has_its_say(saved, header, out, there, stock):
    path = saved(f"id,{header}\ngone,{out}\nhere,{there}\n")
    items = read_items(path, silence=None)
    assert items["available"].to_pylist() == [False, True]
    assert Schema.of(items).stock == stock
    assert read_items(path, schema=Schema.of(items), silence=None).equals(items)


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("in_stock,sold_out", ["true,true"]),
        ("available,availability", ["true,out of stock"]),
        ("available,stock", ["true,1", ",call us"]),
        ("quantity,warehouse_stock", ["6,0"]),
        ("qty,Lagerbestand", ["6,0"]),
        ("available,Current Stock", [",5"]),
        ("available,Current Stock", ["true,5", ",0"]),
        ("sold_out,Current Stock", ["no,0"]),
        ("Current Stock", ["5", "5"]),
        ("Current Stock", ["0", "4", "call us"]),
        ("Current Stock", ["0 pcs", "4 pcs"]),
        ("Inventory Status", ["Out of stock", "In stock", "Ships in 3 days"]),
        ("Verfügbarkeit", ["ausverkauft", "auf Lager"]),
        ("status", ["sold out", "active", "coming soon"]),
        ("badge", ["new"] * 10_000 + ["sold out"]),
        ("stock,status", ["3,discontinued"]),
        ("Unit Stock", ["0", "3"]),
        ("Units Left", ["0", "3"]),
        ("Discontinued Item", ["yes", "no"]),
        ("stock,Discontinued Item", ["3,yes"]),
        ("OOS", ["yes", "yes"]),
        ("quantity", ["0 kg", "5 kg"]),
    ],
)
@pytest.mark.parametrize("read", [read_items, read_changes])
def test_stock_in_doubt_stops_the_reader(saved, read, header, rows):
    path = saved(f"id,{header}\n" + "".join(f"{id},{row}\n" for id, row in enumerate(rows)))
    with pytest.raises(InvalidInput, match="--available-column"):
        read(path)
    read(path, FileOptions(available_column="none"))


def test_a_change_to_what_may_be_stock_is_not_sent_as_a_plain_attribute(saved):
    path, kinds = saved("id,Current Stock\nA,0\n"), {"current_stock": "number"}
    with pytest.raises(InvalidInput, match="--available-column 'Current Stock'"):
        read_changes(path, schema=Schema(kinds))
    assert read_changes(path, schema=Schema(kinds, "current_stock"))[0]["available"].to_pylist() == [False]


def test_a_yes_under_oos_is_sold_out(saved):
    items = read_items(saved("id,OOS\ngone,yes\nhere,no\n"), FileOptions(available_column="OOS"))
    assert items["available"].to_pylist() == [False, True]


def test_a_blank_status_leaves_a_product_to_its_variants(saved):
    items = read_items(saved("id,_parent,available,stock\ncap,,,0\ns,cap,,0\nm,cap,true,2\n"))
    assert items["available"].to_pylist() == [True, False, True]


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_an_export_keeps_its_availability_whatever_its_attributes_say(saved, tmp_path, ending):
    path = saved("id,stock,sold_out,status,OOS,discontinued\nA,0,yes,sold out,yes,2024-01-01\n")
    items = read_items(path, FileOptions(available_column="none")).set_column(1, "available", [[True]])
    write_items(items, out := tmp_path / f"out.{ending}")
    assert read_items(out, schema=Schema.of(items)).to_pylist() == items.to_pylist()


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("gift_wrap_available", ["yes", "no"]),
        ("Stockholm", ["0", "1"]),
        ("qty_ordered", ["0", "3"]),
        ("quantity", ["500 ml", "1 l"]),
        ("stock_photo", ["a.jpg", "b.jpg"]),
        ("title", ["Sold Out", "Encore"]),
        ("colour", ["Not available", "red"]),
    ],
)
def test_an_ordinary_column_is_not_taken_for_stock(saved, header, cells):
    items = read_items(saved(f"id,{header}\nA,{cells[0]}\nB,{cells[1]}\n"), silence=None)
    assert items["available"].to_pylist() == [None, None] and Schema.of(items).stock is None


def test_columns_that_only_sound_like_stock_are_attributes(saved):
    items = read_items(
        saved("id,min_stock,available_from,stock_code,discontinued\nA,0,2025-01-01,0,2031-01-01\n")
    )
    assert items["available"].to_pylist() == [True] and Schema.of(items).stock is None


def test_a_quantity_that_the_catalog_does_not_follow_is_not_guessed_at(saved):
    path, known = saved("id,stock\nA,0\n"), Schema({"stock": "number"})
    with pytest.raises(InvalidInput, match="--available-column stock makes it do so"):
        read_changes(path, schema=known)
    assert read_changes(path, schema=Schema(known, "stock"))[0]["available"].to_pylist() == [False]
    assert not read_changes(path, FileOptions(available_column="none"), known)[1]["available"].any()


@pytest.mark.parametrize(
    "cells",
    [
        SELLERS,
        [str(-seller) for seller in SELLERS],
        [f"{seller:,}" for seller in SELLERS],
        [f"{seller}.0" for seller in SELLERS],
        list(map(Decimal, SELLERS)),
    ],
    ids=["integers", "negative", "grouped", "with a point", "decimals"],
)
def test_long_whole_numbers_are_text_or_refused(tmp_path, cells):
    pq.write_table(pa.table({"id": ["A", "B"], "seller": cells}), path := tmp_path / "items.parquet")
    assert read_items(path)["seller"].to_pylist() == list(map(str, cells))
    with pytest.raises(InvalidInput, match=r"more digits than a number holds exactly.*--types seller=text"):
        read_items(path, schema=Schema({"seller": "number"}))


def test_a_long_whole_number_is_refused_in_a_table_a_filter_and_a_parameter():
    with pytest.raises(InvalidInput, match="more digits"):
        Catalog.from_arrow(pa.table({"id": ["A", "B"], "seller": SELLERS}))
    params = from_json(b'{"params": {"seller": [%d]}}' % SELLERS[0], RecommendRequest).params
    schema = Schema({"seller": "number"})
    for filter in (f"seller = {SELLERS[0]}", f"seller != -{SELLERS[0]}", "seller IN :seller"):
        with pytest.raises(InvalidFilter, match="more digits"):
            parse(filter, params, schema)
    assert parse(f"seller < {2**60}", {}, schema) == parse(f"seller < {2.0**60}", {}, schema)
