"""Shops' product exports: what can be recommended, and under which names and values."""

import csv
import io

import openpyxl
import pytest

from espalier.catalog.apply import apply_changes
from espalier.catalog.changes import parse_changes
from espalier.catalog.schema import Schema
from espalier.catalog.table import Catalog
from espalier.errors import InvalidInput
from espalier.feed.push import Push
from espalier.files import FileOptions, read_changes, read_items, write_items
from espalier.files.items import read_item_file
from espalier.files.variants import can_be_shown

SHOPIFY = """\
Handle,Title,Vendor,Product Category,Type,Tags,Published,Option1 Name,Option1 Value,Option2 Name,\
Option2 Value,Variant SKU,Variant Inventory Tracker,Variant Inventory Qty,Variant Inventory Policy,\
Variant Price,Image Src,Status
boot,Boot,Fell,Wear > Shoes,Hiking,"leather, wet",true,Size,41,Colour,Tan,\
'0041,shopify,0,deny,90.50,1.jpg,active
boot,,,,,,,,42,,Tan,,shopify,2,deny,95,2.jpg,
boot,,,,,,,,,,,,,,,,3.jpg,
map,Map,Fell,,,,true,Title,Default Title,,,M1,shopify,-1,deny,8,,active
rope,Rope,Fell,,,,true,Title,Default Title,,,R1,shopify,4,deny,30,,draft
pole,Pole,Fell,,,,false,Title,Default Title,,,P1,shopify,4,deny,30,,active
axe,Axe,Fell,,,,true,Title,Default Title,,,A1,shopify,4,deny,30,,unlisted
"""
UNTRACKED = "guide,Guide,Fell,,,,true,Title,Default Title,,,G1,,0,deny,5,,active\n"
BACK_ORDER = "tent,Tent,Fell,,,,true,Title,Default Title,,,T1,shopify,0,continue,200,,active\n"
WOOCOMMERCE = """\
ID,Type,SKU,Name,Published,Visibility in catalog,Date sale price ends,In stock?,Stock,Sale price,\
Regular price,Categories,Parent,Attribute 1 name,Attribute 1 value(s),Meta: note
1,variable,boot,Boot,1,visible,,1,,,,"Wear > Shoes, Hills\\, high",,Size,"S, M",x
2,variation,boot-s,Boot - S,1,visible,,0,0,,90,,boot,Size,S,
3,variation,,Boot - M,1,visible,2999-01-01,1,parent,70.5,90,,id:1,Size,M,
4,simple,map,Map,1,catalog,2001-01-01,backorder,'-3,5,8,,,,,
5,simple,rope,Rope,'-1,visible,,1,,,30,,,,,
6,simple,pole,Pole,2,visible,,1,,,30,,,,,
7,"simple, virtual",axe,Axe,1,search,,1,,,30,,,,,
8,simple,peg,Peg,1,visible,,1,,,,,,,,
9,variable,hat,Hat,1,visible,,1,,,,,,,,
10,variation,sock-s,Sock - S,1,visible,,1,,,4,,sock,Size,S,
"""
MAGENTO = """\
sku,store_view_code,product_type,categories,name,product_online,visibility,price,special_price,\
additional_attributes,qty,is_in_stock,allow_backorders,manage_stock,use_config_manage_stock,\
configurable_variations
B-S,,simple,,Boot-S,1,Not Visible Individually,90,,"size=S,fit=Wide, deep",0,1,0,1,1,
B-M,,simple,,Boot-M,1,Not Visible Individually,90,70.5,"size=M,fit=Slim",3,1,0,1,1,
B,,configurable,"Shop/Wear/Shoes,Shop/New",Boot,1,"Catalog, Search",90,,manufacturer=Fell,0,1,0,1,1,\
"sku=B-S,size=S|sku=B-M,size=M"
B,de,configurable,,Stiefel,,,,,,,,,,,
OFF,,simple,,Rope,2,"Catalog, Search",30,,,5,1,0,1,1,
PART,,simple,,Lace,1,Not Visible Individually,1,,,5,1,0,1,1,
LATE,,simple,,Tent,1,Catalog,200,,,0,1,1,1,1,
FREE,,virtual,,Guide,1,Catalog,5,,,0,0,0,0,0,
GONE,,simple,,Map,1,Catalog,8,,,7,0,0,1,1,
"""
MERCHANT = """\
id,title,link,price,sale price,availability,item_group_id,size,brand,product_type
b1,Boot,/boot,90.00 EUR,,out of stock,boot,41,Fell,Wear > Shoes
b2,Boot,/boot,90.00 EUR,70.50 EUR,in_stock,boot,42,Fell,Wear > Shoes
t1,Tent,/tent,200.00 EUR,,preorder,,,Fell,Camp
"""
EXPORTS = {"shopify": SHOPIFY, "woocommerce": WOOCOMMERCE, "magento": MAGENTO, "merchant": MERCHANT}


