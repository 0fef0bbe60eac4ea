"""Folding, words, and the file that holds their index."""

import random
import unicodedata

import numpy as np
import pyarrow as pa
import pytest

from espalier.catalog import postings, stored_words, words
from espalier.catalog.browse import find_items
from espalier.catalog.matches import Matches, Unindexed
from espalier.catalog.stored import load_catalog, save_catalog
from espalier.catalog.table import Catalog
from espalier.catalog.words import fold, fold_each, terms_of, words_of, words_of_each
from espalier.errors import Damaged


def titled(*titles):
    return Catalog.from_arrow(pa.table({"id": list(map(str, range(len(titles)))), "title": list(titles)}))


def matching(catalog, query, most_unindexed=None):
    matches = Matches(catalog, terms_of(query), None, most_unindexed)
    return np.flatnonzero(matches.holds(np.arange(len(catalog)))).tolist()


@pytest.mark.parametrize(
    ("text", "typed"),
    [
        ("İnşaat", "inşaat"),
        ("KIRMIZI", "kırmızı"),  # noqa: RUF001
        ("Straße", "STRASSE"),
        ("Cafe\u0301", "café"),
        ("Café", "CAFE\u0301"),
        ("Łódź", "lodz"),
        ("ΟΔΌΣ", "οδος"),
        ("ﬁne", "ＦＩＮＥ"),  # noqa: RUF001
        ("hand\u00adbag", "handbag"),
        ("バッグ", "ﾊﾞｯｸﾞ"),
    ],
)
def test_case_and_accents_do_not_count_in_either_search(text, typed):
    catalog = titled("other", f"a {text}, b", None)
    assert matching(catalog, f"{typed} b") == find_items(catalog, typed)[0].tolist() == [1]


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ("nike air", [0]),
        ("nik air", []),
        ("air nik", [0]),
        ("ike", []),
        ("T-SH", [0]),
        ("运动鞋", [1]),
        ("动", [1, 2]),
        ("鞋 男", [1]),
        ("air运动", [1]),
        ("动运", [2]),
        ("バッグ", [3]),
        ("ハック", [4]),
        ("เท้า", [5]),
        ("운도", [6]),  # On the way to typing 운동화.
        ("कल", []),
    ],
)
def test_what_a_word_is(query, rows):
    titles = (
        "Nike™ Air/T-shirt",
        "男士Air运动鞋",
        "动运 鞋",
        "トートバッグ",
        "ハック",
        "รองเท้าวิ่ง",
        "운동화",
        "काला",
    )
    assert matching(titled(*titles), query) == rows


def test_a_column_is_read_as_a_query_is_whatever_its_characters(monkeypatch):
    monkeypatch.setattr(words, "_CHUNK_BYTES", 999)
    rng = random.Random(0)
    letters = [
        each for each in map(chr, range(0x1FA00)) if unicodedata.category(each) not in ("Cs", "Cn", "Co")
    ]
    letters = letters[:9000] + rng.sample(letters, 4000) + list("ab \t\n") * 1000
    texts = ["".join(rng.choices(letters, k=rng.randrange(12))) for _ in range(4000)]
    strings = pa.array(["unread", *texts], pa.large_binary())[1:]
    assert fold_each(strings).to_pylist() == list(map(fold, texts))
    assert [list(filter(None, each)) for each in words_of_each(strings).to_pylist()] == list(
        map(words_of, texts)
    )
    assert [words_of(unicodedata.normalize("NFD", text)) for text in texts] == list(map(words_of, texts))


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(postings, "LEAST_COMMON", 2)
    save_catalog(titled("red hat", "red shoe", "blue shoe"), tmp_path)
    return tmp_path


def rewrite(folder, metadata=None, **arrays):
    table = pa.ipc.open_file((folder / stored_words.FILE).read_bytes()).read_all()
    table = pa.Table.from_pylist([table.to_pylist()[0] | arrays], table.schema)
    table = table.replace_schema_metadata(table.schema.metadata | (metadata or {}))
    with pa.ipc.new_file(folder / stored_words.FILE, table.schema) as writer:
        writer.write_table(table)


def test_a_stored_index_needs_no_indexing(saved):
    rewrite(saved)
    assert matching(load_catalog(saved), "red sh", most_unindexed=0) == [1]


@pytest.mark.parametrize("metadata", [None, {b"rules": b"0, Unicode 9"}, {b"format": b"2"}])
def test_an_index_that_is_missing_or_has_other_rules_is_made_again(saved, metadata):
    rewrite(saved, metadata) if metadata else (saved / stored_words.FILE).unlink()
    catalog = load_catalog(saved)
    with pytest.raises(Unindexed):
        matching(catalog, "red sh", most_unindexed=9)
    catalog.index_words()
    assert matching(catalog, "red sh", most_unindexed=0) == [1]


@pytest.mark.parametrize(
    "arrays",
    [
        {"attribute": "other"},
        {"cells": [2, 1, 0]},
        {"words": [b"red", b"hat", b"blue", b"shoe"]},
        {"words": None},
        {"starts": [0, 4, 2, 4, 6]},
        {"starts": []},
        {"rows": [2, 0, 0, 1, 1, 3]},
        {"rows": [2, 0, 0, 1, 1, -1]},
        {"rows": [2, 0, 0, 1, 1, None]},
        {"spans": [0]},
        {"bits": [1]},
        {"spans": [2, 3], "bits": [8, 0, 0, 0, 0, 0, 0, 0]},
    ],
    ids=str,
)
def test_an_unsound_index_is_refused(saved, arrays):
    rewrite(saved, **arrays)
    with pytest.raises(Damaged, match=r"words\.arrow is not a sound index"):
        load_catalog(saved)
