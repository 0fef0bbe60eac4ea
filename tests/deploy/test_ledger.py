"""The load test's checks can fail, and do not fail on what is allowed."""

from collections import Counter

import pytest

from loadtest.ledger import Item, Ledger
from loadtest.traffic import Ask, Filter, Traffic

PRICES = {"A": 1, "B": 2, "C": 3, "dear": 99, "gone": 4, "seen": 5}
CHEAP = Filter("price < 10", {}, lambda item: item["price"] < 10)


@pytest.fixture
def ledger():
    return Ledger({id: Item({"price": price}, available=id != "gone") for id, price in PRICES.items()})


def kinds(ledger, ids, k, as_of=0, exhausted=None):
    items = [{"id": id, "fields": {"price": PRICES.get(id, 1)}} for id in ids.split()]
    page = {"items": items, "exhausted": len(items) < k if exhausted is None else exhausted}
    return [kind for kind, _ in ledger.violations(Ask(["seen"], k, CHEAP), page, as_of)]


@pytest.mark.parametrize(
    ("ids", "k", "expected"),
    [
        ("A B", 2, []),
        ("A B C", 10, []),
        ("A B", 10, ["short page"]),
        ("A B C", 2, ["wrong count"]),
        ("A A", 2, ["duplicate item"]),
        ("A dear", 2, ["item outside the filter"]),
        ("A gone", 2, ["sold-out item"]),
        ("A seen", 2, ["item from the history"]),
    ],
)
def test_a_page_is_judged(ledger, ids, k, expected):
    assert kinds(ledger, ids, k) == expected


def test_a_short_page_must_say_so(ledger):
    assert kinds(ledger, "A B C", 10, exhausted=False) == ["wrong count"]


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"available": False}, "sold-out item"),
        ({"_delete": True}, "sold-out item"),
        ({"price": 50}, "item outside the filter"),
        ({"price": 2}, "stale item"),
    ],
)
def test_a_change_binds_only_once_it_is_acknowledged(ledger, change, kind):
    changes = [{"id": "A", **change}]
    ledger.sending(changes)
    assert kinds(ledger, "A B C", 10, as_of=9) == kinds(ledger, "B C", 10, as_of=9) == []
    ledger.acknowledge(changes, "1-0", now=5)
    assert kinds(ledger, "A B C", 10, as_of=4) == []
    assert kinds(ledger, "A B C", 10, as_of=5) == [kind]


@pytest.mark.parametrize("change", [{"available": False}, {"price": 2}, {"_delete": True}, {"id": "new"}])
def test_a_listing_must_hold_each_acknowledged_change(ledger, change):
    def listing():
        kept = {id: item for id, item in ledger.items.items() if not item.deleted}
        return {id: {"available": item.available, "fields": item.fields} for id, item in kept.items()}

    before, changes = listing(), [{"id": "A", **change}]
    ledger.sending(changes)
    assert list(ledger.lost_changes(before, as_of=9)) == []
    ledger.acknowledge(changes, "1-0", now=5)
    assert list(ledger.lost_changes(before, as_of=4)) == list(ledger.lost_changes(listing(), as_of=5)) == []
    assert len(list(ledger.lost_changes(before, as_of=5))) == 1


def test_a_new_item_may_be_served_and_need_not_be(ledger):
    changes = [{"id": "new", "available": True, "price": 1}]
    ledger.sending(changes)
    ledger.acknowledge(changes, "1-0", now=0)
    assert kinds(ledger, "A B C", 10) == kinds(ledger, "A B C new", 10) == []


def test_traffic_is_skewed_and_varied():
    traffic = Traffic({str(number): {"brand": "b", "category": "c"} for number in range(1000)})
    asks = [traffic.ask() for _ in range(1000)]
    seen = Counter(id for ask in asks for id in ask.history)
    assert sum(count for _, count in seen.most_common(100)) > seen.total() / 2
    assert len({ask.filter.text for ask in asks}) == 5
