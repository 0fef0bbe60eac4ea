"""Changes, builds, rollbacks, restarts and requests in any order, against a dict."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from espalier.errors import Conflict
from espalier.versions.settings import BuildPolicy
from tests.inventory.workers import ALL, CATALOG, Site, model

IDS = "ABCDEFGH"  # The models know A to F. G and H bring a `_sid`, which holds for its model only.
MANUAL = BuildPolicy(debounce=600, max_delay=600, keep_versions=2, keep_hours=0)
CHECKPOINT = BuildPolicy(debounce=600, max_delay=600, max_changes=0, keep_versions=2, keep_hours=0)
FILTERS = {
    None: lambda item: True,
    "kind = 'shoes'": lambda item: item["kind"] == "shoes",
    "NOT price < 4": lambda item: item["price"] is not None and item["price"] >= 4,
}

ids = st.sampled_from(IDS)
fields = {
    "available": st.booleans(),
    "kind": st.sampled_from(["shoes", "bags", None]),
    "price": st.sampled_from([1, 9, None]),
}
changes = st.one_of(
    st.fixed_dictionaries({"id": ids}, optional=fields),
    st.fixed_dictionaries({"id": ids, **fields, "available": st.just(True)}),
    st.fixed_dictionaries({"id": ids, "_delete": st.just(True)}),
)


class Shop(RuleBasedStateMachine):
    def __init__(self, folder, redis):
        super().__init__()
        self.site = Site(Path(tempfile.mkdtemp(dir=folder)), redis)
        self.workers = [self.site.worker(build=MANUAL) for _ in range(2)]
        self.builder = self.site.builder(CHECKPOINT)
        self.position = "0-0"

        self.items = {row.pop("id"): {"available": True, **row} for row in CATALOG.to_pylist()}
        self.models = [0]  # The active one, and then those that rollbacks return to.
        self.given = {}  # For G and H, the models under which a `_sid` was logged.
        self.placed, self.version = set(ALL), 1
        self.named, self.built = (
            set(),
            set(),
        )  # The IDs that changes have named, by now and by the last build.

    def teardown(self):
        self.site.close()

    @rule(batch=st.lists(changes, min_size=1, max_size=4), by=st.integers(0, 1))
    def change(self, batch, by):
        records = []
        for change in batch:
            self.named.add(id := change["id"])
            records.append(change if id in ALL else change | {"_sid": model().known.sids[0].tolist()})
            if "_delete" in change:
                self.items.pop(id, None)
                continue
            if id in ALL and id not in self.items and not change.keys() & {"kind", "price"}:
                continue  # Stock alone undoes no deletion.
            if id not in self.items:
                self.given.pop(id, None)
            item = self.items.setdefault(id, {"available": False, "kind": None, "price": None})
            item.update({name: change[name] for name in fields if name in change})
            self.given.setdefault(id, set()).add(self.models[0])
        self.position = self.workers[by].write(records)

    @rule(id=st.sampled_from("ABCDEF"))
    def late_change(self, id):
        """It loses to the change before it, which the dict has already."""
        self.change([{"id": id, "price": 5}], 0)
        self.position = self.workers[1].write([{"id": id, "price": 0, "_as_of": "2020-01-01"}])

    @rule()
    def build(self):
        self.builder.step()
        self._built(self.models)

    @rule(seed=st.integers(0, 2))
    def publish(self, seed):
        self.workers[0].publish(self.site.add_model(seed), force=True)
        self._built([seed, *(other for other in self.models if other != seed)])

    @precondition(lambda self: len(self.models) > 1)
    @rule()
    def roll_back(self):
        self.workers[1].rollback(force=True)
        self._built(self.models[1:])

    @precondition(lambda self: len(self.models) == 1)
    @rule()
    def roll_back_too_far(self):
        with pytest.raises(Conflict):
            self.workers[1].rollback()

    @rule(which=st.integers(0, 1))
    def restart(self, which):
        self.workers[which].close()
        self.workers[which] = self.site.worker(build=MANUAL)
        self.builder = self.site.builder(CHECKPOINT)

    @invariant()
    def every_worker_agrees_with_the_dict(self):
        for worker in self.workers:
            worker.reach(self.position)
            worker.reach_version(self.version)
            status = worker.status()
            assert (status.version, status.feed_gap, status.rejected_entries) == (self.version, False, 0)
            assert worker.snapshot.default.model.sid_map == model(self.models[0]).sid_map
            assert worker.catalog() == self.items
            for filter, passes in FILTERS.items():
                eligible = {id for id, item in self.items.items() if item["available"] and passes(item)}
                assert worker.served(filter) == eligible & self._servable()

    def _servable(self):
        """An item that a build has left unplaced waits for the next. Others need only a SID."""
        given = {id for id, seeds in self.given.items() if self.models[0] in seeds}
        return self.placed | (given - self.built)

    def _built(self, models):
        self.built = set(self.named)
        if models[0] != self.models[0]:
            self.placed = set(ALL)
        self.placed |= {id for id, seeds in self.given.items() if models[0] in seeds}
        self.models, self.version = models, self.version + 1


@pytest.mark.parametrize("log", ["embedded", "redis"])
def test_any_order_of_events_leaves_every_worker_with_the_dicts_catalog(log, tmp_path, shared_redis):
    run_state_machine_as_test(
        lambda: Shop(tmp_path, shared_redis if log == "redis" else None),
        settings=settings(max_examples=4, stateful_step_count=20),
    )
