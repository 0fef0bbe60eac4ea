"""What cells and columns mean."""

import csv
import io
from datetime import datetime

import pytest

from espalier.catalog.schema import Schema
from espalier.errors import InvalidInput
from espalier.files import FileOptions, read_changes, read_items


@pytest.fixture
def column(save):
    """The values that a file's last column gives."""

    def column(cells, header="x", delimiter=",", schema=None, **options):
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows([("id", header), *enumerate(cells)])
        return read_items(save(text.getvalue()), FileOptions(**options), schema).columns[-1].to_pylist()

    return column


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2.5", "", "1E+03", ".5", "+4"], [1, -2.5, None, 1000, 0.5, 4]),
        (["1.234", "0"], [1.234, 0]),
        (["1,234", "2.5"], [1234, 2.5]),
        (["1,234", "2,5"], [1.234, 2.5]),
        (["0,125"], [0.125]),
        (["1\u00a0234,5", "1.234.567"], [1234.5, 1234567]),
        (["1'234.50", "12,34,567"], [1234.5, 1234567]),
        (["$5", "-$3.10", "$ 1,000.00", "7"], [5, -3.1, 1000, 7]),
        (["kr. 5,50", "6 kr"], [5.5, 6]),
        (["(3)", "4-", "\u22125", "\uff11\uff12"], [-3, -4, -5, 12]),
        (["1", "n/a", "#DIV/0!", "NaN", "inf"], [1, None, None, None, None]),
        (["Yes", "no", "", "TRUE"], [True, False, None, True]),
        (["a|b", "c", "", "d | e|"], [["a", "b"], ["c"], [], ["d", "e"]]),
        (["e\u0301|a\u00a0b"], [["é", "a b"]]),
        (['["a|b", 1]', "['c']"], [["a|b", "1"], ["c"]]),
        (['="007"', " padded "], ["007", "padded"]),
    ],
)
def test_guessed_values(column, cells, values):
    assert column(cells) == values


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12"],
        ["12345678901234567"],
        ["8", "10", "XL"],
        ["RTX 4090"],
        ["50 ml", "100 ml"],
        ["1.2.30"],
        ["NA", "EU", "None"],
        ["[new] Mug", "[sale]"],
        ["[0.12345, -1e-3]", "[0.54321, 2]"],
        ["0.12345|0.5"],
        ["A|B", *"abcdefghijklmopqrstuvwxz"],
    ],
)
def test_text_stays_text(column, cells):
    assert column(cells) == cells


@pytest.mark.parametrize(
    ("cell", "time"),
    [
        *[
            (cell, "2024-03-25T00:00Z")
            for cell in (
                *("2024-03-25", "2024/3/25", "25/03/2024", "3/25/24", "25.03.2024", "25-Mar-24"),
                *("25 March 2024", "Mar 25th, 2024", "20240325", "45376", "3/25/2024 12:00 AM"),
            )
        ],
        *[
            (cell, "2024-03-25T14:30Z")
            for cell in (
                *("2024-03-25 14:30", "2024-03-25T15:30:00+01:00", "2024-03-25 09:00:00 -0530"),
                *("2024-03-25 14:30:00 UTC", "3/25/2024 2:30\u202fPM", "Mon, 25 Mar 2024 14:30:00 GMT"),
                *("1711377000", "1711377000000", "1711377000000000000", "45376.6041666667"),
            )
        ],
        ("2024-03-25T14:30:00.123456789Z", "2024-03-25T14:30:00.123456Z"),
        ("25.03.2024 14:30:00,5", "2024-03-25T14:30:00.5Z"),
        ("01.02.2024", "2024-02-01T00:00Z"),
    ],
)
def test_times(column, cell, time):
    assert column([cell, ""], "added") == [datetime.fromisoformat(time), None]


def test_day_or_month_first_is_settled_by_another_row_or_the_flag(column):
    with pytest.raises(InvalidInput, match=r"row 3, column 'x': '01/02/2024' .* --date-order"):
        column(["01/01/2024", "01/02/2024"])
    assert column(["01/02/2024"], date_order="day")[0].month == 2
    assert column(["01/02/2024"], date_order="month")[0].month == 1
    assert column(["01/02/2024", "13/02/2024"])[0].month == 2
    assert column(["01/02/2024", "02/13/2024"])[0].month == 1


@pytest.mark.parametrize(("cell", "delimiter"), [("1,234", ","), ("1,234", ";"), ("1.234", ";")])
def test_a_doubtful_decimal_mark_takes_the_flag(column, cell, delimiter):
    with pytest.raises(InvalidInput, match="--decimal"):
        column([cell], delimiter=delimiter)
    for mark, decimal in ((",", "comma"), (".", "point")):
        assert column([cell], delimiter=delimiter, decimal=decimal) == [1.234 if mark in cell else 1234]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2,5"], "row 3.* has a decimal comma"),
        (["5 USD", "5 EUR"], "row 3.* is not in 'usd'"),
        (["1e999"], "too large"),
        (["2024-01-01", "2024-02-30"], "row 3.* is not a date"),
        (["13/01/2024", "14/01/2024", "01/13/2024"], "row 4.* is not a date"),
        (["2024-01-01 25:00"], "no such time of day"),
        (["24-03-25"], "may start with the year"),
    ],
)
def test_a_column_at_odds_with_itself_is_refused(column, cells, message):
    with pytest.raises(InvalidInput, match=f"{message}.*--types added=text"):
        column(cells, "added")
    assert column(cells, "added", types={"added": "text"}) == cells


