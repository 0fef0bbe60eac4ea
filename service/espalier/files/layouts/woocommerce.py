"""WooCommerce's product export. It translates its headers, but not the words in its cells."""

import html
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools, Ints
from espalier.catalog.schema import Kind
from espalier.files.availability import in_stock
from espalier.files.cells import as_text
from espalier.files.ids import as_ids, item_rows
from espalier.files.layouts.product_export import (
    ProductExport,
    Stock,
    from_pairs,
    is_yes,
    lists_from,
    named_stock,
    no_stock,
    price_paid,
    split_commas,
    status_columns,
    text_of,
    unescaped,
    unpublished,
    values_of,
    with_ancestors,
)
from espalier.files.sheet import Role, Sheet, SheetColumn, flags, matches, only_where, places_in, taken

# In English, German, French, Spanish, Italian, Dutch and Portuguese.
_ID = Role("--layout plain and --id-column", None, ("ID",))
_TYPE = ("Type", "Typ", "Tipo")
_SKU = ("SKU", "Artikelnummer", "UGS", "COD", "REF")
_NAME = ("Name", "Nom", "Nombre", "Nome", "Naam")
_PUBLISHED = ("Published", "Veröffentlicht", "Publié", "Publicado", "Pubblicato", "Gepubliceerd")
_IN_STOCK = (
    *("In stock?", "Vorrätig?", "En stock ?", "¿En inventario?", "¿Existencias?", "Op voorraad?"),
    *("Em estoque?", "Em stock?"),
)
_QUANTITY = ("Stock", "Lager", "Bestand", "Inventario", "Magazzino", "Voorraad", "Estoque")
_REGULAR = (
    *("Regular price", "Regulärer Preis", "Tarif régulier", "Precio normal", "Prezzo di listino"),
    *("Reguliere prijs", "Preço", "Preço normal"),
)
_SALE = (
    *("Sale price", "Angebotspreis", "Tarif promo", "Precio rebajado", "Prezzo in offerta", "Actieprijs"),
    "Preço promocional",
)
_SALE_STARTS = (
    *("Date sale price starts", "Datum, an dem Angebotspreis beginnt", "Date de début de promo"),
    *("Día en que empieza el precio rebajado", "Data di partenza del prezzo in saldo"),
    *("Startdatum actieprijs", "Data de preço promocional começa em"),
)
_SALE_ENDS = (
    *("Date sale price ends", "Datum, an dem Angebotspreis endet", "Date de fin de promo"),
    *("Día en que termina el precio rebajado", "Data in cui termina l'offerta"),
    *("Termine data del prezzo di vendita", "Einddatum actieprijs", "Data de preço promocional termina em"),
)
_CATEGORIES = (
    *("Categories", "Kategorien", "Catégories", "Categorías"),
    *("Categorie", "Categorieën", "Categorias"),
)
_TAGS = ("Tags", "Schlagwörter", "Étiquettes", "Etiquetas", "Tag", "Etichette")
_BRANDS = ("Brands", "Marken", "Marques", "Marcas", "Marchi", "Merken")
_PARENT = (
    *("Parent", "Übergeordnetes Produkt", "Superior", "Genitore", "Hoofd"),
    *("Ascendente", "Produto ascendente"),
)
_ATTRIBUTE = re.compile(r"(?=.*(?:att?ribut|eigenschap))(?!meta_)\D*(\d+)\D*")
_PRODUCT_TYPES = "simple|variable|grouped|external"
_TYPES = rf"(?:{_PRODUCT_TYPES}|variation)(?:, ?(?:downloadable|virtual))*"


def recognises(sheet: Sheet) -> bool:
    """By its headers or, in a language that we lack, by the types in the column after `ID`."""
    return _has_headers(sheet.headers) or _translated_types(sheet) is not None


def fewest_cells(headers: Sequence[str]) -> int:
    """An export leaves off the blank cells that end a row. Its status and stock are never blank."""
    if not _has_headers(headers):
        return len(headers)
    found = (Role("", None, names).find(headers) for names in (_PUBLISHED, _IN_STOCK))
    return max((headers.index(header) + 1 for header in found if header), default=len(headers))


