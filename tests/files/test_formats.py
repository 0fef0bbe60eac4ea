"""One small catalog, saved in the ways that people save it."""

import gzip
import json
import os
import threading
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from espalier.errors import InvalidInput
from espalier.files import FileOptions, read_items

HEADER = "sku,title,price,added,in_stock,tags\n"
BODY = '007,"Café mug, large",12.50,2024-03-25,yes,a|b\n7,Teapot,1299,2024-01-02,no,\n'
CLEAN = HEADER + BODY
NAMES = ["id", "available", "title", "price", "added", "tags"]
ITEMS = [
    dict(zip(NAMES, values, strict=True))
    for values in [
        ("007", True, "Café mug, large", 12.5, datetime(2024, 3, 25, tzinfo=UTC), ["a", "b"]),
        ("7", False, "Teapot", 1299, datetime(2024, 1, 2, tzinfo=UTC), []),
    ]
]
JSON_LINES = "".join(json.dumps(item, default=str) + "\n" for item in ITEMS)

SAVED = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": HEADER + BODY.replace("\n", "\r\n"),
    "gzip": gzip.compress(CLEAN.encode()),
    "header case": "SKU,Title ,PRICE,Added,In stock?,Tags\n" + BODY,
    "title": "Items by SKU\n\n" + CLEAN,
    "title with a quote": '"Spring list\n' + CLEAN,
    "padded title": "Products,,,,,\nSKU:,all,,,,\n,,,,,\n" + CLEAN,
    "sep line": "sep=,\n" + CLEAN,
    "empty rows": HEADER + "\n  \n,,,,,\n" + BODY + ",,,,,\n\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "totals": CLEAN + "Total,,1311.50,,,\n",
    "saved twice over": CLEAN + CLEAN,
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "no-break spaces": CLEAN.replace(" ", "\u00a0"),
    "spaces after commas": HEADER.replace(",", ", ")
    + '007, "Café mug, large", 12.50, 2024-03-25, yes, a|b\n7, Teapot, 1299, 2024-01-02, no, \n',
    "german": HEADER.replace(",", ";")
    + "007;Café mug, large;12,50 €;25.03.2024;ja;a | b\n7;Teapot;1.299,00 €;02.01.2024;nein;\n",
    "merchant feed": "id\ttitle\tprice\tadded\tavailability\ttags\n"
    "007\tCafé mug, large\t12.50 USD\t3/25/2024\tin stock\t['a', 'b']\n"
    "7\tTeapot\t1,299.00 USD\t1/2/2024\tout_of_stock\t[]\n",
    "json lines": JSON_LINES,
    "json lines with gaps": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "json array": json.dumps(ITEMS, default=str, indent=1),
}


@pytest.mark.parametrize("way", SAVED)
def test_each_way_of_saving_gives_the_same_items(save, way):
    assert read_items(save(SAVED[way])).to_pylist() == ITEMS


def test_parquet_types_become_attribute_kinds(tmp_path):
    noon = datetime(2024, 1, 2, 12, tzinfo=UTC)
    columns = {
        "id": [17850.0],
        "price": pa.array([19.99], pa.float32()),
        "cost": [Decimal("1.10")],
        "count": [3],
        "barcode": [12345678901234567],
        "day": [date(2024, 1, 2)],
        "seen": pa.array([noon], pa.timestamp("ns", "Asia/Tokyo")),
        "brand": pa.array(["Acme"]).dictionary_encode(),
        "sizes": [[8, 10]],
        "tags": [["a", None]],
        "vector": pa.array([[0.12345, -1]], pa.list_(pa.float32(), 2)),
        "extra": [{"a": 1}],
        "nothing": [None],
        "__index_level_0__": [5],
    }
    pq.write_table(pa.table(columns), tmp_path / "items")
    assert read_items(tmp_path / "items").to_pylist() == [
        {
            "id": "17850",
            "available": True,
            "price": 19.99,
            "cost": 1.1,
            "count": 3,
            "barcode": "12345678901234567",
            "day": noon.replace(hour=0),
            "seen": noon,
            "brand": "Acme",
            "sizes": ["8", "10"],
            "tags": ["a"],
            "vector": "[0.12345, -1]",
            "extra": '{"a": 1}',
            "nothing": None,
        }
    ]


