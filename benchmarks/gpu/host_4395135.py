"""The baseline of `benchmarks.gpu.host`, which runs this file on a checkout of that commit.

It times one turn for each line that it reads.
"""

import sys
from functools import partial

import tape

from benchmarks.gpu.engine import make_requests, pages
from espalier.catalog.table import ItemTable
from espalier.engine.index import build_index
from espalier.engine.snapshot import Snapshot
from espalier.training.synthetic import make_shop, random_model

size, count = map(int, sys.argv[1:])
items = make_shop(size, users=1).items.select(["id", "available", "price", "on_sale", "category"])
model = random_model(items["id"], device=tape.DEVICE)
with tape.unchecked():
    snapshot = Snapshot(model, build_index(model, ItemTable.from_arrow(items)), device=tape.DEVICE)
batch, _ = tape.record(snapshot.kernel, partial(pages, snapshot, make_requests(items, count)))
tape.collect_as_a_worker()
for _ in sys.stdin:
    print(tape.turn_seconds(batch), flush=True)
