import random
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings

from espalier.catalog.filters.evaluate import evaluate
from espalier.catalog.filters.parser import FilterLimits, parse
from espalier.catalog.filters.tree import all_of, equals
from espalier.catalog.schema import Schema
from espalier.errors import InvalidFilter, InvalidInput, LimitExceeded
from tests.support.catalog import SCHEMA, START, Masks, catalogs, filters, judge, micros, spell, table_of

ITEMS = [
    {
        "id": "A",
        "price": 10,
        "cost": 12,
        "brand": "O'Neil",
        "sale": True,
        "added": START,
        "tags": ["DE", "FR"],
    },
    {"id": "B", "price": 30, "cost": 12, "brand": "Acme", "sale": False, "tags": ["DEU"]},
    {"id": "C"},
]


def masks_of(items):
    return Masks(items, len(items), 1 << 20, clock=lambda: micros(START))


def passing(filter):
    items = table_of(ITEMS)
    return "".join(items.ids(np.flatnonzero(masks_of(items).get(filter).flags())))


@settings(max_examples=400)
@given(catalogs(), filters)
def test_filters_agree_with_a_naive_evaluator(records, generated):
    filter, masks = parse(*spell(generated), SCHEMA), masks_of(table_of(records))
    expected = [judge(generated, record, START) is True for record in records]
    eligible = [passes and record["available"] for passes, record in zip(expected, records, strict=True)]
    assert masks.get(filter).flags().tolist() == eligible
    assert masks.passes(filter, np.arange(len(records))[::-3]).tolist() == expected[::-3]


@pytest.mark.parametrize(
    ("text", "params", "expected"),
    [
        ("price < 20", {}, "A"),
        ("NOT price < 20", {}, "B"),
        ("price is null Or sale aNd price = 30", {}, "C"),
        ("price == 1e1 OR price <> +10.", {}, "AB"),
        ("brand = 'O''Neil' OR `brand` = \"Acme\"", {}, "AB"),
        ("brand = 'acme'", {}, ""),
        ("'DE' IN tags", {}, "A"),
        ("'DE' NOT IN tags", {}, "B"),
        ("price < cost", {}, "A"),
        ("added = '2025-03-01'", {}, "A"),
        ("added = '2025-03-01T01:00:00+01:00'", {}, "A"),
        ("added = '2025-02-21' + 1w + 23h + 59.5m + 30s", {}, "A"),
        ("added>now()-:age", {"age": "7d"}, "A"),
        ("id IN :ids", {"ids": ["C", "A", "Z"], "unused": {}}, "AC"),
        ("id NOT IN (:ids, 'B')", {"ids": ["C"]}, "A"),
        ("id IN :ids", {"ids": []}, ""),
        ("id IN :ids", {"ids": list("ZYXWVUTSB")}, "B"),
        ("price IN :prices", {"prices": list(range(20, 0, -1))}, "A"),
        ("price NOT IN :prices", {"prices": list(range(20))}, "B"),
        ("price NOT IN (10, :other)", {"other": None}, ""),
        (":brand IS NULL OR brand = :brand", {"brand": None}, "ABC"),
        (":brand IS NULL OR brand = :brand", {"brand": "Acme"}, "B"),
        ("brand = :brand", {"brand": "x' OR brand != 'x"}, ""),
        ("brand != ':brand'", {}, "AB"),
    ],
)
def test_the_language(text, params, expected):
    assert passing(parse(text, params, SCHEMA)) == expected


@pytest.mark.parametrize(
    ("text", "message", "column"),
    [
        ("sale AND prcie < 3", "unknown attribute 'prcie'; did you mean 'price'?", 10),
        ("sale AND\nPRICE < 3", "did you mean 'price'?", 10),
        ("brand = Nike", "put it in single quotes", 9),
        ("available", "no filter needs it", 1),
        ("price < '3'", "'price' needs a finite number, got '3'", 9),
        ("price < 1e999", "'price' needs a finite number", 9),
        ("price < :yes", "got True from :yes", 9),
        ("price < :mots", "params has no 'mots'; did you mean 'most'?", 9),
        ("price < now()", "got a time", 9),
        ("price = NULL", "use IS NULL", 9),
        ("price", "'price' is a number, so it must be compared", 1),
        ("price < added", "two numbers, two times or two booleans", 9),
        ("price IN :most", "IN needs a list", 10),
        ("brand = 7", "'brand' needs text", 9),
        ("brand = :broken", "'brand' needs text", 9),
        ("sale > true", "has no order", 1),
        ("tags = 'DE'", "'value' IN tags", 1),
        ("'DE' IN brand", "IN needs a list, but 'brand' is text", 9),
        ("added > '01/02/2025'", "ISO 8601", 9),
        ("added > 2025-01-02", "a date goes in quotes", 14),
        ("added > now() - 1y", "s, m, h, d or w", 17),
        ("added > now() - 9999999w", "10,000 years", 17),
        ("added + 7d > now()", "no arithmetic", 7),
        (" ", "the filter is empty", 1),
        ("price <", "ends early: expected an attribute or a value", 8),
        ("(price < 3", "expected AND, OR or ')'", 11),
        ("price < 3)", "expected AND, OR or the end, got ')'", 10),
        ("price IN (1 2)", "expected a comma or ')'", 13),
        ("brand = 'x", "never closed", 9),
        ("sale && sale", "write AND", 6),
    ],
)
def test_errors_give_the_cause_and_the_column(text, message, column):
    with pytest.raises(InvalidFilter, match=re.escape(message)) as refusal:
        parse(text, {"most": 1, "yes": True, "broken": "\ud800"}, SCHEMA)
    assert refusal.value.column == column


