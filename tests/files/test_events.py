from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from espalier.errors import InvalidInput
from espalier.files import FileOptions, read_events

ORDERS = """Invoice;CustomerID;StockCode;Quantity;UnitPrice;InvoiceDate;ID
1;007;A;2;1,50;25.03.2024 14:30;1
C2;007;A;-2;1,50;26.03.2024 09:00;2
3;;B;1;3,00;26.03.2024 10:00;3
4;7;POST;1;9,00;01.01.2024 10:00;4
5;7;B;1;3,00;;5
"""


def history(path, **options):
    """The items of all events, oldest first."""
    events = read_events(path, FileOptions(**options))
    return "".join((events.sort_by("time") if "time" in events.column_names else events)["item"].to_pylist())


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
        ("StockCode != 'POST'", ["A"]),
        ("customer_id = '7'", ["POST"]),
        ("invoice_date < '2024-02-01'", ["POST"]),
        ("id = '4'", ["POST"]),
        ("ID >= 2", ["POST"]),
        ("1 = 1", ["A", "POST"]),
    ],
)
def test_where(save, where, items):
    assert read_events(save(ORDERS), FileOptions(where=where))["item"].to_pylist() == items


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "quantty > 0"}, "--where: .*did you mean"),
        ({"where": "quantity > 0; DROP TABLE events"}, "--where: "),
        ({"where": "variant_id = 'x'"}, "--where names variant_id, which is not a column"),
        ({"where": "quantity > 99"}, "holds no events that pass --where"),
        ({"user_column": "Client"}, "--user-column names 'Client'"),
        ({"time_column": "StockCode"}, "row 2, column 'StockCode': 'A' is not a date"),
        ({"item_column": "CustomerID"}, "cannot be both the user and the item"),
    ],
)
def test_refusals(save, options, message):
    with pytest.raises(InvalidInput, match=message):
        read_events(save(ORDERS), FileOptions(**options))


@pytest.mark.parametrize("header", ["Quantity", "QTY", "Lineitem quantity", "qty_ordered", "Menge"])
def test_returns_and_empty_lines_are_not_purchases(save, header):
    taken = ["1", "0,5", "1,000", "10", "+2", "2 pcs", "1e-3", "", "N/A", "-"]
    returned = ["-1", "0", "0.00", "0,0", "-0,5", "(2)", "3-", "\N{MINUS SIGN}1", "'-1", " -1,000 ", "0 pcs"]
    rows = [f"u;A;{cell}" for cell in taken] + [f"u;B;{cell}" for cell in returned]
    assert history(save("\n".join([f"user;item;{header}", *rows]))) == "A" * len(taken)


def test_a_stored_quantity_is_read_as_a_written_one(tmp_path):
    path = tmp_path / "events.parquet"
    columns = {"blob": [b"\xff"] * 4, "qty": [0.25, -1.0, 0.0, None]}
    pq.write_table(pa.table({"user": [5] * 4, "item": list("ABCD"), **columns}), path)
    assert history(path) == "AD"


def test_the_quantity_column_can_be_named_or_ruled_out(save):
    path = save("user,item,qty,moved\nu,A,-1,1\nu,B,1,-1\n")
    assert [history(path, quantity_column=name) for name in (None, "moved", "")] == ["B", "A", "AB"]


def test_a_view_needs_no_quantity_and_a_return_is_one_whatever_its_quantity(save):
    rows = ["A,view,0,", "B,purchase,0,", "C,return,1,", "D,purchase,1,Cancelled", "E,purchase,1,paid"]
    path = save("user,item,event_type,quantity,status\n" + "".join(f"u,{row}\n" for row in rows))
    assert history(path) == "AE"


def test_placeholders_are_neither_users_nor_items(save):
    nobody = ["NULL", "N/A", "guest", " Guest ", "Guest Customer", "anonymous", "(not set)", "\\N", "-1", "0"]
    rows = [f"{user},X" for user in nobody] + ["guest-17,A", "Nat,B", "u,(not set)", "u,NULL", "u,NA", "u,0"]
    assert history(save("\n".join(["user,item", *rows]))) == "ABNA0"


@pytest.mark.parametrize(("rows_of_zero", "items"), [(2, "ZZAB"), (9, "AB")])
def test_user_0_is_a_user_only_as_one_among_its_like(save, rows_of_zero, items):
    assert history(save("user,item\n" + "0,Z\n" * rows_of_zero + "1,A\n2,B\n")) == items


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("Order Placed", ["2024-03-02 10:00", "2024-03-03 10:00", "2024-03-01 10:00"]),
        ("Gekauft", ["24.03.2024", "25.03.2024", "23.03.2024"]),
        ("bought_at", [1711377001, 1711377002, 1711377000]),
        ("unixReviewTime", [1711377001, 1711377002, 1711377000]),
        ("timestamp", [1711377001, 1711377002000000, 1711377000000]),
    ],
)
def test_times_order_events_whatever_their_name_and_unit(save, header, times):
    rows = [f"{time},u,{item},1990-05-17,45000" for item, time in zip("BCA", times, strict=True)]
    path = save("\n".join([f"{header},user,item,Birth date,zip", *rows, ",Total,,,"]))
    assert history(path) == "ABC"
    assert {time.year for time in read_events(path)["time"].to_pylist()} == {2024}
    assert history(path, time_column="") == "BCA"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Paid,Sent\nu,A,2024-03-01,2024-03-04", "may be in 'Paid', 'Sent'; pass --time-column Paid"),
        ("Closed\nu,A,2024-03-01\nu,B,", "may be in 'Closed'"),
        ("Listed\n" + "u,A,2024-03-01\nu,B,2023-01-01\n" * 2, "may be in 'Listed'"),
        ("n\nu,A,1711377000", "may be in 'n'"),
        ("Bestelldatum\nu,A,3. März 2024", "is not a date"),
        ("time\nu,A,1711377000\nu,B,20240326", "row 3.*is not a Unix time like others"),
        ("time\nu,A,1711377000\nu,B,1711377001000\nu,C,17", "row 4.*is not a Unix time like others"),
    ],
)
def test_times_in_doubt_are_refused(save, text, message):
    with pytest.raises(InvalidInput, match=message):
        read_events(save(f"user,item,{text}\n"))


def test_a_file_that_runs_newest_first_does_so_within_a_day_too(save):
    rows = ["u,A,2024-03-01", "u,B,2024-03-02", "u,C,2024-03-02"]
    assert [history(save("\n".join(["user,item,date", *each]))) for each in (rows, rows[::-1])] == ["ABC"] * 2


def test_with_no_times_order_numbers_tell_which_way_a_file_runs(save):
    rows = [f"u,{item},#{number}" for number, item in enumerate("ABCDEF", 997)]
    for each in (rows, rows[::-1]):
        assert history(save("\n".join(["user,item,Order ID", *each]))) == "ABCDEF"


def test_a_date_and_a_time_of_day_in_two_columns(save):
    events = read_events(save("Date,Time,User,Item\n25/03/2024,2:30 PM,u,A\n26/03/2024,,u,B\n"))
    assert [f"{time:%d %H:%M}" for time in events["time"].to_pylist()] == ["25 14:30", "26 00:00"]


def test_a_counter_for_a_time_keeps_its_order(save):
    assert history(save("user,item,time\nu,A,10\nu,B,9\nu,C,0\nu,D,5000000000000\n")) == "CBAD"