def read_products(sheet: Sheet) -> ProductExport:
    sheet = sheet.having({header: unescaped(sheet.column(header), "[-+=@]") for header in sheet.headers})
    sheet = item_rows(sheet, _ID).sheet
    named = flags(text_of(_parent_column(sheet), sheet).is_valid()) & ~_is_type(sheet, _PRODUCT_TYPES)
    is_variation = named | _is_type(sheet, "variation")
    products = _products(sheet, is_variation)
    lost = is_variation & (products < 0)
    sheet = sheet.skip(lost, "of variations whose product is not in the file")
    key, products = sheet.required(_ID), np.where(products < 0, -1, np.cumsum(~lost)[products] - 1)[~lost]
    if not len(sheet.rows):
        raise sheet.error("it holds variations alone; export their products with them")
    ids, is_product = as_ids(key), products < 0
    varied = np.isin(np.arange(len(ids)), products)
    name, categories, tags, brands = (sheet.named(*names) for names in (_NAME, _CATEGORIES, _TAGS, _BRANDS))
    regular = sheet.named(*_REGULAR)
    price = price_paid(sheet, regular, *(sheet.named(*names) for names in (_SALE, _SALE_STARTS, _SALE_ENDS)))
    stock, status = named_stock(sheet) or _stock(sheet, products), status_columns(sheet, _PUBLISHED)
    options, option_columns = _options(sheet, is_product, varied)
    # Whatever they are called here, events are matched to `sku`, and the stock attribute holds numbers.
    sku = sheet.named(*_SKU)
    numbers = {stock.quantity.header: stock.quantity.cells} if stock.quantity else {}
    return ProductExport(
        key=sheet.having(numbers).required(_ID).holding(ids),
        parents=taken(ids, products),
        stock=stock,
        status=status,
        hidden={
            "not published": unpublished(sheet, status, is_product),
            "hidden from the catalog": _is_hidden(sheet) & is_product,
            "no variants": _is_type(sheet, "variable") & ~varied,
            "no price": _is_type(sheet, "simple|variation") & flags(price.is_null()) & (regular is not None),
        },
        common={
            "title": only_where(is_product, text_of(name, sheet)),
            "price": price,
            "brand": pc.coalesce(text_of(brands, sheet), options.pop("brand", text_of(None, sheet))),
            "categories": lists_from(
                text_of(categories, sheet), lambda cell: with_ancestors(split_commas(html.unescape(cell)))
            ),
            "tags": lists_from(text_of(tags, sheet)),
            **({"sku": text_of(sku, sheet)} if sku else {}),
        },
        options=options,
        spent=[key, name, sku, categories, tags, brands, _parent_column(sheet), *option_columns],
    )


def _has_headers(headers: Sequence[str]) -> bool:
    own = (_PUBLISHED, _IN_STOCK, _REGULAR, ("Visibility in catalog",), ("Attribute 1 name",))
    marks = [Role("", None, names).find(headers) is not None for names in own]
    typed = Role("", None, _TYPE).find(headers) is not None
    # A plain file may well have a type, `published` and `in_stock`, but not in WooCommerce's own spelling.
    spelled = any(header in names for names in own for header in headers if " " in header or "?" in header)
    return _ID.find(headers) is not None and sum(marks) + typed >= 3 and (spelled or sum(marks) > 2)


def _translated_types(sheet: Sheet) -> SheetColumn | None:
    if len(sheet.headers) < 3 or sheet.headers[0] != "ID" or not len(sheet.rows):
        return None
    column = sheet.column(sheet.headers[1])
    is_types = column.cells.type == pa.string() and matches(column.cells[:100], _TYPES).mean() > 0.5
    return column if is_types else None


def _is_type(sheet: Sheet, types: str) -> Bools:
    column = sheet.named(*_TYPE) or _translated_types(sheet)
    return matches(text_of(column, sheet), f"(?:{types})(?:[-,].*)?")


def _parent_column(sheet: Sheet) -> SheetColumn | None:
    role = Role("--parent-column", sheet.options.parent_column, _PARENT)
    return sheet.required(role) if _is_type(sheet, "variation").any() else sheet.optional(role)


