"""An index that is made from the last one equals one that is made from nothing."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from espalier.catalog.apply import apply_changes
from espalier.catalog.changes import Change
from espalier.catalog.table import Catalog
from espalier.catalog.values import DAY, now_micros
from espalier.engine.snapshot import Snapshot
from espalier.versions.reindex import reindex
from tests.inventory.workers import CATALOG, model

# How many days ago each ID was deleted, if it was.
arrivals = st.dictionaries(st.text("AFa\0é😀", min_size=1, max_size=3), st.sampled_from([None, None, 29, 31]))


@settings(max_examples=40)
@given(rounds=st.lists(arrivals, min_size=1, max_size=3))
def test_ids_keep_their_order_and_tombstones_last_30_days(rounds):
    snapshot, now = Snapshot.of(model(), Catalog.from_arrow(CATALOG)), now_micros()
    tied = tuple(model().known.sids[0].tolist())
    for number, arrived in enumerate(rounds):
        items = snapshot.catalog
        changes = [
            Change(f"{id}{number}", delete=days is not None, sid=tied, as_of=now - (days or 0) * DAY)
            for id, days in arrived.items()
        ]
        apply_changes(items, changes, now, model().sid_map)
        expired = {f"{id}{number}" for id, days in arrived.items() if days == 31}
        snapshot = Snapshot(*reindex(snapshot, {"default": model()}))
        ids, index = snapshot.catalog.ids(np.arange(len(snapshot.catalog))), snapshot.default.index
        assert set(ids) == set(items.ids(np.arange(len(items)))) - expired
        assert snapshot.catalog.ids(index.order.rows(np.argsort(index.id_rank))) == sorted(
            snapshot.catalog.ids(np.flatnonzero(~snapshot.catalog.deleted)), key=str.encode
        )
