"""Filters evaluated on columns, over a whole table or over a few rows.

Every step over many rows is one numpy or numba call that releases the GIL.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from espalier.arrays import Bools, Ints
from espalier.catalog.columns import Cells, Column, Rows, TextColumn, read_column
from espalier.catalog.filters import tree
from espalier.catalog.filters.tree import Constant, Filter, Moment
from espalier.catalog.schema import VARIANT_ID, Kind, Schema, shown
from espalier.catalog.strings import pack
from espalier.catalog.table import Catalog
from espalier.catalog.values import from_json, now_micros
from espalier.errors import InvalidFilter, InvalidInput
from espalier.jit import kernel

# A kept test is several objects, and the collector stops every request while it walks those of all cached
# filters. So a filter with more leaves than this makes their tests at each use, but for its long lists.
MOST_KEPT = 32


class Offers(NamedTuple):
    """The rows to test."""

    rows: Rows
    products: Ints | None  # Of each row, where the catalog has variants.


Test: TypeAlias = Callable[[Offers, int], Bools]  # Takes now() too, and returns a new array.


class Predicate:
    """A filter bound to a table's columns. It holds for as long as `schema` is the table's."""

    def __init__(self, filter: Filter | None, catalog: Catalog) -> None:
        self.schema = catalog.schema
        self.attributes = frozenset() if filter is None else filter.attributes
        for name in sorted(self.attributes - {"id", VARIANT_ID}):
            if name not in self.schema:
                raise InvalidFilter(f"unknown attribute {shown(name)}")
        root = tree.ALWAYS if filter is None else filter.root
        columns = {name: catalog.column(name) for name in self.attributes}
        self._catalog, self._test = catalog, _compile(root, columns)
        # A row's outcome can change unaided only as now() + offset passes its cell in one of these columns.
        self.clocks = {
            (columns[leaf.attribute], leaf.value.micros)
            for leaf in tree.leaves(root)
            if isinstance(leaf, tree.Compare) and isinstance(leaf.value, Moment) and leaf.value.relative
        }

    def test(self, rows: Rows, now: int) -> Bools:
        """Each row by its own values, with a variant's nulls filled in from its product."""
        variants = self._catalog.variants
        return self._test(Offers(rows, variants.products(rows) if variants else None), now)

    def passes(self, rows: Ints, now: int) -> Bools:
        """As `test`, but a product that has had variants passes if one of them does.

        A deleted variant counts only for a deleted product, which a history may still name.
        """
        if self._catalog.variants is None or not self.attributes:
            return self.test(rows, now)
        offers, places = self._catalog.offers(rows)
        deleted = self._catalog.deleted
        counted = deleted[rows[places]] | ~deleted[offers]
        return np.bincount(places[self.test(offers, now) & counted], minlength=len(rows)) > 0


def evaluate(filter: Filter, table: pa.Table) -> Bools:
    """Which rows of any Arrow table pass. It needs only the columns that the filter names."""
    kinds = {"id": Kind.TEXT, **Schema.of(table.select(sorted(filter.attributes)))}
    columns = {name: read_column(table, name, kinds[name]) for name in filter.attributes}
    return _compile(filter.root, columns)(Offers(slice(0, len(table)), None), now_micros())


def _compile(root: tree.Node, columns: Mapping[str, Column]) -> Test:
    leaves = list(tree.leaves(root))
    if len(leaves) > MOST_KEPT:
        leaves = [leaf for leaf in leaves if isinstance(leaf, tree.OneOf) and len(leaf.values) > MOST_KEPT]
    return partial(_walk, root, columns, {id(leaf): _leaf_test(leaf, columns) for leaf in leaves})


def _walk(
    node: tree.Node, columns: Mapping[str, Column], kept: Mapping[int, Test], offers: Offers, now: int
) -> Bools:
    if not isinstance(node, tree.And | tree.Or):
        return (kept.get(id(node)) or _leaf_test(node, columns))(offers, now)
    conjunction, rows = isinstance(node, tree.And), offers.rows
    if not node.parts:
        return np.full(rows.stop - rows.start if isinstance(rows, slice) else len(rows), conjunction)
    combine = np.logical_and if conjunction else np.logical_or
    passed = _walk(node.parts[0], columns, kept, offers, now)
    for part in node.parts[1:]:
        combine(passed, _walk(part, columns, kept, offers, now), out=passed)
    return passed


