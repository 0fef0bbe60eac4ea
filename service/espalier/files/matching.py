"""Whether an item file names its items as the events, or a model, name them."""

import shlex
from pathlib import Path
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from espalier.catalog.schema import PARENT, shown
from espalier.errors import InvalidInput
from espalier.files.cells import as_text, is_textual
from espalier.files.events import EventFile
from espalier.files.ids import id_role
from espalier.files.items import ItemFile
from espalier.files.layouts.detect import PLAIN, item_layout, read_item_sheet
from espalier.files.options import FileOptions
from espalier.files.sheet import SheetColumn, flags, letters, only_where, places_in, taken
from espalier.files.variants import is_variant

Ids: TypeAlias = pa.Array | pa.ChunkedArray

HARDLY_ANY = 0.1  # So small a share of matches is what two unrelated numberings give.
SKU_NAMES = ("sku", "variant_sku")  # The attributes in which a shop's layout leaves its SKUs.

_CLEAR_LEAD = 0.1


def share_listed(ids: Ids, listed: Ids) -> float:
    found = pc.is_in(ids.cast(pa.large_string()), listed.cast(pa.large_string()))
    return float(pc.mean(found).as_py() or 0)


def catalog_ids(file: EventFile, named: pa.ChunkedArray, items: pa.Table) -> pa.ChunkedArray:
    """The IDs in a shop's catalog of items that `file` has `named` by ID, by SKU or, in orders, by title.

    What names no item, or more than one product, stays as it is.
    """
    ids, products = items["id"], product_ids(items["id"], items)
    distinct = pa.chunked_array([named.unique()])
    found = [taken(ids, places_in(distinct, ids))]
    for name in SKU_NAMES:
        if name in items.column_names:
            skus = items[name].cast(pa.string())
            # IDs and SKUs may both be numbers. Then the file names its items as most of its rows do.
            lead = share_listed(named, skus) - share_listed(named, ids)
            first = lead > 0 or (lead == 0 and "sku" in letters(file.chosen["item"] or ""))
            found.insert(0 if first else len(found), _product_with(distinct, skus, products))
    if file.layout == "shopify" and "title" in items.column_names:
        titles = items["title"].cast(pa.string())
        without_options = pc.replace_substring_regex(distinct, "^(.*) - .*$", r"\1")
        found += [_product_with(each, titles, products) for each in (distinct, without_options)]
    return pc.coalesce(*found, distinct).take(places_in(named, distinct))


def product_ids(named: pa.ChunkedArray, items: pa.Table) -> pa.ChunkedArray:
    """With each variant's ID replaced by its product's."""
    if PARENT not in items.column_names:
        return named
    return pc.coalesce(taken(items[PARENT], places_in(named, items["id"])), named)


def with_products(file: EventFile, events: pa.Table, items: ItemFile) -> pa.Table:
    """These events of `file`, each with the product that it counts for."""
    named = events["item"] if items.layout == PLAIN else catalog_ids(file, events["item"], items.table)
    return events.set_column(1, "item", product_ids(named, items.table))


def matching_id_column(path: Path, options: FileOptions, ids: Ids) -> str | None:
    """The header of the column that holds clearly more of `ids` than the item file's ID column does."""
    if not path.is_file():  # A pipe cannot be read again.
        return None
    sheet = read_item_sheet(path, options)
    if item_layout(sheet) != PLAIN:  # --id-column would make it plain, and bring out what the shop hides.
        return None
    current = share_listed(ids, as_text(sheet.required(id_role(options))))
    shares = {header: share_listed(ids, _as_keys(sheet.column(header))) for header in sheet.headers}
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] > min(2 * current, current + _CLEAR_LEAD) else None


def check_items_match(items: ItemFile, named: Ids, *, partial: bool = False) -> None:
    """Refuse an item file whose IDs are not those that events have `named`.

    A `partial` file may list only items that have no events yet.
    """
    path, options, listed = items.sheet.path, items.sheet.options, items.table["id"]
    share = share_listed(named, listed)
    if share >= 1 - _CLEAR_LEAD:
        return
    problem = f"{path}: its IDs, such as {shown(listed[0].as_py())}, match {share:.0%} of the events"
    overruled = options.id_column is not None and share >= HARDLY_ANY
    if not overruled and (header := matching_id_column(path, options, named)) is not None:
        raise InvalidInput(
            f"{problem}, and column {shown(header)} matches more; pass --id-column {shlex.quote(header)}, "
            "here and wherever you serve or push this file"
        )
    if share < HARDLY_ANY and not partial:
        unlisted = named.filter(pc.invert(pc.is_in(named, listed)))
        flag = {PLAIN: "--id-column and ", "merchant": "--parent-column and "}.get(items.layout, "")
        raise InvalidInput(
            f"{problem}, which name the likes of {shown(unlisted[0].as_py())}; name the columns that agree "
            f"with {flag}--item-column, or leave out --items"
        )


def check_model_matches(path: Path, options: FileOptions, listed: Ids, known: Ids) -> None:
    """Refuse an item file in which another column has the IDs that a model knows.

    The model would take every item for a new one, and place it by its content alone.
    """
    if options.id_column is not None or share_listed(known, listed) >= 1 - _CLEAR_LEAD:
        return
    if (header := matching_id_column(path, options, known)) is not None:
        flag = f"--id-column {shlex.quote(header)}"
        raise InvalidInput(f"{path}: the model knows the items by column {shown(header)}; pass {flag}")


def check_model_knows_products(path: Path, options: FileOptions, items: pa.Table, known: Ids) -> None:
    """Refuse a catalog if the model knows its variants, SKUs or groups in place of its products."""
    variants = is_variant(items)
    current = share_listed(known, items["id"].filter(~variants))
    others = {"their variants": items["id"].filter(variants)}
    if options.id_column is None:
        others |= {name: items[name] for name in (*SKU_NAMES, "item_group_id") if name in items.column_names}
    for name, ids in others.items():
        if share_listed(known, ids) > current + _CLEAR_LEAD:
            raise InvalidInput(
                f"{path}: the model knows the items by {name}; read the file with the --parent-column and "
                "--layout of its training, or train it again with this file as --items"
            )


def _product_with(
    values: pa.ChunkedArray, keys: pa.ChunkedArray, products: pa.ChunkedArray
) -> pa.ChunkedArray:
    """The product whose rows have each value among their `keys`, if there is just one."""
    shared = keys.filter(flags(pc.not_equal(products, taken(products, places_in(keys, keys)))))
    return only_where(places_in(values, shared) < 0, taken(products, places_in(values, keys)))


def _as_keys(column: SheetColumn) -> pa.ChunkedArray:
    """A column's cells if they could be IDs. One that mostly repeats itself matches only by chance."""
    if is_textual(column.cells):
        text = as_text(column)
        text = text.filter(pc.not_equal(text, ""))
        if 2 * pc.count_distinct(text).as_py() > len(text):
            return text
    return pa.chunked_array([], pa.string())
