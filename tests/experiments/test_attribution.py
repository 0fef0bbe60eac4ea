"""What counts for a page, and the report and gauges made of it."""

import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from unittest import mock

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest

from espalier.catalog.values import DAY, SECOND
from espalier.errors import NotReady, StoreUnavailable
from espalier.experiments import attribution, gauges
from espalier.experiments.attribution import WINDOW, report
from espalier.experiments.gauges import ReportGauges
from espalier.experiments.messages import ReportRow
from tests.experiments.logged import HOUR, MINUTE, START, event, page, views

NOW = START + 20 * DAY


def credited(pages, events, products=None, days=30):
    """Clicks, purchases and value, by placement."""
    rows = report(views(pages, events), days, NOW, products).rows
    assert len({row.placement for row in rows}) == len(rows)
    return {row.placement: (row.clicks, row.purchases, row.value) for row in rows}


def products(ids):
    return [id.partition("/")[0] for id in ids]


@pytest.mark.parametrize(
    ("done", "clicks"),
    [
        (event("view", MINUTE, "p"), 1),
        (event(None, MINUTE, "p"), 1),
        (event("wishlist", MINUTE, "p"), 1),
        (event("view", MINUTE), 0),
        (event("view", MINUTE, "another"), 0),
        (event("view", MINUTE, "p", user="bob"), 0),
        (event("view", MINUTE, "p", item="scarf"), 0),
        (event("view", -4 * MINUTE, "p", received=MINUTE), 1),
        (event("view", -6 * MINUTE, "p", received=MINUTE), 0),
        (event("view", -START, "p", received=MINUTE), 0),
        (event("view", WINDOW, "p"), 1),
        (event("view", WINDOW + 1, "p"), 0),
        (event("view", MINUTE, "p", received=WINDOW + DAY), 1),
        *[(event(type, MINUTE, "p"), 0) for type in ("dislike", "return", "remove_from_cart")],
    ],
)
def test_a_click_names_the_users_own_page_and_an_item_on_it_in_time(done, clicks):
    assert credited([page("p")], [done]) == {"home": (clicks, 0, 0)}


def test_a_page_with_no_user_or_no_items_is_counted_and_gets_no_credit():
    pages = [page("p", user=None), page("q", items=[]), page("r") | {"items": None, "variants": None}]
    (row,) = report(views(pages, [event("view", 1, id) for id in "pqr"]), 30, NOW).rows
    assert (row.pages, row.clicks) == (3, 0)


def test_a_product_is_clicked_once_for_each_page():
    events = [event(type, MINUTE, "p", item=item) for type in ("view", "cart") for item in ("hat", "hat/S")]
    events += [event("view", MINUTE, "p", item="boot"), event("view", HOUR, "q")]
    assert credited([page("p"), page("q")], events, products) == {"home": (3, 0, 0)}


def test_any_variant_counts_for_its_product(monkeypatch):
    monkeypatch.setattr(attribution, "_IDS_AT_ONCE", 2)
    shown = [page("p", variants=["hat/M"])]
    events = [event("view", 1, "p", item=item) for item in ("hat/M", "boot/9", "scarf/M")]
    events += [event("purchase", HOUR, item=item, value=10) for item in ("hat/L", "boot", "scarf/M")]
    assert credited(shown, events, products) == {"home": (2, 2, 20)}
    assert credited(shown, events) == {"home": (1, 0, 0)}  # With no catalog, only the one that was offered.


@pytest.mark.parametrize(
    ("done", "sales"),
    [
        (event("purchase", HOUR, value=30, quantity=3), (1, 30)),
        (event("purchase", HOUR), (1, 0)),
        (event(None, HOUR, value=30), (1, 30)),
        (event(None, HOUR, quantity=2), (1, 0)),
        (event("purchase", MINUTE + WINDOW, value=30), (1, 30)),
        (event("purchase", HOUR, "unknown", value=30), (1, 30)),
        (event("purchase", MINUTE + WINDOW + 1, value=30), (0, 0)),
        (event("purchase", MINUTE - 1, value=30, received=HOUR), (0, 0)),
        (event("purchase", HOUR, user="bob", value=30), (0, 0)),
        (event("purchase", HOUR, item="boot", value=30), (0, 0)),
        (event("purchase", HOUR, value=-30), (0, 0)),
        (event("purchase", HOUR, value=30, quantity=0), (0, 0)),
        (event("cart", HOUR, value=30), (0, 0)),
        (event("return", HOUR, value=30), (0, 0)),
        (event(None, HOUR), (0, 0)),
    ],
)
def test_a_purchase_counts_for_the_click_that_led_to_it(done, sales):
    assert credited([page("p")], [event("view", MINUTE, "p"), done]) == {"home": (1, *sales)}