def by_id(table):
    return {item["id"]: item for item in table.to_pylist()}


def shown(table):
    return set(table["id"].filter(can_be_shown(table)).to_pylist())


def without(text, *headers):
    rows = list(csv.reader(io.StringIO(text)))
    return written(
        [[cell for name, cell in zip(rows[0], row, strict=True) if name not in headers] for row in rows]
    )


def written(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def test_shopify(save):
    table = read_items(save(SHOPIFY + UNTRACKED + BACK_ORDER))
    items = by_id(table)
    assert shown(table) == {"boot", "guide", "tent"}
    assert [id for id, item in items.items() if item["_parent"] == "boot"] == ["0041", "boot/42/Tan"]
    assert items["boot"].items() >= {"title": "Boot", "brand": "Fell", "tags": ["leather", "wet"]}.items()
    assert items["boot"]["categories"] == ["Wear", "Wear > Shoes", "Shoes", "Hiking"]
    own = {"available": True, "size": "42", "colour": "Tan", "price": 95, "variant_inventory_qty": 2}
    assert items["boot/42/Tan"].items() >= (own | dict.fromkeys(["title", "tags", "image_src"])).items()
    assert (items["map"]["available"], items["M1"]["available"]) == (True, False)
    assert (items["rope"]["available"], items["R1"]["available"]) == (False, True)
    assert items["boot"]["variant_inventory_qty"] is None


def test_shopify_with_its_newer_headers_sorted_rows_and_shared_skus(save):
    text = """\
Title,URL handle,Published on online store,Status,SKU,Option1 name,Option1 value,Price,Inventory tracker,\
Inventory quantity,Continue selling when out of stock
,cap,,,C,,L,9,shopify,1,DENY
Mug,mug,TRUE,Active,mug,Title,Default Title,4,shopify,0,DENY
Cap,cap,TRUE,Active,C,Type,S,9,shopify,0,DENY
,cap,,,C,,L,9,shopify,1,DENY
,Total,,,,,,31,,2,
"""
    table = read_items(save(text))
    assert set(by_id(table)) == {"cap", "mug", "cap/L", "cap/S", "mug/Default Title"}
    assert (shown(table), by_id(table)["cap"]["title"], by_id(table)["cap/L"]["type"]) == (
        {"cap"},
        "Cap",
        "L",
    )


def test_woocommerce(save):
    file = read_item_file(save(WOOCOMMERCE))
    items = by_id(file.table)
    assert shown(file.table) == {"1", "4"}
    assert [(items[id]["_parent"], items[id]["size"], items[id]["price"]) for id in "1234"] == [
        (None, None, None),
        ("1", "S", 90),
        ("1", "M", 70.5),
        (None, None, 8),
    ]
    assert items["1"]["categories"] == ["Wear", "Wear > Shoes", "Shoes", "Hills, high"]
    assert (items["3"]["title"], items["3"]["categories"], items["4"]["categories"]) == (None, None, [])
    assert file.sheet.skipped == {"of variations whose product is not in the file": 1}


def test_woocommerce_leaves_off_blank_cells_but_a_cut_file_is_refused(save):
    text = "ID,Type,Name,Published,In stock?,Regular price,Tags\n1,simple,Map,1,1,8\n2,simple,Peg,1,0,12\n"
    assert shown(read_items(save(text))) == {"1"}
    for cut in (text[:-2], text + "3,simple,Axe,1\n"):
        with pytest.raises(InvalidInput, match="cut short"):
            read_items(save(cut))


def test_woocommerce_in_other_languages(save):
    rows = "1,simple,A,1,visible,1\n2,simple,B,1,visible,0\n3,simple,C,'-1,visible,1\n4,simple,D,1,hidden,1\n"
    assert shown(read_items(save("ID,Type,Nom,Publié,Visibilité,En stock ?\n" + rows))) == {"1"}
    path = save("ID,Tyyppi,Nimi,Julkaistu,Näkyvyys,Varastossa?\n" + rows)
    with pytest.raises(InvalidInput, match="--available-column"):
        read_items(path)
    with pytest.raises(InvalidInput, match="--status-column"):
        read_items(path, FileOptions(available_column="Varastossa?"))
    assert shown(
        read_items(path, FileOptions(available_column="Varastossa?", status_column="Julkaistu"))
    ) == {"1"}


def test_magento(save):
    table = read_items(save(MAGENTO))
    items = by_id(table)
    assert shown(table) == {"B", "LATE", "FREE"}
    assert (
        items["B-S"].items() >= {"available": False, "size": "S", "fit": "Wide, deep", "title": None}.items()
    )
    assert (
        items["B-M"].items()
        >= {"_parent": "B", "available": True, "price": 70.5, "regular_price": 90}.items()
    )
    assert items["B"].items() >= {"title": "Boot", "brand": "Fell", "qty": None}.items()
    assert {"Shop/Wear", "Shop/Wear/Shoes", "Wear", "Shop/New"} < set(items["B"]["categories"])


def test_merchant_offers_are_products_until_they_are_grouped(save):
    path = save(MERCHANT)
    assert shown(read_items(path)) == {"b2", "t1"}
    table = read_items(path, FileOptions(parent_column="item_group_id"))
    items = by_id(table)
    assert shown(table) == {"boot", "t1"}
    assert items["boot"].items() >= {"title": "Boot", "brand": "Fell", "size": None, "price": None}.items()
    assert items["b2"].items() >= {"_parent": "boot", "title": None, "size": "42", "price": 70.5}.items()


def test_a_group_named_after_a_sold_out_offer_is_not_sold_out(save):
    table = read_items(save(MERCHANT.replace(",boot,", ",b1,")), FileOptions(parent_column="item_group_id"))
    assert (shown(table), by_id(table)["b1/b1"]["available"]) == ({"b1", "t1"}, False)


@pytest.mark.parametrize(
    "frame",
    [
        "<rss {ns}><channel><title>Fell</title><item>{}</item><item>{}</item></channel></rss>",
        '<feed xmlns="http://www.w3.org/2005/Atom" {ns}><entry><id>x</id>{}</entry><entry>{}</entry></feed>',
    ],
)
def test_merchant_xml(save, frame):
    offer = (
        "<g:id>{}</g:id><title> A &amp; B </title><g:price>9 EUR</g:price><g:availability>{}</g:availability>"
    )
    types = "<g:product_type>Wear &gt; Hats</g:product_type><g:product_type>Sale</g:product_type>"
    offers = offer.format("a", "in stock") + types, offer.format("b", "out_of_stock")
    table = read_items(save(frame.format(*offers, ns='xmlns:g="http://base.google.com/ns/1.0"')))
    values = {"title": "A & B", "price": 9, "categories": ["Wear", "Wear > Hats", "Hats", "Sale"]}
    assert (shown(table), by_id(table)["a"].items() >= values.items()) == ({"a"}, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (without(SHOPIFY, "Variant Inventory Qty"), "several locations.*--available-column"),
        (without(SHOPIFY, "Status", "Published"), "--status-column"),
        (SHOPIFY.replace("draft", "Entwurf"), "row 6.*'Entwurf'.*--status-column"),
        (SHOPIFY.replace("2,deny", "2,maybe"), "row 3.*'maybe'"),
        (without(WOOCOMMERCE, "In stock?"), "--available-column"),
        (without(WOOCOMMERCE, "Published"), "--status-column"),
        (without(WOOCOMMERCE, "Parent"), "--parent-column"),
        (WOOCOMMERCE.replace("Peg,1", "Peg,"), "row 9.*--status-column"),
        (without(MAGENTO, "qty", "is_in_stock"), "--available-column"),
        (without(MAGENTO, "product_online"), "--status-column"),
        (MAGENTO.replace("Tent,1,Catalog", "Tent,1,Katalog"), "'Katalog' is not one of"),
        (MERCHANT.replace("preorder", ""), "row 4.*--available-column"),
    ],
)
def test_an_export_whose_stock_or_status_is_unknown_is_refused(save, text, message):
    with pytest.raises(InvalidInput, match=message):
        read_items(save(text))


