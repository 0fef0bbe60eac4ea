"""What an event file gives beyond a user and an item: types, amounts, orders and guests."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from espalier.cli.train import read_log
from espalier.errors import InvalidInput
from espalier.files import FileOptions, read_events
from espalier.files.events import read_event_file
from espalier.training.events import EventLog
from tests.files.test_shop_logs import check, ga4

INVOICES = """\
InvoiceNo,StockCode,Description,Quantity,InvoiceDate,Line total,CustomerID
1,A,Jug,2,2024-03-01 10:00:58,5.00,ann
1,B,Mug,1,2024-03-01 10:01:03,1.50,ann
2,A,Jug,1,2024-03-02 09:00:00,2.50,
2,C,Tray,1,2024-03-02 09:00:07,9.00,guest
C3,A,Jug,-1,2024-03-03 12:00:00,-2.50,ann
C4,A,Jug,-1,2024-03-03 13:00:00,-2.50,
,D,Bowl,1,2024-03-04 08:00:00,4.00,
5,D,Bowl,0,2024-03-05 08:00:00,0,ann
1,C,Tray,1,2024-03-06 10:00:00,9.00,ann
"""


def columns(path, *names, **options):
    events = read_event_file(path, FileOptions(**options)).events
    return [tuple(row.values()) for row in events.select(names).to_pylist()]


def test_invoices_give_orders_guests_returns_and_amounts(save):
    path = save(INVOICES)
    assert columns(path, "user", "item", "type", "value", "quantity", "order") == [
        ("ann", "A", None, 5, 2, "1"),
        ("ann", "B", None, 1.5, 1, "1"),
        (None, "A", None, 2.5, 1, "2"),
        (None, "C", None, 9, 1, "2"),
        ("ann", "A", "return", -2.5, 1, "C3"),
        ("ann", "C", None, 9, 1, "1"),
    ]
    times = [f"{time:%d %H:%M:%S}" for (time,) in columns(path, "time")]
    assert times == [*["01 10:00:58"] * 2, *["02 09:00:00"] * 2, "03 12:00:00", "06 10:00:00"]
    events = EventLog.of(*read_log(path, None, FileOptions()))
    assert (events.firsts.tolist(), events.orders.tolist()) == ([0, 0, 0, 3, 3], [0, 0, 2, 3, 3])


def test_read_events_gives_users_choices_alone(save):
    events = read_events(save(INVOICES))
    assert (events.column_names, events["item"].to_pylist()) == (["user", "item", "time"], list("ABC"))


def test_check_counts_returns_and_guests(save):
    report = json.loads(check("--events", save(INVOICES), "--json"))["events"]
    assert (report["rows"], report["users"], report["types"]) == (6, 1, {"return": 1})
    assert report["skipped"] == {"with a quantity of 0 or less": 1, "with no user": 2}
    table = check("--events", save(INVOICES))
    assert "value: Line total; order: InvoiceNo" in table
    assert "orders: 1; events: 2" in table


def test_the_order_column_can_be_named_or_ruled_out(save):
    path = save("user,item,invoice,trip\nu,A,yes,1\nu,B,yes,2\nu,C,yes,2\n")
    logs = (read_event_file(path, FileOptions(order_column=name)).events for name in ("trip", ""))
    assert [EventLog.of(log).orders.tolist() for log in logs] == [[0, 1, 1], [0, 1, 2]]
    assert "order" not in read_event_file(path, FileOptions(user_column="invoice")).events.column_names


def test_a_placeholder_or_a_rounded_number_names_no_order(save):
    numbers = ["0", "-", "NULL", "(not set)", "3.11986E+10", " 7 ", '"=""007"""']
    path = save("user,item,order_id\n" + "".join(f"u,A,{number}\n" for number in numbers))
    assert [order for (order,) in columns(path, "order")] == [None] * 5 + ["7", "007"]


def test_order_numbers_written_as_decimals_still_tell_the_files_direction(save):
    path = save("user,item,order_id\n" + "".join(f"u,p{number},{number}.0\n" for number in range(9, 0, -1)))
    assert columns(path, "order") == [(str(number),) for number in range(1, 10)]


