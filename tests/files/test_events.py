from datetime import UTC, datetime

import pytest

from espalier.catalog.files import FileOptions, read_events
from espalier.errors import InvalidInput

ORDERS = """Invoice;CustomerID;StockCode;Quantity;UnitPrice;InvoiceDate;ID
1;007;A;2;1,50;25.03.2024 14:30;1
C2;007;A;-2;1,50;26.03.2024 09:00;2
3;;B;1;3,00;26.03.2024 10:00;3
4;7;POST;1;9,00;01.01.2024 10:00;4
5;7;B;1;3,00;;5
"""


def test_events_come_in_file_order_and_skipped_rows_are_shown(save, caplog):
    events = read_events(save(ORDERS), FileOptions(where="quantity > 0"))
    assert events.to_pylist() == [
        {"user": "007", "item": "A", "time": datetime(2024, 3, 25, 14, 30, tzinfo=UTC)},
        {"user": "7", "item": "POST", "time": datetime(2024, 1, 1, 10, tzinfo=UTC)},
    ]
    assert [message.split(": skipped ")[1] for message in caplog.messages] == [
        "1 row outside --where (row 3)",
        "1 row with no user (row 4)",
        "1 row with no time (row 6)",
    ]


@pytest.mark.parametrize(
    ("where", "items"),
    [
        ("Quantity > 0 AND unit_price < 2", ["A"]),
        ("StockCode != 'POST'", ["A", "A"]),
        ("customer_id = '7'", ["POST"]),
        ("invoice_date < '2024-02-01'", ["POST"]),
        ("id = '4'", ["POST"]),
        ("ID >= 2", ["A", "POST"]),
        ("1 = 1", ["A", "A", "POST"]),
    ],
)
def test_where(save, where, items):
    assert read_events(save(ORDERS), FileOptions(where=where))["item"].to_pylist() == items


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "quantty > 0"}, "--where: .*did you mean"),
        ({"where": "quantity > 0; DROP TABLE events"}, "--where: "),
        ({"where": "quantity > 99"}, "holds no events that pass --where"),
        ({"user_column": "Client"}, "--user-column names 'Client'"),
        ({"time_column": "StockCode"}, "row 2, column 'StockCode': 'A' is not a date"),
        ({"item_column": "CustomerID"}, "cannot be both the user and the item"),
    ],
)
def test_refusals(save, options, message):
    with pytest.raises(InvalidInput, match=message):
        read_events(save(ORDERS), FileOptions(**options))


def test_an_unused_time_column_is_pointed_out(save, caplog):
    path = save('{"who": 1, "what": 2.0, "bought_at": 1711377000}')
    named = {"user_column": "Who", "item_column": "what"}
    assert read_events(path, FileOptions(**named)).to_pylist() == [{"user": "1", "item": "2"}]
    assert "to use 'bought_at', pass --time-column" in caplog.text
    assert read_events(path, FileOptions(**named, time_column="bought_at"))["time"][0].as_py().year == 2024


def test_a_date_and_a_time_of_day_in_two_columns(save):
    events = read_events(save("Date,Time,User,Item\n25/03/2024,2:30 PM,u,A\n26/03/2024,,u,B\n"))
    assert [f"{time:%d %H:%M}" for time in events["time"].to_pylist()] == ["25 14:30", "26 00:00"]


def test_a_counter_for_a_time_keeps_its_order(save):
    times = read_events(save("user,item,time\nu,A,10\nu,B,9\nu,C,0\n"))["time"].to_pylist()
    assert times[0] > times[1] > times[2]
