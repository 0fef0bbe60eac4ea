"""Typed and timed events in a request: what the model is told, and what the page leaves out."""

import math
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from espalier.catalog.values import SECOND, now_micros
from espalier.engine.explain import explain
from espalier.engine.messages import PastEvent, RecommendRequest
from espalier.engine.recommend import recommend
from espalier.engine.resolve import resolve
from espalier.engine.timeline import Timeline
from espalier.engine.times import micros_of
from espalier.errors import InvalidInput
from espalier.models.base import NO_TIME
from tests.engine.catalogs import TableModel, snapshot_of
from tests.engine.test_requests import SIDS, ids, page, where
from tests.search.behaviour import letters_model
from tests.support.engine import ask

NOON = 1_740_830_400


@pytest.fixture
def shop():
    """G has no SID, and the model's window is 3."""
    kinds = ["bags", "bags", "bags", "bags", "shoes", "shoes", "shoes"]
    return snapshot_of(TableModel(SIDS, letters_model()), id=list("GFEDCBA"), kind=kinds)


def events(text):
    """`A:view:5` is a view of A, five seconds after noon. Either part may be left out."""
    parts = [[*word.split(":"), "", ""][:3] for word in text.split()]
    return [PastEvent(id, type or None, NOON + int(time) if time else None) for id, type, time in parts]


def told(shop, text="", stored="", **fields):
    request = ask(events=events(text), **fields)
    request.stored_history = Timeline.of(events(stored))
    (answer,) = recommend(shop, [request]).pages
    assert not isinstance(answer, Exception), answer
    return shop.default.model.contexts[0]


def spelled(shop, context):
    """The context in the form that `events` reads."""
    items = shop.catalog.ids(context.history)
    types = context.types or [None] * len(items)
    times = [NO_TIME] * len(items) if context.times is None else context.times.tolist()
    return " ".join(
        f"{id}:{type or ''}:{'' if time == NO_TIME else time // SECOND - NOON}".rstrip(":")
        for id, type, time in zip(items, types, times, strict=True)
    )


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ("A:view_item:1 B:add_to_cart:2 C:Purchase:3", "A:view:1 B:cart:2 C:purchase:3"),
        ("A:wish B:dislike G:view Z:view C:refund D:remove_from_cart E", "A:wish E"),
        ("C::9 B::1 A::1", "B::1 A::1 C::9"),
        ("A::9 B::1 C", "B::1 A::9 C"),
        ("A B::9 C::1", "A C::1 B::9"),
        ("A::1 B::2 C::2 D::2 E::3 F::4", "B::2 C::2 D::2 E::3 F::4"),
        ("A::1 B::1 C::2 D::3 E::4", "C::2 D::3 E::4"),
        ("A B C D E::1", "C D E::1"),
        ("G:view:1", ""),
    ],
)
def test_the_model_reads_positive_placed_events_in_time_order_and_whole_orders(shop, given, read):
    assert spelled(shop, told(shop, given)) == read


@pytest.mark.parametrize(
    ("first", "views", "window", "read"),
    [
        ("purchase", 1500, 1000, [0, *range(1301, 1501)]),
        ("purchase", 999, 1000, range(1000)),
        ("cart", 1500, 1000, range(501, 1501)),
        ("purchase", 1500, 128, range(1373, 1501)),
    ],
)
def test_views_push_no_purchase_out_of_a_long_window(first, views, window, read):
    rows = np.arange(1 + views)
    timeline = Timeline(["A"] * len(rows), [first, *["view"] * views], (NOON + rows) * SECOND)
    assert timeline.context(rows, rows >= 0, window).history.tolist() == list(read)


@pytest.mark.parametrize("given", ["A B", "G:view:1 A:dislike:2 B", "A:view:1 B C D"])
def test_a_column_that_no_read_event_fills_is_none(shop, given):
    context = told(shop, given)
    assert (context.types, context.times, context.at) == (None, None, NO_TIME)


def test_a_stored_history_and_the_request_s_own_are_one_timeline(shop):
    assert spelled(shop, told(shop, "B:cart:2", stored="A:view:1 C:view:3")) == "A:view:1 B:cart:2 C:view:3"
    assert spelled(shop, told(shop, history=["B"], stored="A:view:1")) == "A:view:1 B"