def test_names_may_look_like_keywords():
    schema = Schema(
        {"in": "number", "order": "number", "now": "number", "größe": "number", "a`b c": "number"}
    )
    text = "`in` = 1 AND order = 1 AND now = 1 AND größe = 1 AND `a``b c` = 1"
    assert parse(text, None, schema).attributes == set(schema)


def test_an_attribute_outside_a_keys_list_looks_nonexistent():
    parse("cost < 3", None, SCHEMA)  # Cached for the whole schema, which must not help the key.
    hidden, absent = SCHEMA.only(["brand", "gone"]), Schema({"brand": "text"})
    for text in ["cost < 3", "cots < 3", "cost = 'x'"]:
        messages = set()
        for schema in (hidden, absent):
            with pytest.raises(InvalidFilter, match="unknown attribute") as refusal:
                parse(text, None, schema)
            messages.add(str(refusal.value))
        assert len(messages) == 1


def test_the_cache_tells_parameters_apart():
    assert parse("price < :p", {"p": 1}, SCHEMA) == parse("price<1", None, SCHEMA)
    assert parse("price < :p", {"p": 2}, SCHEMA) != parse("price<1", None, SCHEMA)
    with pytest.raises(InvalidFilter):
        parse("price < :p", {"p": True}, SCHEMA)


def test_limits_are_exact_and_named():
    parse("(" * 32 + "sale" + ")" * 32, None, SCHEMA)
    assert passing(parse(" OR ".join(["sale"] * 1024).ljust(8192), None, SCHEMA)) == "A"
    for text, params, limits, name in [
        ("(" * 33 + "sale" + ")" * 33, None, FilterLimits(), "depth limit of 32"),
        ("(" * 4000 + "sale" + ")" * 4000, None, FilterLimits(), "depth limit of 32"),
        ("NOT " * 2000 + "sale", None, FilterLimits(), "depth limit of 32"),
        ("(" * 32 + "sale" + ")" * 32, None, FilterLimits(depth=3), "depth limit of 3 "),
        ("sale".ljust(8193), None, FilterLimits(), "size limit of 8192"),
        ("brand = 'éé'", None, FilterLimits(size=12), "size limit of 12"),
        ("id IN :a OR id IN :a", {"a": ["x" * 150_000]}, FilterLimits(), "parameter size limit of 262144"),
    ]:
        with pytest.raises(LimitExceeded, match=name):
            parse(text, params, SCHEMA, limits)


def test_all_of_joins_trees_so_that_an_or_cannot_escape():
    scope = parse("price > 20", None, SCHEMA)
    assert passing(all_of(scope, None, parse("sale OR TRUE", None, SCHEMA))) == "B"
    assert all_of(None, scope) is scope
    assert all_of(None, None) is None


@pytest.mark.parametrize("name", ["price", "brand", "sale", "added"])
def test_equals_takes_what_values_gives(name):
    assert passing(equals(name, table_of(ITEMS).values(np.array([0]), [name])[0][name])) == "A"


def test_a_table_without_ids_can_be_filtered():
    events = pa.table({"quantity": pa.chunked_array([[1, -1], [None, 2]]), "other": [b""] * 4})
    filter = parse("quantity > 0", None, Schema({"quantity": "number"}))
    assert evaluate(filter, events).tolist() == [True, False, False, True]


def test_any_text_is_evaluated_or_refused_in_one_line():
    subjects = [*SCHEMA, "id", "'a'", "'2025-03-01'", "now()", "1", "-2.5", "null", "true", "7d", "'\ud800'"]
    params = {
        "n": 10**400,
        "f": float("nan"),
        "l": ["a", None],
        "m": [[1], {}],
        "z": None,
        "d": "1d",
        "o": {},
    }
    operands = [*subjects, *(f":{name}" for name in params)]
    shapes = [
        "_",
        "_ < _",
        "_ = _",
        "_ IN _",
        "_ NOT IN (_, _)",
        "_ BETWEEN _ AND _",
        "_ IS NULL",
        "_ > _ - _",
    ]
    generator, masks, accepted = random.Random(0), masks_of(table_of(ITEMS)), 0
    for _ in range(3000):
        shape = generator.choice(["_", "NOT (_)", "_ OR sale"]).replace("_", generator.choice(shapes))
        text = re.sub("_", lambda _: generator.choice(operands), shape)
        if generator.random() < 0.3:
            at = generator.randrange(len(text))
            text = text[:at] + generator.choice("()'`\",:-.e\n\0é٣ ") + text[at + generator.randrange(2) :]
        try:
            filter = parse(text, params, SCHEMA)
        except InvalidInput as error:
            assert 1 <= error.column <= len(text) + 1
            assert str(error).isprintable() and "something else" not in str(error), text
        else:
            accepted += len(masks.passes(filter, np.arange(3))) == 3
    assert 300 < accepted < 2000


def test_the_manuals_examples_parse():
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    examples = re.findall(r"^\| `([^`]+)` \|", page.split("## Conditions")[1].split("\n#")[0], re.MULTILINE)
    kinds = {"price": "number", "list_price": "number", "brand": "text", "on_sale": "boolean"}
    schema = Schema(kinds | {"added": "time", "regions": "list"})
    assert len({parse(example, {"ids": ["A"]}, schema) for example in examples}) >= 10
