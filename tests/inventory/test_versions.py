"""Building, swapping, rolling back and keeping versions."""

import gc
import json
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

from espalier.errors import Conflict, Damaged, InvalidInput, NotFound
from espalier.experiments import lifecycle
from espalier.experiments.assignment import Assignment
from espalier.feed.base import Position
from espalier.feed.cursor import Cursor
from espalier.feed.lease import Busy, Fenced
from espalier.folders import write_manifest
from espalier.models.builtin.model import BuiltinModel
from espalier.versions.build import BuildPlan, build, building
from espalier.versions.folder import Version
from espalier.versions.messages import Arm, Experiment, NewExperiment
from espalier.versions.replica import Replica
from espalier.versions.retention import retained
from espalier.versions.seed import unindexed
from espalier.versions.settings import BuildPolicy
from tests.inventory.workers import ALL, Site, eventually, model, new_item
from tests.support.engine import ask
from tests.support.shop import trained_shop


def sids(worker):
    snapshot = worker.snapshot
    rows = snapshot.default.order.rows()
    return dict(
        zip(snapshot.catalog.ids(rows), snapshot.default.index.placement.sids[rows].tolist(), strict=True)
    )


def counts(worker):
    status = worker.status()
    return status.indexed, status.pending, status.unplaced


def test_a_new_item_is_placed_by_its_content_and_moves_no_other(on_redis):
    shop = trained_shop()
    worker, builder = on_redis.worker(model=shop.model_path, items=shop.items_path), on_redis.builder()
    before = sids(worker)
    worker.change(
        shop.items.to_pylist()[0] | {"id": "new", "available": True}, {"id": "item-1", "title": "kettle"}
    )
    assert (counts(worker), worker.status().newcomers, worker.served("id = 'new'")) == (
        (301, 0, 0),
        1,
        {"new"},
    )
    builder.step()
    worker.reach_version(2)
    assert (counts(worker), worker.status().newcomers, worker.served("id = 'new'")) == (
        (301, 0, 0),
        0,
        {"new"},
    )
    after = sids(worker)
    assert after.pop("new") not in before.values() and after == before


def test_an_unplaced_item_waits_for_a_sid_of_the_active_map(on_redis):
    worker, builder = on_redis.worker(), on_redis.builder(BuildPolicy(debounce=0))
    worker.change({"id": "G", "available": True}, new_item("H", _sid_map="another"))
    builder.step()
    worker.reach_version(2)
    assert counts(worker) == (6, 0, 2)
    worker.change({"id": "G", "price": 1})
    builder.step()
    assert len(worker.versions()) == 2
    worker.change(new_item("G"))
    builder.step()
    worker.reach_version(3)
    assert worker.served() == ALL | {"G"} and sids(worker)["G"] == new_item("G")["_sid"]


def test_a_deleted_item_comes_back_with_its_sid_and_nothing_else(on_redis):
    worker, builder = on_redis.worker(), on_redis.builder()
    before = sids(worker)
    worker.change({"id": "A", "_delete": True})
    builder.step()
    worker.reach_version(2)
    assert worker.page(history=["A"]).unknown_ids == []
    worker.change({"id": "A", "price": 7})
    builder.step()
    worker.reach_version(3)
    assert sids(worker) == before
    assert worker.catalog()["A"] == {"available": False, "kind": None, "price": 7}


def test_builds_wait_for_a_pause_in_new_items_but_not_for_ever(on_redis):
    worker = on_redis.worker()
    worker.change(new_item("G"), {"id": "A", "price": 0})
    on_redis.builder(BuildPolicy(debounce=600, max_delay=600)).step()
    assert len(worker.versions()) == 1
    on_redis.builder(BuildPolicy(debounce=600, max_delay=0)).step()
    worker.change({"id": "A", "price": 1})
    on_redis.builder(BuildPolicy(debounce=0)).step()
    on_redis.builder(BuildPolicy(max_age=0)).step()
    assert [version.reason for version in worker.versions()] == ["checkpoint", "new items", "seed"]


def test_rollbacks_walk_back_through_models_and_keep_the_catalog(site):
    worker = site.worker()
    first, scores = worker.status().model, worker.page().items
    second, third = (worker.publish(site.add_model(seed)).model for seed in (1, 2))
    assert len({first, second, third}) == 3 and worker.page().items != scores
    worker.change({"id": "A", "price": 50})
    assert [worker.rollback().model, worker.rollback().model] == [second, first]
    assert [version.can_roll_back for version in worker.versions()] == [False, True, True, True, False]
    assert worker.page().items == scores and worker.served("price = 50") == {"A"}
    with pytest.raises(Conflict, match="no earlier model"):
        worker.rollback()
    assert (worker.activate(3).number, worker.status().model) == (6, third)
    assert worker.rollback().model == first
    assert [version.number for version in worker.versions() if version.active] == [7]
    assert worker.catalog(1)["A"]["price"] == 1