@pytest.mark.parametrize(
    ("content", "title"),
    [
        ('id,title\nA,12" pipe\nB,x\n', '12" pipe'),
        ('id,title\nA,"say \\"hi\\" now"\nB,x\n', 'say "hi" now'),
        ('id,title\nA,"C:\\new\\"\nB,x\n', "C:\\new\\"),
        ('id\ttitle\nA\t"Best" spoon\nB\tx\n', '"Best" spoon'),
        ('id,title\nA,"two\nlines"\nB,x\n', "two\nlines"),
        ("id,title\n#A,a;b;c;d\n#B,a;b;c;d\n", "a;b;c;d"),
        ("id,title\nA,'Tis\nB,boys'\n", "'Tis"),
    ],
)
def test_quoting(save, content, title):
    items = read_items(save(content))
    assert (len(items), items["title"][0].as_py()) == (2, title)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_another_encoding_takes_a_flag(save, encoding):
    path = save(CLEAN.encode(encoding))
    with pytest.raises(InvalidInput, match="--encoding"):
        read_items(path)
    assert read_items(path, FileOptions(encoding=encoding)).to_pylist() == ITEMS


@pytest.mark.parametrize("encoding", ["klingon", "base64", "a\0b"])
def test_an_unknown_encoding_is_refused(save, encoding):
    with pytest.raises(InvalidInput, match="not a known text encoding"):
        read_items(save(CLEAN), FileOptions(encoding=encoding))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "holds no items"),
        ("[]", "holds no items"),
        ("name,price\na,1\n", "--id-column .*'name', 'price'"),
        ("Export 2024\nArtikel;Preis\nA;1\n", "--id-column .*'Artikel', 'Preis'"),
        ("id,title\nA,x".encode("utf-16-be"), "--encoding"),
        ('{\n "items": [{"id": "A"}]\n}', "line 1: write one JSON object a line"),
        ("id,price,price\na,1,2\n", "two columns are named 'price'"),
        ("id,Sale price,sale_price\na,1,2\n", "would both be named sale_price"),
        (CLEAN + "8,Cup,3", "row 4: the header has 6 cells and this row 3"),
        ("id,title\nA,x\n\nB,mug, large\n", "row 4: .* needs quotes"),
        ('id,title\nA,"open\nB,x\n', "row 2: a quote is not closed"),
        ('id,title\nA,"open\nB,"x"\n', "row 2: a quote is not closed"),
        ("id,price\nA,1\nB,2\nA,3\n", "row 4, column 'id': 'A' is also in row 2, with another 'price'"),
        ('{"id": "A"}\n{"id": }\n', "line 2, character 8: not valid JSON"),
        ('{"id": "A"}\n5\n', "row 2: 5 is not a JSON object"),
        ('{"id": "\\ud800"}', "surrogate"),
        ('{"id": ' + "[" * 100_000, "too deep"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "incomplete gzip"),
        (b"PAR1 and no more", "incomplete Parquet"),
        (b"PK\x03\x04", "save the table as CSV"),
        ("id" + ",x" * 10_001, "the limit is 10,000"),
        ("id,_delete\nA,true\n", "belongs in a file of changes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_gets_one_line_that_names_it(save, content, message):
    path = save(content)
    with pytest.raises(InvalidInput, match=message) as caught:
        read_items(path)
    assert str(caught.value).startswith(str(path))
    assert "\n" not in str(caught.value)


def test_skipped_rows_are_counted_and_shown(save, caplog):
    read_items(save("Title\nid,price\nA,1\n,2\n\n ,3\nA,1\n"))
    assert [message.split(": ", 1)[1] for message in caplog.messages] == [
        "skipped 1 row with nothing, or the header again (row 5)",
        "skipped 2 rows with no ID (rows 4, 6)",
        "skipped 1 row like an earlier one (row 7)",
    ]


def test_rows_keep_their_numbers_deep_in_a_file(save):
    body = "".join(f"{row},yes\n" for row in range(3, 20_000))
    with pytest.raises(InvalidInput, match="row 20000, column 'available': 'maybe'"):
        read_items(save(f"id,available\n\n{body}last,maybe\n"))


def test_a_json_key_may_first_appear_deep_in_a_file(save):
    body = "".join(f'{{"id": {row}}}\n' for row in range(20_000))
    items = read_items(save(body + '{"id": "last", "price": 2}'))
    assert items["price"].to_pylist() == [None] * 20_000 + [2]


def test_paths_and_headers_stay_text(save, tmp_path):
    save("id\nother\n", "a1.csv")
    assert read_items(save("id\nmine\n", "a[1].csv"))["id"].to_pylist() == ["mine"]
    with pytest.raises(InvalidInput, match="No such file"):
        read_items(tmp_path / "*.csv")
    header = "x'); DROP TABLE t --"
    items = read_items(save(f"{header},b\nA,1\n", "it's.csv"), FileOptions(id_column=header))
    assert items["id"].to_pylist() == ["A"]


def test_a_pipe_is_read_like_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[CLEAN.encode()])
    writer.start()
    assert read_items(pipe).to_pylist() == ITEMS
    writer.join()
