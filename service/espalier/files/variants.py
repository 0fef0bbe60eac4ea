"""Products and their variants in a table of items."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools, Ints
from espalier.catalog.schema import PARENT
from espalier.catalog.stock import DISCONTINUED_NAMES
from espalier.files.cells import as_text
from espalier.files.ids import as_ids
from espalier.files.sheet import SheetColumn, blank, flags, matches, only_where, places_in

# Databases write these where a row has no parent. Where an item has such an ID, they name that item.
_NO_PARENT = r"0|null|\\N|nan|none|n/a"


def read_parents(column: SheetColumn, ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Each row's product, or null if it is one. A row that names itself is a product."""
    text = as_text(column)
    unnamed = blank(text)
    if column.header != PARENT:
        unnamed |= matches(text, _NO_PARENT) & (places_in(text, ids.filter(matches(ids, _NO_PARENT))) < 0)
    parents = as_ids(column.holding(only_where(~unnamed, text)))
    parents = only_where(~flags(pc.equal(parents, ids)), parents)
    between = ids.filter(has_variants(ids, parents) & flags(parents.is_valid()))
    column.refuse(places_in(parents, between) >= 0, "is a variant itself, and a variant cannot have variants")
    return parents


def has_variants(ids: pa.ChunkedArray, parents: pa.ChunkedArray) -> Bools:
    return flags(pc.is_in(ids, parents.drop_null()))


def is_variant(items: pa.Table) -> Bools:
    return flags(items[PARENT].is_valid()) if PARENT in items.column_names else np.zeros(len(items), np.bool_)


def lacks_product(items: pa.Table) -> Bools:
    variants = is_variant(items)
    if not variants.any():
        return variants
    return variants & (places_in(items[PARENT], items["id"].filter(~variants)) < 0)


def products_alone(items: pa.Table) -> pa.Table:
    """What a model knows of a catalog."""
    return items.filter(~is_variant(items)).drop_columns(PARENT) if PARENT in items.column_names else items


def can_be_shown(items: pa.Table) -> Bools:
    """The products that are available and, if they have variants, have one that is."""
    available = flags(items["available"].fill_null(True))
    if PARENT not in items.column_names:
        return available
    ids, parents = items["id"], items[PARENT]
    in_stock = has_variants(ids, parents.filter(available)) | ~has_variants(ids, parents)
    return available & in_stock & ~is_variant(items)


def with_missing_products(items: pa.Table, stock: str | None) -> pa.Table:
    """Adds a row for each product that variants name and the table lacks, with the values that they share.

    The variants then inherit those values, so that a change to the product reaches them. What decides
    their stock stays with them, and the file is silent on whether the new products are available.
    """
    orphans = np.flatnonzero(lacks_product(items))
    if not len(orphans):
        return items
    parents = items[PARENT].take(orphans)
    firsts, groups = np.unique(places_in(parents, parents), return_inverse=True)
    made = {"id": parents.take(firsts)}
    for place, name in enumerate(items.column_names):
        if name not in ("id", "available", PARENT, stock, *DISCONTINUED_NAMES):
            values = items[name].take(orphans)
            shared = np.bincount(groups, ~_equal_to(values, firsts[groups])) == 0
            made[name] = only_where(shared, values.take(firsts))
            own = np.ones(len(items), np.bool_)
            own[orphans] = ~shared[groups]
            items = items.set_column(place, name, only_where(own, items[name]))
    return pa.concat_tables([items, pa.table(made)], promote_options="default")


def _equal_to(values: pa.ChunkedArray, others: Ints) -> Bools:
    if pa.types.is_list(values.type):
        values = pc.binary_join(values, "\0")
    return flags(pc.equal(values, values.take(others)))
