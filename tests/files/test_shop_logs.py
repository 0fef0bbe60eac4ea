"""Shops' event logs, and how `check` and `train` match them to a catalog."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from espalier.cli.main import build_app
from espalier.cli.train import read_log
from espalier.errors import InvalidInput
from espalier.files import FileOptions, read_events, read_items

PRODUCTS = """\
Handle,Title,Option1 Name,Option1 Value,Variant SKU,Variant Inventory Qty,Variant Price,Status
boot,Boot,Size,S,B-S,0,90,active
boot,,,M,B-M,1,90,
cap,Cap - wool,Size,S,,0,9,active
rope,Rope,Title,Default Title,R,5,30,draft
"""
ORDERS = """\
Name,Email,Financial Status,Created at,Lineitem quantity,Lineitem name,Lineitem price,\
Lineitem sku,Cancelled at
#4,ann@shop.test,paid,2024-05-04 10:00:00 +0200,1,Boot - M,95.00,B-M,
#4,,,,1,Cap - wool - S,9.00,,
#3,bo@shop.test,paid,2024-05-03 10:00:00 +0200,1,Rope,30.00,R,2024-05-03 11:00:00 +0200
#3,bo@shop.test,,2024-05-03 10:00:00 +0200,1,Boot - S,90.00,B-S,
#2,bo@shop.test,voided,2024-05-02 10:00:00 +0200,1,Rope,30.00,R,
#1,ann@shop.test,paid,2024-05-01 10:00:00 +0200,1,Old boot - M,90.00,B-M,
#1,ann@shop.test,,2024-05-01 10:00:00 +0200,1,Gift wrap,2.00,WRAP,
"""
SECOND = 1_714_557_600_000_000


def ga4(name, seconds, items, browser="1.1", user=None):
    moment = {"event_date": "20240501", "event_timestamp": SECOND + seconds * 10**6}
    items = [{"item_id": item, "item_name": item.upper(), "quantity": None} for item in items]
    return {**moment, "event_name": name, "user_id": user, "user_pseudo_id": browser, "items": items}


GA4 = [
    ga4("view_item", 1, "a"),
    ga4("view_item_list", 2, "xyz"),
    ga4("login", 3, "", user="ann"),
    ga4("purchase", 5, "bc"),
    ga4("refund", 6, "c"),
    ga4("add_to_cart", 7, "d", "2.2"),
    ga4("view_item", 8, "e", "2.2", "bo"),
    ga4("view_item", 9, "f", "2.2", "cy"),
]


def check(*arguments):
    result = CliRunner().invoke(build_app(["check"]), ["check", *map(str, arguments)], catch_exceptions=False)
    return result.stdout


def test_check_counts_what_it_understood(save):
    flags = ["--items", save(PRODUCTS, "products.csv"), "--events", save(ORDERS)]
    report = json.loads(check(*flags, "--json"))
    assert report["items"].pop("attributes").items() >= {"size": "text", "price": "number"}.items()
    assert report == {
        "items": {"layout": "shopify", "products": 3, "variants": 4, "available": 1},
        "events": {
            "layout": "shopify",
            "rows": 4,
            "users": 1,
            "items": 3,
            "types": {"purchase": 4},
            "skipped": {"of returns or cancellations": 3},
            "matched": 0.75,
        },
    }
    table = check(*flags)
    assert "not published: 1; nothing in stock: 1" in table
    assert "user: Email; item: Lineitem sku" in table


def test_check_counts_the_types_that_training_leaves_out(save):
    path = save(
        "user,item,kind,qty\nu,a,view_item,0\nu,a,2,1\nu,a,remove_from_cart,1\nu,b,back,-1\nu,b,dislike,\n"
    )
    flags = ["--events", path, "--type-column", "kind", "--event-types", "2=cart,back=return", "--json"]
    report = json.loads(check(*flags))
    assert (report["items"], report["events"]["matched"]) == (None, None)
    assert report["events"]["types"] == dict.fromkeys(
        ["view", "cart", "remove_from_cart", "return", "dislike"], 1
    )
    options = FileOptions(type_column="kind", event_types={"2": "cart", "back": "return"})
    assert read_events(path, options)["type"].to_pylist() == ["view", "cart"]


def test_training_sees_products_alone(save):
    log, catalog = read_log(save(ORDERS), save(PRODUCTS, "products.csv"), FileOptions())
    assert log["item"].to_pylist() == ["WRAP", "boot", "cap", "boot"]
    assert (catalog["id"].to_pylist(), "_parent" in catalog.column_names) == (["boot", "cap", "rope"], False)


@pytest.mark.parametrize(("header", "named"), [("sku", ["2", "7", "30"]), ("product_id", ["1", "2", "3"])])
def test_woocommerce_items_are_named_by_id_or_by_sku(save, header, named):
    rows = ["1,simple,2,1,1,", "2,variable,7,1,1,", "3,variation,30,1,1,7"]
    items = save("\n".join(["ID,Type,SKU,Published,In stock?,Parent", *rows]), "products.csv")
    log, _ = read_log(save(f"user,{header}\n" + "".join(f"u,{id}\n" for id in named)), items, FileOptions())
    assert log["item"].to_pylist() == ["1", "2", "2"]


def test_a_shops_export_is_never_sent_to_id_column(save):
    with pytest.raises(InvalidInput, match="agree with --item-column"):
        read_log(save("user,item\nu,Boot\nu,Rope\n"), save(PRODUCTS, "products.csv"), FileOptions())


def test_with_no_item_file_the_log_describes_its_items(save):
    _, catalog = read_log(save(ORDERS), None, FileOptions())
    assert {"id": "B-M", "title": "Boot - M", "price": 95} in catalog.to_pylist()
    _, catalog = read_log(save(ORDERS), None, FileOptions(), known=["B-M", "Cap - wool - S"])
    assert catalog["id"].to_pylist() == ["WRAP"]
    assert read_log(save("user,item\nu,a\n"), None, FileOptions())[1] is None


@pytest.mark.parametrize("form", ["jsonl", "parquet", "flat"])
def test_ga4(save, tmp_path, form):
    rows = GA4
    if form == "flat":
        rows = [{**row, **item} for row in GA4 for item in row["items"] or [{}]]
        rows = [{name: value for name, value in row.items() if name != "items"} for row in rows]
    path = save("".join(json.dumps(row) + "\n" for row in rows))
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    events = read_events(path)
    assert [(row["user"], row["item"], row["type"], row["time"].second) for row in events.to_pylist()] == [
        ("ann", "a", "view", 1),
        ("ann", "b", "purchase", 5),
        ("ann", "c", "purchase", 5),
        ("2.2", "d", "cart", 7),
        ("bo", "e", "view", 8),
        ("cy", "f", "view", 9),
    ]
    assert read_log(path, None, FileOptions())[1]["title"].to_pylist() == list("ABCDEF")


def test_ga4_as_bigquery_saves_it_to_csv(save):
    items = '"{""items"": [{""item_id"": ""a""}]}"'
    path = save(f"event_timestamp,event_name,user_pseudo_id,items\n1714557601000000,view_item,1.1,{items}\n")
    assert read_events(path)["item"].to_pylist() == ["a"]


def test_a_shopify_customer_may_have_only_a_phone_and_a_test_order_is_none(save):
    path = save(
        "Name,Email,Phone,Payment Method,Lineitem sku\n#1,,+15550001234,Card,A\n#2,,15550001234,Card,B\n"
        "#3,,1.555E+10,Card,C\n#4,a@shop.test,,(for testing) Bogus Gateway,D\n"
        "#5,b@shop.test,+15550009,Card,E\n"
    )
    events = [(event["user"], event["item"]) for event in read_events(path).to_pylist()]
    assert events == [("+15550001234", "A"), ("+15550001234", "B"), ("b@shop.test", "E")]


def test_a_list_of_items_is_never_an_id(save):
    path = save("".join(json.dumps(row) + "\n" for row in GA4))
    assert read_events(path, FileOptions(item_column="items")).equals(read_events(path))
    with pytest.raises(InvalidInput, match="is a list"):
        read_events(path, FileOptions(layout="plain", item_column="items"))


@pytest.mark.parametrize(
    ("events", "items"),
    [
        ("userId,movieId,rating,timestamp\n1,5,4.0,964982703\n", "movieId,title,genres\n5,Up,A|B\n"),
        (
            "user_id:token\titem_id:token\ttimestamp:float\n1\t5\t964982703\n",
            "item_id:token\ttitle:token_seq\tgenres:token_seq\n5\tUp\tA|B\n",
        ),
    ],
)
def test_research_data_sets_need_no_flags(save, events, items):
    (event,) = read_events(save(events)).to_pylist()
    assert (event["user"], event["item"], event["time"].year) == ("1", "5", 2000)
    assert read_items(save(items)).to_pylist() == [
        {"id": "5", "available": True, "title": "Up", "genres": ["A", "B"]}
    ]