def test_a_file_that_is_said_to_give_no_stock_is_silent_on_it(save):
    path, options = save(without(SHOPIFY, "Variant Inventory Qty")), FileOptions(available_column="none")
    assert shown(read_items(path, options)) == {"boot", "map"}
    assert by_id(read_items(path, options, silence=None))["M1"]["available"] is None


@pytest.mark.parametrize(
    ("text", "never_out", "never_in"),
    [
        (SHOPIFY + UNTRACKED + BACK_ORDER, {"G1", "T1"}, set()),
        (MAGENTO, {"LATE", "FREE"}, {"OFF", "PART", "GONE"}),
        (WOOCOMMERCE, {"4"}, {"5", "6", "7", "8", "9"}),
    ],
    ids=["shopify", "magento", "woocommerce"],
)
@pytest.mark.parametrize("by_file", [False, True])
def test_a_quantity_sets_availability_where_the_shop_would(save, text, never_out, never_in, by_file):
    table = read_items(save(text))
    catalog = Catalog.from_arrow(table)
    stock, ids = catalog.schema.stock, table["id"].to_pylist()
    products = set(table["_parent"].drop_null().to_pylist())
    published = {id for id, on in zip(ids, catalog.available, strict=False) if on and id in products}
    for quantity, expected in ((0, never_out), (9, set(ids) - products - never_in)):
        records = [{"id": id, stock: quantity} for id in ids]
        if by_file:
            rows = "".join(f"{id},{quantity}\n" for id in ids)
            changes = read_changes(save(f"id,{stock}\n{rows}"), schema=catalog.schema)
            records = list(Push(*changes, catalog.schema).records())
        apply_changes(catalog, parse_changes(records, catalog.schema, 1), 1, "map")
        assert {id for id, on in zip(ids, catalog.available, strict=False) if on} == expected | published