def test_a_purchase_counts_for_the_page_that_it_names_or_else_the_last_clicked():
    pages = [page("p"), page("q", MINUTE, placement="cart")]
    clicks = [event("view", HOUR, "q"), event("view", 2 * HOUR, "p"), event("view", 4 * HOUR, "q")]
    unnamed, named = (event("purchase", 3 * HOUR, id, value=5) for id in (None, "q"))
    assert credited(pages, [*clicks, unnamed]) == {"home": (1, 1, 5), "cart": (1, 0, 0)}
    assert credited(pages, [*clicks, named]) == {"home": (1, 0, 0), "cart": (1, 1, 5)}
    assert credited(pages, [named]) == {"home": (0, 0, 0), "cart": (1, 1, 5)}
    at_once = [event("view", HOUR, id) for id in "pq"]
    assert credited(pages, [*at_once, unnamed]) == {"home": (1, 0, 0), "cart": (1, 1, 5)}


def test_a_shorter_report_does_not_move_a_purchase_to_a_page_in_it():
    pages = [page("p", 18 * DAY), page("q", 19 * DAY, placement="cart")]
    events = [event(type, 19 * DAY + n, id) for n, (type, id) in enumerate([("view", "q"), ("view", "p")])]
    events.append(event("purchase", 19 * DAY + HOUR))
    assert credited(pages, events) == {"home": (1, 1, 0), "cart": (1, 0, 0)}
    assert credited(pages, events, days=2) == {"cart": (1, 0, 0)}


def test_rows_go_by_the_pages_day_shelf_and_placement():
    odd = "'); DROP TABLE pages; --"
    pages = [
        page("old", -1),
        page("p", DAY - 1),
        page("q", DAY),
        page("r", DAY, shelf="similar", placement=None),
    ]
    pages += [page("s", DAY, placement=odd), page("ahead", 3 * DAY)]
    events = [event("view", DAY + HOUR, "p"), event("purchase", 2 * DAY, value=2.5)]
    db = views(pages, events)
    assert report(db, 3, START + 2 * DAY).rows == [
        ReportRow("2024-10-04", "for_you", "home", 1, 1, 1, 2.5),
        ReportRow("2024-10-05", "for_you", odd, 1, 0, 0, 0),
        ReportRow("2024-10-05", "for_you", "home", 1, 0, 0, 0),
        ReportRow("2024-10-05", "similar", None, 1, 0, 0, 0),
    ]
    assert report(db, 1, START + 2 * DAY).rows == report(views([], []), 7, NOW, products).rows == []


def test_minor_placements_share_a_row():
    pages = [page(f"p{n}", placement=f"url-{n:03}") for n in range(300)] + [page("a"), page("b")]
    rows = report(views(pages, [event("view", 1, "p299")]), 30, NOW).rows
    counts = {row.placement: (row.pages, row.clicks) for row in rows}
    assert (len(rows), counts["home"], counts["(other)"]) == (201, (2, 0), (101, 1))


def test_a_random_log_agrees_with_the_rules_applied_one_event_at_a_time():
    rng = np.random.default_rng(0)
    items, users = ["hat", "boot", "sock", "belt"], [f"u{n}" for n in range(12)]
    pages = {
        f"p{n}": page(
            f"p{n}", int(rng.integers(15 * DAY)), rng.choice(users), rng.choice(items, 2), placement=f"p{n}"
        )
        for n in range(150)
    }
    events = []
    for shown in rng.choice(list(pages.values()), 1500):
        at = min(NOW, shown["time"] + int(rng.normal(2, 4) * DAY)) - START
        user = shown["user_id"] if rng.random() < 0.8 else rng.choice(users)
        named = shown["recommendation_id"] if rng.random() < 0.5 else None
        type, item = rng.choice(["view", "purchase", "return"]), rng.choice(items) + rng.choice(["", "/S"])
        events.append(event(type, at - len(events), named, user, item, value=int(rng.integers(100))))

    def product(done):
        return products([done["item_id"]])[0]

    def is_click(done):
        shown = pages.get(done["recommendation_id"])
        return (
            shown
            and done["type"] != "return"
            and shown["user_id"] == done["user_id"]
            and product(done) in shown["items"]
            and -5 * MINUTE <= done["time"] - shown["time"] <= WINDOW
        )

    clicks = sorted(filter(is_click, events), key=lambda click: click["time"])
    clicked = Counter(id for id, _ in {(click["recommendation_id"], product(click)) for click in clicks})
    sold = {id: [] for id in pages}
    for done in (done for done in events if done["type"] == "purchase"):
        leading = [
            click
            for click in clicks
            if (click["user_id"], product(click)) == (done["user_id"], product(done))
            and 0 <= done["time"] - click["time"] <= WINDOW
        ]
        if leading:
            sold[leading[-1]["recommendation_id"]].append(done["value"])
    assert sum(map(len, sold.values())) > 100
    expected = {id: (clicked[id], len(values), sum(values)) for id, values in sold.items()}
    assert credited(list(pages.values()), events, products) == expected


