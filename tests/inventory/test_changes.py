"""From a producer to a page."""

import copy
import json
import threading

import pytest
import torch

from espalier.catalog.filters.parser import parse
from espalier.errors import InvalidInput, NotReady
from tests.inventory.workers import ALL, EAGER, Site, eventually, new_item


def test_a_change_needs_no_build_and_reaches_every_worker(site):
    first, second = site.worker(), site.worker()
    assert first.served() == ALL
    position = first.change({"id": "A", "available": False}, {"id": "B", "_delete": True})
    second.reach(position)
    for worker in (first, second):
        page = worker.page()
        assert ({item.id for item in page.items}, page.version) == (set("CDEF"), 1)
        assert page.feed_position == position and worker.has_applied(position)
        assert (worker.status().items, worker.status().indexed) == (5, 5)
    assert not first.has_applied("99999999999999-0")


def test_cached_filters_follow_an_item_there_and_back(site):
    worker = site.worker()
    for kind, shoes in [("shoes", "ABC"), ("bags", "BC"), ("shoes", "ABC")]:
        worker.change({"id": "A", "kind": kind})
        assert worker.served("kind = 'shoes'") == set(shoes)
        assert worker.served("kind = 'bags'") == ALL - set(shoes)


def test_a_hidden_item_stays_hidden_in_fallbacks_slots_rollbacks_and_restarts(site, monkeypatch):
    def check(worker):
        slot = (parse("id = 'A'", {}, worker.snapshot.catalog.schema), [1])
        assert worker.served(slots=[slot]) == worker.served(exact=True) == ALL - {"A"}
        assert worker.served(candidates=["A"]) == set()
        with monkeypatch.context() as patch:
            broken = copy.deepcopy((served := worker.snapshot.default.model).network)
            broken.code_state.bias.fill_(torch.nan)
            broken.encoder.gain.fill_(torch.nan)
            patch.setattr(served, "encode", served.changed(broken).encode)
            assert {item.id: item.source for item in worker.page().items} == dict.fromkeys(
                "BCDEF", "fallback"
            )

    worker = site.worker()
    worker.publish(site.add_model(1))
    worker.change({"id": "A", "available": False})
    check(worker)
    worker.rollback()
    check(worker)
    worker.activate(1)
    check(worker)
    worker.close()
    check(site.worker())


def test_one_bad_change_refuses_the_call(site):
    worker = site.worker()
    before = site.store().feed.state()
    with pytest.raises(InvalidInput, match=r"items\[1\].*did you mean 'price'"):
        worker.write([{"id": "A", "available": False}, {"id": "B", "prize": 1}])
    assert site.store().feed.state() == before


def test_an_older_change_is_dropped_even_after_a_build_and_a_restart(site):
    worker = site.worker()
    worker.change({"id": "A", "price": 10}, {"id": "B", "_delete": True})
    worker.activate(1)
    worker.activate(1)
    worker.close()
    worker = site.worker()
    late = {"_as_of": "2020-01-01", "price": 99}
    worker.change({"id": "A", **late}, {"id": "B", "available": True, **late})
    assert worker.catalog()["A"]["price"] == 10 and "B" not in worker.catalog()


def test_attributes_are_added_and_only_retyped_on_request(site):
    first, second = site.worker(), site.worker()
    first.change_schema({"size": "number"})
    second.change({"id": "A", "size": 9})
    assert second.served("size = 9") == {"A"}
    with pytest.raises(InvalidInput, match="only `feed push --replace`"):
        first.change_schema({"size": "text"})
    first.change_schema({"size": "text"}, retype=True)
    second.change({"id": "B", "size": "XL"})
    second.activate(1)
    assert second.served("size IS NOT NULL") == second.served("size = 'XL'") == {"B"}


def test_raw_entries_apply_as_far_as_they_can_be_read(on_redis):
    worker = on_redis.worker()
    on_redis.xadd(id="A", price="9.5", colour="red")
    on_redis.xadd(id="B", price="cheap", kind="")
    on_redis.xadd(id="C", available="perhaps")
    on_redis.xadd(id=b"\xff", price=1)
    on_redis.xadd(_batch="[" * 100_000)
    on_redis.xadd(_schema='{"price": "text"}')
    on_redis.xadd(_replaced="then")
    worker.reach(on_redis.xadd(id="D", available="false"))
    catalog, status = worker.catalog(), worker.status()
    assert catalog["A"]["price"] == 9.5 and catalog["B"] == {"available": True, "kind": None, "price": None}
    assert worker.served() == set("ABEF")
    assert [found.item_id for found in status.recent_rejections] == ["A", "B", "C", "", "", "", ""]
    worker.activate(1)
    assert worker.status().rejected_entries == worker.events.count(("entry", "rejected")) == 7


def test_one_entry_can_exhaust_neither_the_workers_nor_the_status(on_redis):
    worker, wide = on_redis.worker(), dict.fromkeys(map(str, range(999)), "text")
    with pytest.raises(InvalidInput, match="1,001 attributes, and the limit is 1,000"):
        worker.change_schema(wide)
    on_redis.xadd(_schema=json.dumps(wide))
    worker.reach(on_redis.xadd(id="x" * 100_000, **wide))
    assert list(worker.snapshot.catalog.schema) == ["kind", "price"]
    rejections = worker.status().recent_rejections
    assert len(rejections) == 2 and len(str(rejections)) < 1000


def test_entries_from_before_the_seed_apply_on_top_of_it(on_redis):
    on_redis.xadd(id="A", available="false")
    assert on_redis.worker().served() == ALL - {"A"}


def test_a_worker_is_ready_only_once_it_has_caught_up(on_redis):
    on_redis.worker().close()
    with on_redis.client.pipeline() as pipeline:
        for price in range(1500):
            pipeline.xadd(on_redis.feed, {"id": "A", "price": price})
        last = pipeline.execute()[-1]
    worker = on_redis.unstarted()
    assert worker.why_unready()
    with pytest.raises(NotReady):
        worker.write([{"id": "A"}])
    worker.start()
    assert worker.has_applied(last) and worker.why_unready() is None
    assert worker.served("price = 1499") == {"A"}


def test_a_wait_for_a_position_that_never_comes_ends_with_the_worker(site):
    worker = site.worker()
    waiting = worker.when_applied("99999999999999-0")
    worker.close()
    assert isinstance(waiting.exception(0), NotReady)


def test_a_page_sees_all_of_a_call_or_none_of_it_while_versions_swap(site):
    worker, done, pages = site.worker(), threading.Event(), []
    worker.change({"id": "A", "available": False})

    def ask():
        while not done.wait(0.001):
            pages.append(worker.served("id IN ('A', 'B')"))

    asking = threading.Thread(target=ask)
    asking.start()
    swapping = threading.Thread(target=lambda: [worker.activate(1) for _ in range(3)])
    swapping.start()
    on = True
    while swapping.is_alive():
        worker.change({"id": "A", "available": on}, {"id": "B", "available": not on})
        assert worker.served("id IN ('A', 'B')") == {"A" if on else "B"}
        on = not on
    done.set()
    asking.join()
    assert worker.snapshot.version == 4 and {len(page) for page in pages} == {1}


def test_the_embedded_builder_brings_in_a_new_item(tmp_path):
    with Site(tmp_path) as site:
        worker = site.worker(build=EAGER)
        worker.change(new_item("G"))
        eventually(lambda: "G" in worker.served())