def test_an_export_of_some_products_is_a_file_of_changes(save):
    schema = Schema.of(read_items(save(SHOPIFY + UNTRACKED)))
    table, named = read_changes(save(SHOPIFY[: SHOPIFY.index("map")]), schema=schema)
    assert Schema.of(table).stock is None
    assert [named[name].tolist() for name in ("available", "title", "_parent")] == [
        [True, True, True],
        [True, False, False],
        [False, True, True],
    ]


def test_magento_hides_what_its_only_view_or_no_website_shows(save):
    text = (
        "sku,store_view_code,product_websites,product_online,visibility,is_in_stock\n"
        "on,,base,1,Catalog,1\noff,,base,1,Catalog,1\nunlisted,,base,1,Catalog,1\nnowhere,,,1,Catalog,1\n"
        "off,default,,2,,\nunlisted,default,,,Search,\n"
    )
    assert shown(read_items(save(text))) == {"on"}
    assert shown(read_items(save(text + "on,de,,,,\n"))) == {"on", "off", "unlisted"}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        (
            "sku,product_type,product_online,is_in_stock,price,special_price\nkit,bundle,1,1,200,90\n",
            {"price": 180},
        ),
        (
            "ID,Typ,Veröffentlicht,Vorrätig?,Angebotspreis,Regulärer Preis,"
            '"Datum, an dem Angebotspreis endet",'
            "Kategorien\n1,simple,1,1,5,10,2020-01-01,Haus &amp; Hof\n",
            {"price": 10, "categories": ["Haus & Hof"]},
        ),
        (
            'id,title,link,price,availability,product_type\nt,Tea,/t,3,in_stock,"""Food, Drink"",Gifts"\n',
            {"categories": ["Food, Drink", "Gifts"]},
        ),
    ],
    ids=["a bundle's percentage", "a sale that has ended, in German", "a quoted category"],
)
def test_values_mean_what_their_shop_means(save, text, values):
    assert read_items(save(text)).to_pylist()[0].items() >= values.items()


def test_flags_choose_the_layout(save):
    path = save(WOOCOMMERCE)
    for options in (FileOptions(layout="plain"), FileOptions(id_column="ID")):
        assert "name" in read_items(save(without(WOOCOMMERCE, "Stock")), options).column_names
    assert read_item_file(path, FileOptions(layout="ga4")).layout == "woocommerce"
    with pytest.raises(InvalidInput, match="cannot go with --id-column"):
        read_items(path, FileOptions(layout="woocommerce", id_column="SKU"))


@pytest.mark.parametrize(
    "text", ["id,type,published,in_stock\n1,a,1,1\n", "id,title,price,availability\n1,a,2,in stock\n"]
)
def test_a_plain_file_with_a_shops_words_stays_plain(save, text):
    assert read_item_file(save(text)).layout == "plain"


@pytest.mark.parametrize("layout", EXPORTS)
def test_an_export_reads_alike_after_a_spreadsheet_saves_it(save, tmp_path, layout):
    expected, rows = read_item_file(save(EXPORTS[layout])), list(csv.reader(io.StringIO(EXPORTS[layout])))
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append([float(cell) if cell.replace(".", "").isdigit() else cell or None for cell in row])
    book.save(tmp_path / "saved.xlsx")
    semicolons = "\ufeff" + written(rows, delimiter=";").replace("70.5", "70,5").replace("90.", "90,")
    assert expected.layout == layout
    for path in (tmp_path / "saved.xlsx", save(semicolons.replace("200.00", "200,00"))):
        assert read_items(path, silence=None).equals(expected.table, check_metadata=True)


@pytest.mark.parametrize("layout", EXPORTS)
@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_our_export_of_a_shops_catalog_is_plain(save, tmp_path, layout, ending):
    table = read_items(save(EXPORTS[layout]))
    write_items(table, path := tmp_path / f"out.{ending}")
    assert read_items(path, schema=Schema.of(table)).equals(table, check_metadata=True)
