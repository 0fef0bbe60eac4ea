import pyarrow as pa
import pytest

from espalier.files import FileOptions
from espalier.files.matching import matching_id_column

ITEMS = "ID,Item Code,size\n1,4,9\n2,5,9\n3,6,9\n4,7,9\n"


@pytest.mark.parametrize(
    ("ids", "id_column", "header"),
    [
        ("4567", None, "Item Code"),
        ("4567", "item_code", None),
        ("1234", "item_code", "ID"),
        ("1234", None, None),
        ("4", None, None),
        ("9", None, None),
    ],
)
def test_the_column_that_matches_clearly_better_is_found(save, ids, id_column, header):
    assert matching_id_column(save(ITEMS), FileOptions(id_column=id_column), pa.array(list(ids))) == header
