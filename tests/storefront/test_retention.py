"""Which typed events a history keeps, and with which times. The rules are the same on any store."""

import math
from datetime import UTC, datetime

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espalier.catalog.values import SECOND
from espalier.errors import Damaged, InvalidInput
from espalier.events import records
from espalier.events.incoming import by_user
from espalier.events.messages import Event
from espalier.events.retention import Retention, extended, kept, kept_timeline

NOON = 1_740_830_400
NOW = (NOON + 86_400) * SECOND
SMALL = Retention(items=3, purchases=4, seconds=86_400)


def event(item, type=None, second=None, id=None, **amounts):
    return Event("u", item, None if second is None else NOON + second, id, type, **amounts)


def added(record, *events, retention=SMALL, now=NOW):
    return extended(record, by_user(events, now).get("u", []), retention, now)


def items(record, retention=SMALL):
    return "".join(event.item for event in kept(record, retention, NOW))


def orders(record):
    """The items, with a space between those whose times differ."""
    events = records.events_of(record)
    return "".join(
        f" {e.item}" if n and e.time != events[n - 1].time else e.item for n, e in enumerate(events)
    )


def format_1(*events):
    """Each is an item, its time, and its event ID or None."""
    marks = (by_user([event("", id=id)], NOW)["u"][0].mark for _, _, id in events)
    rows = [[item, time, mark, NOW] for (item, time, _), mark in zip(events, marks, strict=True)]
    return b"\x01" + msgspec.msgpack.encode(rows)


@pytest.mark.parametrize("flood", ["view", "cart", "wish", "return", None])
def test_no_other_event_pushes_out_a_purchase_a_dislike_or_an_untyped_sale(flood):
    record = added(None, event("P", "purchase"), event("D", "dislike"), event("S", quantity=1))
    assert items(added(record, *(event(item, flood) for item in "abcdefgh"))) == "PDSfgh"


@pytest.mark.parametrize("flood", [{"type": "purchase"}, {"type": "dislike"}, {"value": 2.0}])
def test_each_group_is_bounded_and_spares_the_others(flood):
    first = [
        event("P", "purchase", 0),
        event("D", "dislike", 1),
        event("S", None, 2, value=1),
        event("V", "view", 3),
    ]
    record = added(None, *first, *(event(item, second=9 + n, **flood) for n, item in enumerate("abcdefgh")))
    gone = {"purchase": "P", "dislike": "D", None: "S"}[flood.get("type")]
    assert items(record) == "PDSVefgh".replace(gone, "")


def test_an_order_goes_whole_unless_it_is_past_twice_the_budget():
    def order(lines, second):
        return [event(item, "purchase", second) for item in lines]

    record = added(None, *order("ABC", 1), *order("DEF", 2))
    assert orders(record) == "ABC DEF"
    assert items(record, SMALL._replace(purchases=3)) == "DEF"
    assert orders(added(record, *order("G", 3), *order("ABC", 1))) == "DEF G"
    assert orders(added(record, *order("abcdefghij", 3))) == "cdefghij"


def test_untimed_events_keep_their_sequence_and_a_run_of_purchases_is_one_order():
    roomy, bought = SMALL._replace(items=9, purchases=9), [event(item, "purchase") for item in "ABCDE"]
    call = [event("x", "view"), event("y"), *bought[:2], event("z", "cart"), bought[2]]
    call += [event("r", "purchase", quantity=-1), Event("other", "o"), bought[3]]
    assert orders(added(added(None, *call, retention=roomy), bought[4], retention=roomy)) == "x y AB z CD r E"


def test_an_event_is_stored_under_its_usual_type_with_its_amounts():
    events = [
        event("A", "add_to_cart", 0.5, value=9.5, quantity=2),
        event("B", "purchase", 1, value=-3, quantity=-0.5),
        event("C", "Dislike", 2, quantity=-1),
        event("D", "view_item", 3, quantity=0),
    ]
    stored = records.events_of(added(None, *events))
    assert [(e.type, e.time / SECOND - NOON, e.value, e.quantity) for e in stored] == [
        ("cart", 0.5, 9.5, 2),
        ("return", 1, -3, -0.5),
        ("dislike", 2, None, -1),
        ("view", 3, None, 0),
    ]


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("field", ["value", "quantity", "time"])
def test_a_number_that_is_not_finite_is_refused(field, number):
    with pytest.raises(InvalidInput) as refused:
        added(None, event("A"), Event("u", "B", **{field: number}))
    assert refused.value.field == f"events[1].{field}"


