import zipfile
from datetime import UTC, datetime

import openpyxl
import pytest

from espalier.errors import InvalidInput
from espalier.files import read_items

ENTITIES = '<!DOCTYPE x [<!ENTITY a "ha"><!ENTITY b "&a;&a;&a;">]>'
WORKSHEET = "xl/worksheets/sheet1.xml"


def workbook(path, change=lambda xml: xml):
    """A workbook of one item, with its worksheet's XML changed."""
    book = openpyxl.Workbook()
    for row in (["id", "title"], ["a", "Cap"]):
        book.active.append(row)
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, xml in parts.items():
            archive.writestr(name, change(xml) if name == WORKSHEET else xml)
    return path


def test_cells_are_read_as_a_spreadsheet_shows_them(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    tab = book.create_sheet("Items")
    rows = [["Spring range"], [], ["SKU", "price", "added", "in stock", "note"]]
    for row in [
        *rows,
        [7, 0.1 + 0.2, datetime(2024, 2, 1, 9), False],
        [],
        [1234567890123, 1.234, None, True, "x"],
    ]:
        tab.append(row)
    tab["A4"].number_format = "000"
    book.save(tmp_path / "items.xlsx")
    assert read_items(tmp_path / "items.xlsx").to_pydict() == {
        "id": ["007", "1234567890123"],
        "available": [False, True],
        "price": [0.3, 1.234],
        "added": [datetime(2024, 2, 1, 9, tzinfo=UTC), None],
        "note": [None, "x"],
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda xml: xml + " " * (1 << 25), "unpacks to"),
        (lambda xml: ENTITIES + xml, "not an xlsx workbook that can be read"),
        (lambda xml: xml[:-40], "not an xlsx workbook that can be read"),
        (lambda xml: xml.replace('<row r="2"', '<row r="999999999"'), "over 1,048,576 rows"),
    ],
    ids=["zip bomb", "entities", "cut short", "far row"],
)
def test_a_harmful_or_damaged_workbook_is_refused(tmp_path, change, message):
    assert len(read_items(workbook(tmp_path / "sound.xlsx"))) == 1
    with pytest.raises(InvalidInput, match=message):
        read_items(workbook(tmp_path / "other.xlsx", change))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTITIES + "<rss><item><id>&b;</id></item></rss>", "declares XML entities"),
        ("<rss><item><id>a</id></item><item><id>b", "not valid XML"),
        ('<?xml version="1.0"?><shop><product id="a"/></shop>', "RSS or Atom"),
        ("<rss><item><id>a</id></item></rss>", "--available-column"),
    ],
)
def test_harmful_damaged_or_other_xml_is_refused(save, text, message):
    with pytest.raises(InvalidInput, match=message):
        read_items(save(text))


@pytest.mark.parametrize("encoding", ["utf-8", "iso-8859-1", "utf-16"])
def test_xml_names_its_own_encoding(save, encoding):
    item = "<item><id>é</id><availability>in stock</availability></item>"
    text = f'<?xml version="1.0" encoding="{encoding}"?><rss>{item}</rss>'
    assert read_items(save(text.encode(encoding)))["id"].to_pylist() == ["é"]
