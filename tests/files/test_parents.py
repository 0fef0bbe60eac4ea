"""Variants in plain files."""

import pyarrow as pa
import pytest

from espalier.catalog.schema import Schema
from espalier.errors import InvalidInput
from espalier.files import FileOptions, read_changes, read_items, write_items
from espalier.files.matching import check_model_knows_products

BY_STYLE = FileOptions(parent_column="style")


def test_a_product_with_no_row_is_made_of_what_its_variants_share(save):
    text = (
        "sku,style,title,size,tags,stock,variant_id\na1,A,Cap,S,x|y,2,7\na2,A,Cap,M,x|y,2,8\nb,,Mug,,,0,9\n"
    )
    table = read_items(save(text), BY_STYLE)
    assert table.column_names == [
        "id",
        "available",
        "title",
        "size",
        "tags",
        "stock",
        "file_variant_id",
        "_parent",
    ]
    assert [list(item.values()) for item in table.to_pylist()] == [
        ["a1", True, None, "S", None, 2, 7, "A"],
        ["a2", True, None, "M", None, 2, 8, "A"],
        ["b", False, "Mug", None, [], 0, 9, None],
        ["A", True, "Cap", None, ["x", "y"], None, None, None],
    ]
    assert Schema.of(table).stock == "stock"


def test_a_products_own_count_stands_in_only_for_a_blank_one(save):
    table = read_items(save("id,style,stock,tags\nA,A,0,x|y\na1,A,3,\na2,A,,z\nB,0,1,\n"), BY_STYLE)
    assert table.to_pydict() == {
        "id": ["A", "a1", "a2", "B"],
        "available": [True, True, False, True],
        "stock": [None, 3, 0, 1],
        "tags": [["x", "y"], None, ["z"], []],
        "_parent": [None, "A", "A", None],
    }


def test_a_second_level_is_refused(save):
    with pytest.raises(InvalidInput, match=r"row 4.*'b' is a variant itself"):
        read_items(save("id,style\na,\nb,a\nc,b\n"), BY_STYLE)


def test_a_file_with_no_variants_has_no_parent_column(save):
    assert read_items(save("id,variant_id,_parent\na,1,\n")).column_names == ["id", "available", "variant_id"]


def test_a_status_column_hides_items_whatever_their_stock(save):
    table = read_items(save("id,state,stock\na,draft,3\nb,active,3\n"), FileOptions(status_column="state"))
    assert (table["available"].to_pylist(), Schema.of(table).stock) == ([False, True], None)


@pytest.mark.parametrize("ending", ["csv", "tsv", "jsonl", "parquet"])
def test_variants_read_back_unchanged(tmp_path, ending):
    schema = Schema({"title": "text", "tags": "list"})
    rows = [
        ("=p", True, "Cap", ["a"], None),
        ("empty", True, "", [], "=p"),
        ("inherits", False, None, None, "=p"),
        ("orphan", True, None, ["b"], " gone"),
        ("of null", True, None, None, "null"),
    ]
    columns = schema.arrow.append(pa.field("_parent", pa.string()))
    table = pa.Table.from_pylist([dict(zip(columns.names, row, strict=True)) for row in rows], columns)
    write_items(table, path := tmp_path / f"out.{ending}")
    assert read_items(path, schema=schema).equals(table)


def test_a_change_sets_a_parent_only_where_it_names_one(save):
    table, named = read_changes(save("id,_parent,size\na1,A,S\na2,,M\n"))
    assert (table["_parent"].to_pylist(), named["_parent"].tolist()) == (["A", None], [True, False])
    _, named = read_changes(save('{"id": "a1", "_parent": null}\n{"id": "a2", "size": "M"}\n'))
    assert named["_parent"].tolist() == [True, False]


def test_a_model_must_know_the_products(save):
    path = save("id,style,sku\na1,A,s1\na2,A,s2\n")
    table = read_items(path, BY_STYLE)
    check_model_knows_products(path, BY_STYLE, table, pa.array(["A"]))
    for known, name in ((["a1", "a2"], "their variants"), (["s1", "s2"], "sku")):
        with pytest.raises(InvalidInput, match=f"knows the items by {name}"):
            check_model_knows_products(path, BY_STYLE, table, pa.array(known))