def _products(sheet: Sheet, is_variation: Bools) -> Ints:
    """The row of each variation's product, which it names by SKU or as `id:31`. -1 for any other row."""
    named = only_where(is_variation, text_of(_parent_column(sheet), sheet))
    ids = pc.binary_join_element_wise("id:", as_text(sheet.required(_ID)), "")
    by_id, by_sku = (
        places_in(named, only_where(~is_variation, names))
        for names in (ids, text_of(sheet.named(*_SKU), sheet))
    )
    return np.where(by_id >= 0, by_id, by_sku)


def _is_hidden(sheet: Sheet) -> Bools:
    """WooCommerce itself recommends nothing that is hidden, or shown in search results alone."""
    column = sheet.named("Visibility in catalog")
    if column is None:
        texts = (sheet.column(header) for header in sheet.headers if sheet.cells[header].type == pa.string())
        column = next((each for each in texts if _is_visibility(each.cells[:100])), None)
    text = text_of(column, sheet)
    if column is not None:
        odd = flags(text.is_valid()) & ~matches(text, "visible|catalog|search|hidden")
        column.refuse(odd, "is not visible, catalog, search or hidden")
    return matches(text, "search|hidden")


def _is_visibility(cells: pa.ChunkedArray) -> bool:
    words = matches(cells, "visible|catalog|search|hidden")
    return bool(words.any() and (words | matches(cells, "")).all())


def _stock(sheet: Sheet, products: Ints) -> Stock:
    """`In stock?` is 1, 0 or `backorder`. `Stock` is blank if untracked, and `parent` if it is shared."""
    status, quantity = sheet.named(*_IN_STOCK), sheet.named(*_QUANTITY)
    if status is None:
        raise no_stock(sheet, f"no column is named {_IN_STOCK[0]}")
    shared = matches(text_of(quantity, sheet), "parent")
    quantity = quantity and quantity.holding(only_where(~shared, quantity.cells))
    some_left = pc.greater(values_of(quantity, sheet, Kind.NUMBER), 0)
    allowed = sheet.named("Backorders allowed?")
    notifies = matches(text_of(allowed, sheet), "notify")
    backorders = notifies | is_yes(allowed and allowed.holding(only_where(~notifies, allowed.cells)), sheet)
    backorders |= matches(text_of(status, sheet), "(?:on)?backorder")
    said = pc.coalesce(in_stock(status), some_left)
    status.refuse(
        flags(said.is_null()) & ~_is_type(sheet, "variable|grouped|external"),
        "does not say whether the item is in stock (see --available-column)",
    )
    buyable = flags(said.fill_null(True)) & (backorders | flags(some_left.fill_null(True)))
    buyable &= ~shared | buyable[products]
    return Stock(pa.chunked_array([buyable]), quantity, backorders, status)


def _options(
    sheet: Sheet, is_product: Bools, varied: Bools
) -> tuple[dict[str, pa.ChunkedArray], list[SheetColumn]]:
    """The attributes, and the columns that they came from. One that variations choose from is text."""
    names: dict[str, SheetColumn] = {}
    values: dict[str, SheetColumn] = {}
    spent = []
    for column in map(sheet.column, sheet.headers):
        if found := _ATTRIBUTE.fullmatch(column.name):
            spent.append(column)
            if re.search("name|nom|naam", column.name):
                names.setdefault(found[1], column)
            elif re.search("value|wert|valeur|valor|valuta|waarde", column.name):
                values.setdefault(found[1], column)
    pairs = [(text_of(column, sheet), text_of(values.get(number), sheet)) for number, column in names.items()]
    options = {}
    for name, text in from_pairs(sheet, pairs).items():
        lists = lists_from(text)
        several = flags(pc.greater(pc.list_value_length(lists), 1))
        if several.any() and name != "brand" and not flags(text.is_valid())[~is_product].any():
            options[name] = lists
        else:  # A product lists all that its variations may choose, which none of them should inherit.
            options[name] = only_where(~(several & varied), pc.binary_join(lists, ", "))
    return options, spent