def _leaf_test(node: tree.Leaf, columns: Mapping[str, Column]) -> Test:
    column = columns[node.attribute]
    match node:
        case tree.IsNull(negated=negated):
            return lambda offers, _: column.present(column.filled(*offers)) == negated
        case tree.CompareAttributes(operator=symbol, other=other):
            return _compare_columns(node, column, tree.OPERATORS[symbol], columns[other])
        case tree.Compare(operator=symbol, value=Moment(offset, relative=True)) if column.kind is Kind.TIME:
            return _where_present(column, lambda cells, now: tree.OPERATORS[symbol](cells, now + offset))
        case tree.Compare(operator=symbol, value=value):
            return _compare(column, symbol, _cell(node, column, value))
        case tree.OneOf(values=values, negated=negated):
            return _one_of(column, [_cell(node, column, value) for value in values], negated)
        case tree.Contains(value=value, negated=negated):
            if not isinstance(column, TextColumn) or column.kind is not Kind.LIST:
                raise _retyped(node, column)
            pool, element = column.pool, value.encode()
            return _by_string(column, lambda codes: pool.hold(codes, element) != negated)


def _cell(leaf: tree.Leaf, column: Column, value: Constant) -> Any:
    """`value` in the column's own terms. A filter may outlive the schema that it was checked against."""
    if isinstance(value, Moment) and column.kind is Kind.TIME:
        return value.micros
    try:
        return from_json(column.kind, value)
    except InvalidInput:
        raise _retyped(leaf, column) from None


def _retyped(leaf: tree.Leaf, column: Column) -> InvalidFilter:
    return InvalidFilter(
        f"{shown(leaf.attribute)} is now of kind {column.kind}, which the filter does not fit"
    )


def _compare(column: Column, symbol: str, value: Any) -> Test:
    holds = tree.OPERATORS[symbol]
    if not isinstance(column, TextColumn):
        if column.kind is Kind.NUMBER and symbol != "!=":  # Null is NaN, which fails these by itself.
            return lambda offers, _: holds(column.filled(*offers), value)
        return _where_present(column, lambda cells, _: holds(cells, value))
    if symbol in ("=", "!="):
        return _one_of(column, [value], negated=symbol == "!=")
    pool, text = column.pool, value.encode()
    return _by_string(column, lambda codes: holds(pool.compare(codes, text), 0))


def _compare_columns(leaf: tree.Leaf, left: Column, holds: Callable[[Any, Any], Any], right: Column) -> Test:
    if left.kind is not right.kind or isinstance(left, TextColumn):
        raise _retyped(leaf, left)

    def test(offers: Offers, _: int) -> Bools:
        ours, theirs = left.filled(*offers), right.filled(*offers)
        return np.asarray(holds(ours, theirs) & left.present(ours) & right.present(theirs))

    return test


def _one_of(column: Column, values: list[Any], negated: bool) -> Test:
    if not isinstance(column, TextColumn):
        wanted = np.unique(np.array(values, column.cells.dtype))
        return _where_present(column, lambda cells, _: _among(cells, wanted, negated))
    pool, keys = column.pool, pack(values)

    def find() -> Ints:
        # Looked up at each use, since a change may bring a value that no item had. Until then it is -1.
        return np.sort(pool.find(keys).astype(np.int32))

    if len(values) == 1:
        return _where_present(column, lambda codes, _: _among(codes, find(), negated))
    return _by_string(column, lambda codes: _among(codes, find(), negated))


def _among(cells: Cells, wanted: Cells, negated: bool) -> Bools:
    if len(wanted) > 8:  # Sorted. Below this, a vectorised pass for each value is quicker than a search.
        found: Bools = cells == wanted.take(wanted.searchsorted(cells), mode="clip")
    else:
        found = cells == wanted[0]
        for value in wanted[1:]:
            found |= cells == value
    return ~found if negated else found


def _where_present(column: Column, holds: Callable[[Cells, int], Bools]) -> Test:
    def test(offers: Offers, now: int) -> Bools:
        cells = column.filled(*offers)
        passed = holds(cells, now)
        passed &= column.present(cells)
        return passed

    return test


def _by_string(column: TextColumn, holds: Callable[[Ints], Bools]) -> Test:
    """Test each row's string or, where rows far outnumber strings, each distinct string once."""

    def test(offers: Offers, _: int) -> Bools:
        codes, distinct = column.filled(*offers), len(column.pool)
        if len(codes) <= 2 * distinct:
            return holds(codes) & column.present(codes)
        passed = np.empty(len(codes), np.bool_)
        _spread(holds(np.arange(distinct, dtype=np.int32)), codes, passed)
        return passed

    return test


@kernel
def _spread(by_code: Bools, codes: Ints, passed: Bools) -> None:
    for i in range(len(codes)):
        code = codes[i]  # Past the end if the row has just changed, in which case the journal has it.
        passed[i] = 0 <= code < len(by_code) and by_code[code]