class GatedLog:
    """A log whose reads wait until the test lets them go."""

    def __init__(self, pages, events):
        self.rows, self.reads, self.open, self.failing = (pages, events), 0, threading.Event(), False

    @contextmanager
    def reading(self, since):
        self.reads += 1
        assert self.open.wait(60)
        if self.failing:
            raise StoreUnavailable("Redis is down")
        with views(*self.rows) as db:
            yield db


def refreshed(collector):
    """Its samples after the refresh, if any, that a scrape starts."""
    list(collector.collect())
    collector._thread.join()
    families = list(collector.collect())
    collector._thread.join()
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_a_scrape_never_waits_and_gives_the_last_day_in_bounded_series():
    at, odd = time.time_ns() // 1000 - START - HOUR, 'a"b\nc'
    pages = [page(f"n{n}", at, placement=f"url-{n}") for n in range(100)] + [page("old", at - DAY)]
    pages += [
        page(id, at, placement=name)
        for id, name in zip("pqrst", ["home", "home", odd, odd, None], strict=True)
    ]
    log = GatedLog(pages, [event("purchase", at + 1, "p", value=9.5)])
    with closing(ReportGauges(log)) as collector:
        (registry := CollectorRegistry()).register(collector)
        assert generate_latest(registry) == generate_latest(registry) == b""
        log.open.set()
        samples = refreshed(collector)
        assert b'espalier_recent_pages{placement="a\\"b\\nc",shelf="for_you"} 2.0' in generate_latest(
            registry
        )
    names = [f"espalier_recent_{name}" for name in ("pages", "clicks", "purchases", "value")]
    assert [samples[name, "for_you", "home"] for name in names] == [2, 1, 1, 9.5]
    shown = {key[2]: count for key, count in samples.items() if key[0] == names[0]}
    assert (len(shown), sum(shown.values()), shown[""], log.reads) == (gauges.MOST_PLACEMENTS + 2, 105, 1, 1)


def test_gauges_outlast_a_failed_read_and_recover(monkeypatch):
    monkeypatch.setattr(gauges, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(gauges, "_REST_PER_WORK", 0)
    (log := GatedLog([], [])).open.set()
    with closing(ReportGauges(log)) as collector:
        assert refreshed(collector)["espalier_recent_pages", "", "(other)"] == 0
        log.rows, log.failing = ([page("p", time.time_ns() // 1000 - START)], []), True
        assert refreshed(collector)["espalier_recent_pages", "", "(other)"] == 0
        log.failing = False
        assert refreshed(collector)["espalier_recent_pages", "for_you", "home"] == 1


def test_a_scrape_before_the_catalog_has_loaded_warns_of_nothing_and_delays_no_figures(monkeypatch):
    def products(ids):
        if not loaded:
            raise NotReady("the worker is still loading its version")
        return ids

    at, loaded = time.time_ns() // 1000 - START - SECOND, False
    (log := GatedLog([page("p", at)], [event("purchase", at + 1, "p")])).open.set()
    monkeypatch.setattr(gauges, "_REST_PER_WORK", 0)
    monkeypatch.setattr(gauges, "logger", logger := mock.Mock())
    with closing(ReportGauges(log, products)) as collector:
        assert refreshed(collector) == {}
        loaded = True
        assert refreshed(collector)["espalier_recent_purchases", "for_you", "home"] == 1
    assert not logger.mock_calls


def test_closing_the_gauges_ends_an_endless_refresh():
    began = threading.Event()

    class EndlessLog:
        @contextmanager
        def reading(self, since):
            with views([], []) as db:
                db.execute("CREATE TABLE one AS FROM events")
                db.unregister("events")
                db.execute(
                    "CREATE VIEW events AS FROM one UNION ALL BY NAME "
                    "SELECT make_timestamp(epoch_us(now()) - 60_000_000) AS time, 'x' AS recommendation_id "
                    f"FROM range({10**15}) WHERE hash(range) = 1"
                )
                began.set()
                yield db

    collector = ReportGauges(EndlessLog())
    assert list(collector.collect()) == []
    assert began.wait(60)
    collector.close()
    assert list(collector.collect()) == []
    assert "reports" not in [thread.name for thread in threading.enumerate()]