def test_a_model_that_would_leave_items_out_needs_force(site):
    worker, partial = site.worker(), site.add_model(1, "ABCDE")
    with pytest.raises(Conflict, match="cannot place 1 of 6"):
        worker.publish(partial)
    assert worker.snapshot.version == 1
    assert worker.publish(partial, force=True).unplaced == 1 and worker.served() == ALL - {"F"}


def test_a_model_that_cannot_answer_is_never_published(site, monkeypatch):
    worker, name, encode = site.worker(), site.add_model(1), BuiltinModel.encode
    monkeypatch.setattr(
        BuiltinModel,
        "encode",
        lambda self, *rest: 1 / 0 if self.sid_map == model(1).sid_map else encode(self, *rest),
    )
    with pytest.raises(Conflict, match="failed a trial request"):
        worker.publish(name)
    assert len(worker.versions()) == 1


def test_only_what_the_store_has_can_be_named(site):
    worker = site.worker()
    for name in ("0" * 16, "../models", str(site.model_path())):
        with pytest.raises(NotFound, match="no model named"):
            worker.publish(name)
    for call in (worker.activate, worker.export):
        with pytest.raises(NotFound, match="no version 9"):
            call(9)


def prepared(site):
    """A builder's store, and its plan for the next version."""
    store = site.store()
    replica = Replica.load(store, store.reconcile())
    replica.catch_up()
    return store, BuildPlan(replica, replica.version.name, replica.version.models, "test")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "does not match its checksum": lambda site, path: flip_a_bit(path / "items.arrow"),
    "id_rank.npy is missing": lambda site, path: (path / "id_rank.npy").unlink(),
    "is not JSON": lambda site, path: (path / "manifest.json").write_text("{"),
    "a copy of another version": lambda site, path: shutil.copytree(
        site.version_path(1), path, dirs_exist_ok=True
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_version_is_refused_while_the_old_one_serves(on_redis, cause):
    worker = on_redis.worker()
    worker.change({"id": "A", "available": False})
    store, plan = prepared(on_redis)
    publish = store.feed.publish

    def damage_and_publish(*given):
        DAMAGE[cause](on_redis, on_redis.version_path(2))
        return publish(*given)

    store.feed.publish = damage_and_publish
    with building(store, lambda *_: None) as holder:
        build(store, holder, plan)
    assert cause in eventually(lambda: worker.status().refused_version)
    worker.change({"id": "B", "available": False})
    late = on_redis.worker()
    for each in (worker, late):
        assert (each.served(), each.status().version, each.status().active_version) == (set("CDEF"), 1, 2)
    on_redis.builder().step()
    worker.reach_version(3)
    assert worker.served() == set("CDEF") and worker.status().refused_version is None
    assert worker.events.count(("swap", "refused")) == 1


@pytest.mark.parametrize(("models", "signed"), [("other", False), ([], True), (["../.."], True)])
def test_a_damaged_manifest_of_an_old_version_makes_retention_remove_no_model(site, models, signed):
    worker, spare = site.worker(), site.add_model(1)
    for number in (1, 2):
        worker.activate(number)
    worker.close()
    path = site.version_path(1)
    fields = json.loads((path / "manifest.json").read_bytes())
    fields["models"] = [spare] if models == "other" else models
    (path / "manifest.json").write_text(json.dumps(fields))
    if signed:
        write_manifest(path, "version", 1, {key: fields[key] for key in Version.__dataclass_fields__})
    worker = site.worker(build=BuildPolicy(keep_versions=2, keep_hours=0, keep_models=1))
    assert [version.number for version in worker.versions()] == [3, 2]
    worker.activate(3)
    assert worker.publish(spare).model == spare


def test_a_trie_from_another_sid_map_is_refused(on_redis):
    worker, (store, plan) = on_redis.worker(), prepared(on_redis)
    store.model = lambda name: model(1)
    with building(store, lambda *_: None) as holder:
        build(store, holder, replace(plan, base=unindexed(store, plan.models[0], plan.base.snapshot.catalog)))
    assert "another SID map" in eventually(lambda: worker.status().refused_version)
    assert (worker.snapshot.version, worker.served()) == (1, ALL)


def test_a_worker_does_not_start_on_a_model_that_was_exchanged(site):
    site.worker().close()
    (stored,) = (site.folder / "data/models").iterdir()
    shutil.copytree(site.model_path(1), stored, dirs_exist_ok=True)
    with pytest.raises(Damaged, match="another model"):
        site.worker()


def test_a_builder_that_lost_its_lease_or_its_parent_publishes_nothing(site):
    worker, (store, plan) = site.worker(), prepared(site)
    assert store.feed.acquire("rival", 600)
    with pytest.raises(Busy), building(store, lambda *_: None):
        pass
    with pytest.raises(Fenced, match="taken the lease"):
        build(store, "sleeper", plan)
    store.feed.release("rival")
    worker.activate(1)
    with pytest.raises(Fenced, match="has published"):
        build(store, "sleeper", plan)
    assert store.folder.names() == store.folder.published() and len(store.folder.names()) == 2


def test_two_builders_lose_nothing(on_redis):
    worker, stop = on_redis.worker(), threading.Event()
    with ThreadPoolExecutor() as pool:
        for _ in range(2):
            pool.submit(on_redis.builder().run, stop)
        try:
            for number in range(5):
                worker.change(new_item(f"new-{number}"), {"id": "A", "price": number})
                eventually(lambda: len(worker.served()) == 7 + number)  # noqa: B023
        finally:
            stop.set()
    assert on_redis.worker().catalog() == worker.catalog() and not worker.status().feed_gap


def test_workers_that_start_together_seed_once(on_redis):
    workers = [on_redis.unstarted(model=None), on_redis.unstarted(), on_redis.unstarted()]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda worker: worker.start(), workers))
    assert [worker.served() for worker in workers] == [ALL] * 3 and len(workers[0].versions()) == 1


