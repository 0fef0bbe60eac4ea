"""Small catalogs and filters for Hypothesis, with a naive row-by-row evaluator to judge them."""

import operator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

from espalier.catalog.masks import MaskCache
from espalier.catalog.schema import Schema
from espalier.catalog.table import Catalog
from espalier.index.order import Order

START = datetime(2025, 3, 1, tzinfo=UTC)
SCHEMA = Schema(
    {"price": "number", "cost": "number", "brand": "text", "sale": "boolean", "added": "time", "tags": "list"}
)

# Few values, close together, so that ties and near misses are common.
WORDS = ["", "a", "ab", "b", "B", "it's", "é", "a b", "\0", "日本"]
SECONDS = [-86_400, -700, -2, -1, 0, 1, 2, 30, 599, 600, 601, 5_000]
VALUES = {
    "number": st.sampled_from([-1.5, -0.0, 0.0, 1.0, 2.0, 1e300]),
    "text": st.sampled_from(WORDS),
    "boolean": st.booleans(),
    "time": st.sampled_from([START + timedelta(seconds=seconds) for seconds in SECONDS]),
    "list": st.lists(st.sampled_from(WORDS), max_size=3),
}
ATTRIBUTES = {name: st.none() | VALUES[kind] for name, kind in SCHEMA.items()}
COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def micros(time):
    return (time - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)


def table_of(records, schema=SCHEMA):
    return Catalog.from_arrow(pa.Table.from_pylist(records, schema.arrow))


@st.composite
def catalogs(draw, min_size=0):
    """Records with IDs a0, a1... Repeats make rows outnumber distinct strings, which is another path."""
    record = st.fixed_dictionaries({"available": st.sampled_from([True, True, False]), **ATTRIBUTES})
    records = draw(st.lists(record, min_size=min_size, max_size=6)) * draw(st.sampled_from([1, 7]))
    return [{"id": f"a{row}", **record} for row, record in enumerate(records)]


@dataclass(frozen=True)
class Name:
    name: str


@dataclass(frozen=True)
class Parameter:
    value: object


def _given(kind):
    """A literal, a parameter that may be null or, for a time, a timedelta that stands for now() plus it."""
    relative = st.sampled_from([timedelta(seconds=seconds) for seconds in (-600, -1, 0, 2)])
    given = VALUES[kind] | st.builds(Parameter, st.none() | VALUES[kind])
    return given | relative if kind == "time" else given


def _conditions():
    negated, symbols = st.booleans(), st.sampled_from(list(COMPARISONS))
    name = {name: st.just(Name(name)) for name in ["id", *SCHEMA]}
    compare, between, within = st.just("compare"), st.just("between"), st.just("in")
    yield st.tuples(st.just("flag"), name["sale"] | _given("boolean"))
    yield st.tuples(st.just("null"), st.one_of(*name.values(), _given("number")), negated)
    yield st.tuples(st.just("contains"), _given("text"), name["tags"], negated)
    yield st.tuples(compare, name["price"], symbols, name["cost"])
    yield st.tuples(compare, _given("number"), symbols, _given("number"))
    yield st.tuples(compare, name["sale"], st.sampled_from(["=", "!="]), _given("boolean"))
    ids = st.sampled_from(["a0", "a1", "a10", "a", "zz"])
    for subject, given in [
        (name["price"], _given("number")),
        (name["brand"], _given("text")),
        (name["added"], _given("time")),
        (name["id"], ids),
    ]:
        yield st.tuples(compare, subject, symbols, given) | st.tuples(compare, given, symbols, subject)
        yield st.tuples(between, subject, given, given, negated)
        yield st.tuples(within, subject, st.lists(given, max_size=3), negated)


filters = st.recursive(
    st.one_of(*_conditions()),
    lambda inner: st.tuples(st.just("not"), inner) | st.tuples(st.sampled_from(["and", "or"]), inner, inner),
    max_leaves=4,
)


def spell(filter):
    """A generated filter's text and parameters, with no more parentheses than precedence needs."""
    params = {}

    def operand(value):
        match value:
            case Name(name):
                return name
            case Parameter(inner):
                params[f"p{len(params)}"] = inner.isoformat() if isinstance(inner, datetime) else inner
                return f":p{len(params) - 1}"
            case timedelta():
                return f"now() {value.total_seconds():+.0f}s"
            case str() | datetime():
                return "'" + str(value).replace("'", "''") + "'"
        return str(value)

    def text(node, loosest):
        word = "NOT " if node[-1] is True else ""
        match node:
            case "and" | "or" as connective, left, right:
                joined = f"{text(left, connective)} {connective} {text(right, connective)}"
                return joined if loosest in (connective, "or") else f"({joined})"
            case "not", inner:
                return f"NOT {text(inner, 'not')}"
            case "flag", value:
                return operand(value)
            case "null", value, _:
                return f"{operand(value)} IS {word}NULL"
            case "contains", value, collection, _:
                return f"{operand(value)} {word}IN {operand(collection)}"
            case "compare", left, symbol, right:
                return f"{operand(left)}{symbol}{operand(right)}"
            case "between", value, low, high, _:
                return f"{operand(value)} {word}BETWEEN {operand(low)} AND {operand(high)}"
            case "in", value, options, _:
                return f"{operand(value)} {word}IN ({', '.join(map(operand, options))})"

    return text(filter, "or"), params


def judge(filter, record, now):
    """True, False or None (unknown), by SQL's rules."""

    def value(operand):
        match operand:
            case Name(name):
                return record.get(name)
            case Parameter(inner):
                return inner
            case timedelta():
                return now + operand
        return operand

    def compare(left, symbol, right):
        left, right = value(left), value(right)
        return None if left is None or right is None else COMPARISONS[symbol](left, right)

    def connect(deciding, outcomes):
        return deciding if deciding in outcomes else None if None in outcomes else not deciding

    def flip(outcome, negated):
        return None if outcome is None else outcome != negated

    match filter:
        case "and" | "or" as connective, left, right:
            return connect(connective == "or", [judge(left, record, now), judge(right, record, now)])
        case "not", inner:
            return flip(judge(inner, record, now), True)
        case "flag", operand:
            return value(operand)
        case "null", operand, negated:
            return flip(value(operand) is None, negated)
        case "contains", element, collection, negated:
            element, collection = value(element), value(collection)
            return None if element is None or collection is None else flip(element in collection, negated)
        case "compare", left, symbol, right:
            return compare(left, symbol, right)
        case "between", operand, low, high, negated:
            return flip(connect(False, [compare(operand, ">=", low), compare(operand, "<=", high)]), negated)
        case "in", operand, options, negated:
            return flip(connect(True, [compare(operand, "=", option) for option in options]), negated)
    raise ValueError(filter)


class Masks(MaskCache):
    """Keeps each mask in the catalog's order and in the reverse, and checks that the two agree."""

    def __init__(self, items, size, *arguments, **options):
        self.orders = Order(np.arange(size)), Order(np.arange(size)[::-1])
        super().__init__(items, self.orders, *arguments, **options)

    def get(self, filter):
        forward, backward = super().get(filter).bitmaps.values()
        assert np.array_equal(forward.flags(), backward.flags()[::-1])
        return forward
