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
from espalier.files import FileOptions, read_changes, read_items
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
