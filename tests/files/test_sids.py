import pytest

from espalier.errors import InvalidInput
from espalier.files import read_sids

TOKENS = [{0: "<a_0>", 12: "<a_12>"}, {7: "<b_7>"}, {3: "<c_3>"}]
WRAPPED = "<|sid_begin|>{}<|sid_end|>"


@pytest.mark.parametrize(
    ("name", "content", "spellings"),
    [
        ("a.index.json", '{"007": ["<a_12>", "<b_7>", "<c_3>"], "7": ["<a_0>", "<b_7>"]}', TOKENS),
        ("a.index.json", '{"007": "<a_12><b_7><c_3>", "7": "<a_0><b_7>"}', TOKENS),
        ("a.index.json", '{"007": [12, 7, 3], "7": [0, 7]}', []),
        ("a.json", '[{"id": "007", "sid": [12, 7, 3]}, {"id": 7, "sid": [0, 7]}]', []),
        ("a.json", '{"id": "007", "sid": [12, 7, 3]}\n{"id": 7, "sid": [0, 7]}', []),
        ("a.jsonl", '{"id": "007", "codes": [12, 7, 3]}\n{"id": 7, "codes": [0, 7, -1]}', []),
        ("a.csv", f"sku,SID\n007,{WRAPPED.format('<a_12><b_7><c_3>')}\n7,<a_0> <b_7>\n", TOKENS),
        ("a.csv", 'pid,sid\n007,"[12, 7, 3]"\n7,[0 7]\n', []),
        ("a.csv", "pid,id,sid\n1,007,12 7 3\n2,7,0 7\n", []),
        ("a.csv", "item_id;semantic_id\n007;12|7|3\n7;0-7\n", []),
        ("a.csv", "id,code_10,code_1,code_2\n007,3.0,12,7\n7,,0,7\nTotal,3,12,14\n", []),
    ],
)
def test_each_layout_gives_the_same_codes(save, name, content, spellings):
    sids = read_sids(save(content, name))
    assert (sids.ids, sids.codes.tolist()) == (["007", "7"], [[12, 7, 3], [0, 7, -1]])
    assert (sids.codes.dtype, sids.spellings) == ("int32", spellings)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{}", "holds no SIDs"),
        ('{"A": [1], "A": [2]}', "row 2.*'A' has a SID in an earlier row"),
        ('{"A": [1], "B": []}', "row 2.* is not a SID of 1 to 64 codes"),
        ('{"A": null}', "is not a SID of 1 to 64 codes"),
        ('{"A": [-1, 2]}', "is not a SID"),
        ('{"A": [1, null, 2]}', "is not a SID"),
        ('{"A": [1.5]}', "is not a SID"),
        ('{"A": [4294967296]}', "is not a SID"),
        ('{"A": ["<a_1>", "<oops>", "<c_1>"]}', "is not a SID"),
        ('{"A": ["<a_1>"], "B": ["<b_1>"]}', "has '<b_1>' at a level where others have '<a_1>'"),
        ('{"A": [1],}', "line 1, character 1[01]: not valid JSON"),
        ("id,title\nA,x\n", "no column is named sid"),
        ("id,c1,c2\nA,,2\n", "follows a blank code"),
    ],
)
def test_refusals(save, content, message):
    with pytest.raises(InvalidInput, match=message):
        read_sids(save(content, "a.index.json" if content.startswith("{") else "a.csv"))
