import csv
import json
from datetime import UTC

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espalier.catalog.schema import Schema
from espalier.errors import InvalidInput
from espalier.files import read_items, write_items

SCHEMA = Schema({"title": "text", "price": "number", "new": "boolean", "added": "time", "tags": "list"})
NO_VALUE = ["NULL", "#N/A", "#REF!"]
AWKWARD = [*"|,;\t\r\n\"'\\=-[]# \x00\x1c\x85\xa0\ufeff", "e\u0301", "null", "n/a", "007", "1,5", "id", "yes"]
TEXT = st.lists(st.sampled_from(AWKWARD + NO_VALUE) | st.characters(codec="utf-8"), max_size=4).map("".join)
ITEM = st.fixed_dictionaries(
    {
        "id": TEXT.filter(str.strip),
        "available": st.booleans(),
        "title": st.none() | TEXT,
        "price": st.none() | st.floats(allow_nan=False, allow_infinity=False),
        "new": st.none() | st.booleans(),
        "added": st.none() | st.datetimes(timezones=st.just(UTC)),
        "tags": st.none() | st.lists(TEXT, max_size=3),
    }
)


def catalog(**values):
    return pa.Table.from_pylist([{"id": "A", "available": True, **values}], SCHEMA.arrow)


@pytest.mark.parametrize("ending", ["csv", "tsv", "jsonl", "parquet", "CSV.gz"])
@settings(max_examples=25)
@given(items=st.lists(ITEM, min_size=1, max_size=8, unique_by=lambda item: item["id"]))
def test_an_export_reads_back_unchanged(tmp_path_factory, ending, items):
    table, path = pa.Table.from_pylist(items, SCHEMA.arrow), tmp_path_factory.getbasetemp() / f"out.{ending}"
    write_items(table, path)
    back = read_items(path, schema=SCHEMA)
    assert (back.schema, back.to_pylist()) == (table.schema, items)


def test_parquet_reads_back_unchanged_with_no_schema(tmp_path):
    table = catalog(title="10", tags=["a"])
    write_items(table, tmp_path / "out.parquet")
    assert read_items(tmp_path / "out.parquet").equals(table)


def test_csv_is_plain_and_holds_no_live_formula(tmp_path):
    write_items(catalog(title="=1+1", price=-2.0, tags=["a", "b"]), tmp_path / "out.csv")
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows[1] == ["A", "true", '="=1+1"', "-2", "", "", "a|b"]


def test_no_id_or_header_is_written_as_a_formula(tmp_path):
    schema = Schema({"@cmd": "number"})
    table = pa.Table.from_pylist(
        [{"id": id, "available": True} for id in ("=2+2", " -1", "007")], schema.arrow
    )
    write_items(table, tmp_path / "out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert [header[2], *(row[0] for row in rows)] == ['="@cmd"', '="=2+2"', '=" -1"', "007"]
    assert read_items(tmp_path / "out.csv", schema=schema).equals(table)


def test_no_path_means_json_lines_on_stdout(capsys):
    write_items(table := catalog(title="é"))
    assert [json.loads(capsys.readouterr().out)] == table.to_pylist()


def test_a_failed_export_leaves_nothing(tmp_path):
    (tmp_path / "taken.csv").mkdir()
    for name, message in (("out.xlsx", "must end in .csv"), ("taken.csv", "Is a directory")):
        with pytest.raises(InvalidInput, match=message):
            write_items(catalog(), tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["taken.csv"]