def test_a_quantity_may_have_an_exponent(save):
    path = save("user,item,qty\nu,A,5E-01\nu,B,0E+00\nu,C,-2E+00\nu,D,-0.0e0\n")
    assert columns(path, "item", "type", "quantity") == [("A", None, 0.5), ("C", "return", 2)]


def test_browsing_under_an_order_number_keeps_its_times(save):
    rows = ["A,cart,1700000001", "B,cart,1700000002", "A,purchase,1700000003", "B,purchase,1700000004"]
    path = save("user,order_id,item,event,time\n" + "".join(f"u,1,{row}\n" for row in rows))
    assert [time.timestamp() % 10 for (time,) in columns(path, "time")] == [1, 2, 3, 3]


@pytest.mark.parametrize(
    ("spellings", "name"),
    [
        (["Purchase", " PURCHASE", "Buy", "buy"], "purchase"),
        (["Add To Cart", "addtocart", "add-to-cart", "Cart"], "cart"),
        (["Refund", "returned", "Order Cancelled", "wc-refunded", "VOID"], "return"),
        (["Remove from cart", "removeFromCart"], "remove_from_cart"),
        (["wish_list", "Wish list", "Wish list", "WISHLIST"], "Wish list"),
        (["", " ", "NULL"], None),
    ],
)
def test_spellings_of_one_type(save, spellings, name):
    path = save("user,item,event\n" + "".join(f"u,A,{each}\n" for each in spellings))
    assert set(columns(path, "type", event_types={"buy": "Purchase"})) == {(name,)}


def test_a_negative_quantity_returns_only_what_was_bought(save):
    rows = ["A,purchase,-1,", "B,cart,-1,", "C,dislike,-1,", "D,,(2),refunded", "E,purchase,-0,", "F,view,0,"]
    path = save("user,item,event,qty,status\n" + "".join(f"u,{row}\n" for row in rows))
    assert columns(path, "item", "type") == [
        ("A", "return"),
        ("C", "dislike"),
        ("D", "return"),
        ("F", "view"),
    ]


def test_malformed_amounts_stop_the_reader_only_if_the_user_named_the_value(save, caplog):
    path = save("user,item,qty,value\nu,A,2 kg,$5\nu,B,-1 pc,red\n")
    file = read_event_file(path)
    assert (file.events.column_names, file.chosen["value"]) == (["user", "item", "type"], None)
    assert file.events["type"].to_pylist() == [None, "return"]
    assert "not taken for each event's value" in caplog.text
    with pytest.raises(InvalidInput, match="row 3, column 'value': 'red' is not a number"):
        read_event_file(path, FileOptions(value_column="value"))


def test_a_shopify_guest_is_known_by_the_orders_name(save):
    path = save("Name,Email,Lineitem sku\n#1,,A\n#1,,B\n#2,a@shop.test,A\n")
    assert columns(path, "user", "order") == [(None, "#1"), (None, "#1"), ("a@shop.test", "#2")]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_a_ga4_guest_is_known_by_the_transaction(save, form):
    rows = [
        ga4("view_item", 1, "a", browser=None) | {"ecommerce": {"transaction_id": "(not set)"}},
        ga4("purchase", 2, "ab", browser=None) | {"ecommerce": {"transaction_id": "T1"}},
        ga4("view_item", 3, "c") | {"ecommerce": None},
    ]
    for row in rows:
        row["items"] = [item | {"item_revenue": 2.5} for item in row["items"]]
    path = save("".join(json.dumps(row) + "\n" for row in rows))
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    assert columns(path, "user", "order", "value") == [(None, "T1", 2.5)] * 2 + [("1.1", None, 2.5)]


@pytest.mark.parametrize("time_column", [None, ""])
def test_the_sequence_of_lines_leaves_no_trace_in_a_catalog_drawn_from_the_log(save, time_column):
    def log(seed):
        shuffled = random.Random(seed).sample
        lines = [
            f"u{n % 2},{n},{1_700_000_000 + 999 * n},{n + i},Item {n + i}\n"
            for n in range(1, 5)
            for i in shuffled(range(5), 5)
        ]
        path = save("user,order_id,time,item,title\n" + "".join(lines))
        events = EventLog.of(*read_log(path, None, FileOptions(time_column=time_column)))
        return events.catalog.to_pylist(), events.items.tolist()

    assert log(0) == log(1)