def test_a_near_miss_is_pointed_out(column, caplog):
    column(["1", "call us", "3"], "price")
    assert "row 3, column 'price': 'call us' is not a number" in caplog.text


def test_names_decide_what_cells_cannot(column, save):
    assert column(["1", "0"], "on_sale")[0] is True
    assert column(["1", "0"], "weight")[0] is not True
    assert column(["45376"], "views") == [45376]
    assert column(["Mug | large"], "Product name") == ["Mug | large"]
    blanks = read_items(save("id,Sale price,created_at,is_new,note\nA,,,,\n"))
    assert list(Schema.of(blanks).values()) == ["number", "time", "boolean", "text"]


def test_a_known_schema_wins_over_a_guess_and_types_win_over_both(column):
    assert column(["10"], "Size", schema=Schema({"size": "text"})) == ["10"]
    assert column(["DE", ""], schema=Schema({"x": "list"})) == [["DE"], []]
    assert column(["1", "0"], schema=Schema({"x": "boolean"}))[1] is False
    assert column(["2 kg"], schema=Schema({"x": "text"}), types={"X": "number"}) == [2]
    with pytest.raises(InvalidInput, match=r"row 3, column 'x': 'XL' is not a number .*the catalog has"):
        column(["8", "XL"], schema=Schema({"x": "number"}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"types": {"sise": "text"}}, "did you mean 'size'"),
        ({"types": {"size": "int"}}, "use number, text"),
        ({"id_column": "sizes"}, "--id-column names 'sizes'.*did you mean 'size'"),
        ({"available_column": "size"}, "'XL' is not yes or no"),
    ],
)
def test_a_wrong_flag_is_refused(column, options, message):
    with pytest.raises(InvalidInput, match=message):
        column(["XL"], "size", **options)


def test_availability(column):
    yes = ["yes", "In Stock", "instock", "preorder", "https://schema.org/InStock", "5", "0.5", "1,200", ""]
    yes += ["10+", "> 5"]
    no = ["no", "out_of_stock", "Sold out", "FALSE", "0", "0.00", "0E+01", "-2"]
    assert column(yes + no, "Availability") == [True] * len(yes) + [False] * len(no)


def test_a_quantity_gives_availability_only_when_nothing_else_does(save):
    assert read_items(save("id,qty\nA,0\n")).to_pylist() == [{"id": "A", "available": False, "qty": 0}]
    assert read_items(save("id,qty,is_in_stock\nA,0,1\n"))["available"].to_pylist() == [True]


def test_ids_are_kept_byte_for_byte(save, caplog):
    ids = ["007", "7", "7.0", " 7", "NULL", "e\u0301", "é", "a/b", "a|b", "x;y"]
    assert read_items(save("\n".join(["id", *ids])))["id"].to_pylist() == ids
    assert "' 7' has a space at one end" in caplog.text
    assert "'NULL' looks like a word for no value" in caplog.text
    assert "'7.0' looks like a number that a spreadsheet has rewritten" in caplog.text


def test_attribute_names(save):
    path = save("ID,SKU,Weight (kg),unitPrice,Größe,मूल्य,,%\n1,A,1,1,1,1,1,1\n")
    items = read_items(path, FileOptions(id_column="sku"))
    assert items["id"].to_pylist() == ["A"]
    assert list(Schema.of(items)) == [
        "file_id",
        "weight_kg",
        "unit_price",
        "größe",
        "मूल्य",
        "column_7",
        "column_8",
    ]
    assert "unitprice" in read_items(path, schema=Schema({"unitprice": "number"})).column_names


def test_a_change_sets_only_what_its_row_names(save):
    lines = [
        '{"id": "A", "price": null}',
        '{"id": "B", "available": false, "_as_of": "2024-03-25"}',
        '{"id": "C", "price": 2, "_sid": [1, 0]}',
        '{"id": "D", "_delete": true}',
    ]
    table, named = read_changes(save("\n".join(lines)))
    changes = [
        {name: value for name, value in item.items() if name != "id" and named[name][row]}
        for row, item in enumerate(table.to_pylist())
    ]
    assert changes == [
        {"price": None},
        {"available": False, "_as_of": datetime.fromisoformat("2024-03-25T00:00Z")},
        {"price": 2, "_sid": [1, 0]},
        {"_delete": True},
    ]


def test_a_blank_cell_changes_nothing_and_null_clears_a_value(save):
    table, named = read_changes(save("id,price,tags,available\nA, ,,\nB,NULL,[],\n"))
    assert [named[name].tolist() for name in named] == [[False, False], [False, True], [False, True]]
    assert table.to_pylist()[1] == {"id": "B", "available": None, "price": None, "tags": []}


def test_only_null_clears_a_value_and_it_clears_any_kind(save):
    path = save('id,title,price,tags\nA,NULL,NULL,NULL\nB,#N/A,#N/A,#REF!\nC,,-,\nD,="NULL",N/A,#fff\n')
    table, named = read_changes(path, schema=Schema({"title": "text", "price": "number", "tags": "list"}))
    changes = [
        {name: value for name, value in item.items() if name != "id" and named[name][row]}
        for row, item in enumerate(table.to_pylist())
    ]
    assert changes == [
        {"title": None, "price": None, "tags": None},
        {},
        {},
        {"title": "NULL", "tags": ["#fff"]},
    ]


def test_a_spreadsheets_error_is_no_value_even_in_text(column):
    assert column(["#N/A", "#VALUE!", "#fff", '="#N/A"', "N/A"], "title") == [
        None,
        None,
        "#fff",
        "#N/A",
        "N/A",
    ]
    assert column(["a|b", "#N/A"], "tags") == [["a", "b"], None]
