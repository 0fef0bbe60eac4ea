"""Snapshots of hand-made catalogs, under a model that is a table look-up."""

import numpy as np
import pyarrow as pa

from espalier.catalog.table import Catalog
from espalier.models.base import Model, Placement
from tests.support.engine import unsorted
from tests.support.tables import TableDecoder


class TableModel(Model):
    """`sids` maps IDs to SIDs. A history's length picks one of the table's owners."""

    window, sid_map = 3, "table"

    def __init__(self, sids, decoder):
        self.sids, self.decoder = sids, decoder
        self.vocab_sizes = (decoder.table.shape[3],) * decoder.table.shape[1]
        self.histories = []

    def place(self, items, taken=None, given=None):
        nowhere = [-1] * len(self.vocab_sizes)
        sids = np.array([self.sids.get(id, nowhere) for id in items["id"].to_pylist()], np.int32)
        return Placement(sids)

    def encode(self, placement, contexts):
        histories = [context.history for context in contexts]
        self.contexts = contexts
        self.histories = [placement.sids[rows].tolist() for rows in histories]
        return TableDecoder(self.decoder.table[[len(rows) % len(self.decoder.table) for rows in histories]])

    def save(self, path):
        raise NotImplementedError


def snapshot_of(model, **columns):
    table = pa.table({"id": columns["id"], "available": [True] * len(columns["id"])} | columns)
    snapshot = unsorted(model, Catalog.from_arrow(table))
    snapshot.version, snapshot.feed_position = 7, "p"
    return snapshot