@settings(max_examples=200, deadline=None)
@given(
    rows=st.lists(
        st.tuples(st.sampled_from(["view", "purchase", "dislike"]), st.integers(0, 5)), max_size=20
    ),
    dated=st.booleans(),
)
def test_a_second_push_changes_nothing(rows, dated):
    long_ago = datetime(1970, 1, 1, tzinfo=UTC)
    events = [
        Event("u", str(n), NOON + second if dated else long_ago, str(n), type)
        for n, (type, second) in enumerate(sorted(rows, key=lambda row: row[1]))
    ]
    retention = Retention(items=4, purchases=5, seconds=86_400)
    once = added(None, *events, retention=retention)
    twice = added(once, *events, retention=retention)
    first, second = ([(e.item, e.time) for e in records.events_of(record)] for record in (once, twice))
    assert sorted(second) == sorted(first) if dated else second == first


@pytest.mark.parametrize("retention", [SMALL, SMALL._replace(purchases=1), SMALL._replace(seconds=5)])
def test_a_request_reads_the_events_that_are_kept(retention):
    record = added(
        format_1(("A", 7, None)), event("B", "purchase", 0), event("C", None, 1), now=NOW - 9 * SECOND
    )
    record = added(record, event("D", "purchase", 2), event("E", "dislike", 3))
    timeline, events = kept_timeline(record, retention, NOW), kept(record, retention, NOW)
    assert (len(events) == 5) == (retention == SMALL)
    assert list(zip(timeline.items, timeline.types, timeline.times, strict=True)) == [
        (event.item, event.type or None, event.time) for event in events
    ]


@pytest.mark.parametrize("column", range(2, 9))
def test_a_record_whose_columns_differ_in_length_is_damaged(column):
    record = added(None, *(event(item, "view", 0, item, value=1, quantity=1) for item in "AB"))
    columns = msgspec.msgpack.decode(record[1:])
    columns[column] = columns[column][:1]
    with pytest.raises(Damaged, match="differ in length"):
        (kept_timeline if column < 5 else kept)(records.encoded(columns, records.FORMAT), SMALL, NOW)


def test_events_that_format_1_stamped_in_one_call_are_no_order_but_dated_lines_are():
    noon = NOON * SECOND
    record = format_1(("A", noon, None), ("B", noon, None), *((item, NOW, None) for item in "ZYX"))
    assert orders(record) == "AB Z Y X"
    assert records.timeline_of(records.events_of(record)).types is None


def test_a_typed_event_takes_the_place_of_its_format_1_copy_once():
    noon = NOON * SECOND
    record = format_1(("A", noon, "old-1"), ("A", noon, "old-2"), ("B", noon, None))
    roomy = SMALL._replace(items=9)

    def types(record):
        return [(event.item, event.type) for event in records.events_of(record)]

    for _ in range(2):
        record = added(record, event("A", "view", 0, "new-1"), retention=roomy)
        assert types(record) == [("A", ""), ("B", ""), ("A", "view")]
    others = [
        event("A", "return", 0, "new-2"),
        event("B", "view", 0, "new-3"),
        event("A", "cart", 0, "new-4"),
    ]
    record = added(record, *others, retention=roomy)
    assert types(record) == [("B", ""), ("A", "view"), ("A", "return"), ("B", "view"), ("A", "cart")]


@pytest.mark.parametrize(
    ("new", "is_copy"),
    [
        (event("A", "purchase", -90, "new"), True),
        (event("A", None, -90, "new"), True),
        (event("A", "view", -90, "new"), False),
        (event("A", "purchase", -4000, "new"), False),
        (event("A", "purchase", 1, "new"), False),
        (event("A", "purchase", 0), False),
        (event("A", "purchase", None, "new"), False),
        (event("A", "purchase", -NOON, "new"), False),
        (event("B", "view", -NOON, "new"), True),
        (event("B", "view", 0, "new"), False),
    ],
)
def test_a_format_1_copy_is_known_by_the_time_that_a_push_gave_it(new, is_copy):
    record = added(format_1(("A", NOON * SECOND, "dated"), ("B", NOW, "stamped")), new)
    assert len(records.events_of(record)) == 3 - is_copy


def test_a_format_1_copy_stands_for_one_row_whether_or_not_its_id_is_that_row_s():
    record = format_1(("A", NOON * SECOND, "first"))
    assert items(added(record, event("A", None, 0, "first"), event("A", None, 0, "second"))) == "AA"
    record = format_1(("A", NOON * SECOND, "first"), ("A", NOON * SECOND, "second"))
    assert items(added(record, event("A", "return", 0, "other"), event("A", None, 0, "first"))) == "AA"


def test_a_year_of_orders_reaches_a_model_with_a_long_memory_after_many_views():
    retention = Retention(items=200, purchases=1000, seconds=86_400)
    bought = [event(f"p{n}", "purchase", n // 20) for n in range(1000)]
    viewed = [event(f"v{n}", "view") for n in range(500)]
    record = added(added(None, *bought, retention=retention), *viewed, retention=retention)
    timeline = kept_timeline(record, retention, NOW)
    context = timeline.context(np.arange(len(timeline)), np.ones(len(timeline), bool), window=1190)
    assert context.types == ["purchase"] * 1000 + ["view"] * 200
    assert len(set(context.times.tolist())) == 50 + 200