def test_a_time_that_is_no_date_gives_the_order_and_0_is_no_time(shop):
    page(shop, events=[PastEvent("A", time=2), PastEvent("B", time=0), PastEvent("C", time=0)])
    (context,) = shop.default.model.contexts
    assert shop.catalog.ids(context.history) == ["B", "C", "A"]
    assert context.times.tolist() == [NO_TIME, NO_TIME, 2_000_000]


def test_the_time_to_predict_for_is_now_unless_given_and_never_before_an_event(shop):
    before = now_micros()
    assert before <= told(shop, "A::0").at <= now_micros()
    assert told(shop, "A::0", at=NOON + 0.5).at == told(shop, at=NOON + 0.5).at == (NOON + 0.5) * SECOND
    assert told(shop, "A::9", at=NOON).at == (NOON + 9) * SECOND


def test_every_spelling_of_a_time_gives_the_same_microsecond():
    start = datetime.fromtimestamp(NOON, UTC)
    for micros in np.random.default_rng(0).integers(0, 10**15, 300).tolist():
        time = start + timedelta(microseconds=micros)
        for each in time, time.replace(tzinfo=None), time.astimezone(timezone(timedelta(hours=9))):
            assert (
                Timeline.of([PastEvent("A", time=each)]).times[0] == micros_of(each) == NOON * SECOND + micros
            )
    numbers = Timeline.of([PastEvent("A", time=NOON), PastEvent("A", time=NOON + 0.25)])
    assert numbers.times.tolist() == [NOON * SECOND, NOON * SECOND + 250_000]


@pytest.mark.parametrize(
    ("time", "cause"),
    [(NOON * 1000, "milliseconds"), *((bad, "RFC 3339") for bad in (math.nan, math.inf, -1e300, 10**400))],
)
def test_a_number_that_is_not_unix_seconds_is_refused(shop, time, cause):
    for field, request in {
        "events[1].time": {"events": [*events("A::1"), PastEvent("B", None, time)]},
        "at": {"at": time},
    }.items():
        error = page(shop, **request)
        assert isinstance(error, InvalidInput) and field in str(error) and cause in str(error)


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, "F"),
        ({"exclude_types": ["purchase"]}, "ACDF"),
        ({"exclude_types": ["view_item", "return"]}, "BCF"),
        ({"exclude_types": ["purchase"], "exclude_history": False}, "ABCDF"),
    ],
)
def test_exclude_types_narrows_the_history_that_is_left_out_but_never_frees_a_dislike(shop, fields, shown):
    history = events("A:view B:purchase C D:return E:dislike Z:purchase")
    assert "".join(sorted(ids(shop, events=history, **fields))) == shown


def test_a_disliked_item_is_in_no_slot_among_no_candidates_and_no_fallback(shop):
    disliking = {"events": events("A:dislike A:purchase"), "exclude_history": False}
    assert "A" not in ids(shop, slots=[(where("id = 'A'"), [1])], **disliking)
    assert ids(shop, candidates=["A", "B"], **disliking) == "B"
    assert explain(shop, ask(**disliking), "A").reasons == ["disliked"]
    shop.default.model.decoder.table[:] = math.nan
    assert sorted(ids(shop, **disliking)) == list("BCDEF")


def test_a_goal_reaches_a_model_that_learned_it_and_any_other_gets_a_notice(shop):
    assert page(shop, goal="cart").notices == ["goal_not_learned"]
    shop.default.model.goals = ("view", "cart")
    assert (told(shop, goal="add_to_cart").goal, page(shop, goal="cart").notices) == ("cart", [])
    assert (told(shop, goal="wish").goal, page(shop, goal="wish").notices) == (None, ["goal_not_learned"])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"goal": "refund"}, "negative"), ({"history": ["A"], "events": events("B")}, "only one")],
)
def test_a_request_that_contradicts_itself_is_refused(shop, fields, cause):
    with pytest.raises(InvalidInput, match=cause):
        resolve(RecommendRequest(**fields), shop.catalog.schema)


def test_an_event_outside_a_key_s_filter_looks_unknown(shop):
    answer = page(shop, key_filter=where("kind = 'bags'"), events=events("A:view:1 F:cart:2"))
    assert (answer.unknown_ids, spelled(shop, shop.default.model.contexts[0])) == (["A"], "F:cart:2")