def test_a_seed_that_is_refused_leaves_the_store_empty(tmp_path):
    with Site(tmp_path) as site:
        with pytest.raises(InvalidInput, match="give --model and --items"):
            site.worker(model=None)
        with pytest.raises(InvalidInput, match="can place none"):
            site.worker(items=site.items_path(pa.table({"id": ["x"]})))
        with pytest.raises(InvalidInput, match="does not know what is in stock: give --items"):
            site.worker(items=None)
        assert site.worker().served() == ALL


def test_a_log_and_a_folder_of_different_stores_are_refused(on_redis, tmp_path):
    on_redis.worker()
    with pytest.raises(Conflict, match="holds no store"):
        on_redis.worker(data_dir=str(tmp_path / "empty"))
    with pytest.raises(Conflict, match="belongs to the namespace"):
        on_redis.worker(namespace="another")
    on_redis.worker(data_dir=str(tmp_path / "other"), redis=None).close()
    with pytest.raises(Conflict, match="the feed belongs to store"):
        on_redis.worker(data_dir=str(tmp_path / "other"))


def test_versions_live_in_an_object_store(on_redis, monkeypatch):
    def open_apart(self, path, mode="rb", shared=MemoryFileSystem._open, **options):
        """fsspec gives all readers of a file in memory one position, which no real store does."""
        return MemoryFile(data=self.cat_file(path)) if mode == "rb" else shared(self, path, mode, **options)

    monkeypatch.setattr(MemoryFileSystem, "_open", open_apart)
    on_redis.settings = replace(on_redis.settings, data_dir=f"memory://{on_redis.settings.namespace}/shop")
    worker, builder = (
        on_redis.worker(),
        on_redis.builder(BuildPolicy(debounce=0, keep_versions=2, keep_hours=0)),
    )
    for id in "GHI":
        worker.change(new_item(id))
        builder.step()
    assert [version.number for version in worker.versions()] == [4, 3]
    worker.publish(on_redis.add_model(1), force=True)
    worker.rollback()
    assert on_redis.worker().served() == ALL | set("GHI")
    with pytest.raises(InvalidInput, match="needs --redis"):
        on_redis.worker(redis=None)


def test_old_versions_models_and_entries_are_dropped(site):
    worker = site.worker(build=BuildPolicy(keep_versions=2, keep_hours=0))
    models = [worker.publish(site.add_model(seed)).model for seed in (1, 2, 3)]
    for price in range(3):
        worker.change({"id": "A", "price": price})
        worker.activate(worker.snapshot.version)
    kept = worker.versions()
    assert [version.number for version in kept] == [7, 6, 3, 2]
    assert len(list((site.folder / "data/versions").iterdir())) == 2 * len(kept)
    assert {path.name for path in (site.folder / "data/models").iterdir()} == set(models)
    assert site.store().feed.state().first == Position.parse(kept[1].feed_position)


def test_the_version_of_each_hour_is_kept_for_a_day():
    now = datetime(2026, 1, 10, 12, 30, tzinfo=UTC)

    def kept(*minutes_ago):
        history = [
            Version(f"{n:010}", ("0" * 16,), "", Cursor(), now - timedelta(minutes=ago), "", 0, 0)
            for n, ago in enumerate(minutes_ago)
        ]
        found = retained(history, BuildPolicy(keep_versions=2), now)
        return [minutes_ago[version.number] for version in found]

    assert kept(*range(3000, -1, -10)) == [*range(30 + 23 * 60, 29, -60), 10, 0]
    assert kept(20_000, 10_000, 4, 3, 2, 1) == [10_000, 2, 1]  # The last good state before a burst.


def test_a_swap_frees_the_old_version_without_the_cycle_collector(site):
    """The server freezes what it starts with, and the collector would never look at it."""
    worker = site.worker()
    worker.served("price > 1")
    old = [
        weakref.ref(part)
        for part in (worker.snapshot, worker.snapshot.catalog, worker.snapshot.default.model)
    ]
    gc.disable()
    try:
        worker.publish(site.add_model(1))
        eventually(lambda: [part() for part in old] == [None] * 3)
    finally:
        gc.enable()
    assert len(worker.snapshot.masks.recent(9)) == 2  # The filter was warmed before the swap.


def test_a_swap_frees_an_old_version_that_a_cycle_holds(on_redis):
    worker = on_redis.worker()
    cycle, old = [worker.snapshot], weakref.ref(worker.snapshot)
    cycle.append(cycle)
    gc.disable()
    try:
        del cycle
        worker.activate(1)
        eventually(lambda: old() is None)
    finally:
        gc.enable()


def test_a_version_serves_two_models_over_one_catalog_through_changes_and_builds(on_redis):
    def both(**request):
        return [worker.served(retriever=name, **request) for name in (None, second)]

    worker, second = on_redis.worker(), on_redis.add_model(1, "ABCDE")
    store, plan = prepared(on_redis)
    with building(store, lambda *_: None) as holder:
        build(
            store,
            holder,
            replace(
                plan,
                experiments=(
                    Experiment("e", "home", [Arm(name, model=second) for name in "ab"], datetime.now(UTC)),
                ),
            ),
        )
    worker.reach_version(2)
    first_page, second_page = (worker.page(retriever=name).items for name in (None, second))
    assert first_page[0].score != second_page[0].score
    assert both(filter="price > 0") == [ALL, ALL - {"F"}]

    given = {"_sid": model(1, "ABCDE").known.sids[0].tolist(), "_sid_map": model(1, "ABCDE").sid_map}
    worker.change({"id": "A", "available": False}, new_item("G", price=7), {"id": "G", **given})
    assert both(filter="price > 0") == [set("BCDEFG"), set("BCDEG")]
    on_redis.builder().step()
    worker.reach_version(3)
    assert both(filter="price > 0") == [set("BCDEFG"), set("BCDEG")]


def test_a_model_with_a_prior_serves_new_items_but_not_another_shops_catalog(tmp_path):
    def with_prior(ids):
        plain, path = model(1, ids), tmp_path / ids
        plain.changed(plain.network.reshaped(replace(plain.network.shape, prior=0.1))).save(path)
        return path

    with Site(tmp_path) as site:
        with pytest.raises(InvalidInput, match="can place none"):
            site.worker(model=with_prior("XYZ"))
        worker, versions = site.worker(), site.versions()
        with pytest.raises(Conflict, match="nor the content of 4 of 6"):
            worker.publish(versions.add_model(with_prior("AB")))
        assert worker.publish(versions.add_model(with_prior("ABCDE"))).unplaced == 0
        assert worker.served() == ALL


@pytest.mark.parametrize("repair", ["builder", "publish"])
def test_the_repair_of_a_damaged_version_keeps_its_start_of_an_experiment(on_redis, repair):
    worker, second = on_redis.worker(), on_redis.add_model(1)
    new = NewExperiment("e", "home", [Arm("a"), Arm("b", model=second)])
    worker.switch(lambda active: lifecycle.started(new, active), "start")
    worker.close()
    (on_redis.version_path(2) / "items.arrow").write_bytes(b"damaged")
    worker = on_redis.worker()
    on_redis.builder().step() if repair == "builder" else worker.activate(1)
    worker.reach_version(3)
    assert [each.name for each in worker.version.experiments] == ["e"] and worker.served(
        retriever=second
    ) == ALL


def test_no_user_is_put_in_an_arm_whose_model_cannot_serve_their_shelf(on_redis):
    def start(name, shelf):
        new = NewExperiment(name, name, [Arm("a"), Arm("b", shelf=shelf)])
        return worker.switch(lambda active: lifecycle.started(new, active), "start").experiments[-1]

    worker = on_redis.worker()  # Its model has no content.
    with pytest.raises(InvalidInput, match="this model has none"):
        start("first", "similar")
    running = Assignment(start("second", "together"), worker.snapshot.catalog.schema)
    asked = [{"anchors": ["A"]}, {}, {"anchors": ["A"], "shelf": "similar"}, {"shelf": "trending"}]
    assert [running.covers(ask(**each).asked, worker.snapshot) for each in asked] == [
        True,
        False,
        False,
        True,
    ]
