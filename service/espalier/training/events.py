"""Users' histories, and how they are divided into training, validation and test events."""

import zlib
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools, Ints
from espalier.errors import InvalidInput

_TEST_SHARE, _VALIDATION_SHARE = 0.1, 0.05  # Of all events, in a split by time.
_SPARED_SHARE, _MAX_SPARED = 0.1, 5000  # Of users, who give up one event when nothing is held out.


class Split(StrEnum):
    LAST = "last"  # Each user's last event is the test, and the one before validates.
    TIME = "time"  # The newest events of all are the test, and those just before validate.


@dataclass(frozen=True)
class EventLog:
    """Every event, by user and then by time. An event is named by its position here."""

    catalog: pa.Table  # The item table, and then a blank row for each item that only the events name.
    items: Ints  # int32 [events]: rows of the catalog.
    firsts: Ints  # int64 [events]: the position of the same user's first event.
    order: Ints  # int64 [events]: the time, or else the row in the file.
    fingerprints: Ints  # int64 [events]: a hash that recognises the event in another file.

    @classmethod
    def of(cls, events: pa.Table, items: pa.Table | None = None) -> Self:
        if not len(events):
            raise InvalidInput("there are no events")
        users, named = (events[name].combine_chunks().dictionary_encode() for name in ("user", "item"))
        catalog = pa.table({"id": named.dictionary.cast(pa.string())})
        if items is not None:
            unlisted = catalog.filter(pc.invert(pc.is_in(catalog["id"], items["id"])))
            catalog = pa.concat_tables([items, unlisted], promote_options="default")
        timed = "time" in events.column_names
        order = events["time"].cast(pa.int64()).to_numpy() if timed else np.arange(len(events))
        rows = np.lexsort((order, users.indices.to_numpy()))
        user, item, order = users.indices.to_numpy()[rows], named.indices.to_numpy()[rows], order[rows]
        firsts = np.searchsorted(user, user)
        moment = order if timed else np.arange(len(rows)) - firsts
        fingerprints = _mix(
            _mix(_checksums(users.dictionary)[user] << 32 | _checksums(named.dictionary)[item]) + moment
        )
        return cls(
            catalog,
            pc.index_in(named.dictionary, catalog["id"]).to_numpy()[item],
            firsts,
            order,
            fingerprints,
        )

    def __len__(self) -> int:
        return len(self.items)

    def history(self, event: int) -> Ints:
        """The items that the same user had before `event`, oldest first."""
        return self.items[self.firsts[event] : event]

    def repeats(self, cases: Ints) -> Bools:
        """Whether each of these events is of an item that its user had before."""
        return np.array([self.items[case] in self.history(case) for case in cases], bool)

    def without_content(self) -> Self:
        return replace(self, catalog=self.catalog.select(["id"]))

    def only(self, kept: Bools) -> Self:
        users = self.firsts[kept]
        return type(self)(
            self.catalog,
            self.items[kept],
            np.searchsorted(users, users),
            self.order[kept],
            self.fingerprints[kept],
        )

    def with_items(self, rows: Ints) -> Self:
        """The same events over a catalog of `rows`, in that order. It must cover them all."""
        moved = np.full(len(self.catalog), -1, np.int32)
        moved[rows] = np.arange(len(rows))
        return replace(self, catalog=self.catalog.take(rows), items=moved[self.items])


@dataclass(frozen=True)
class Division:
    training: Bools  # [events]
    validation: Ints  # Positions of events. Each has a history.
    test: Ints


def divide(events: EventLog, split: Split | None) -> Division:
    """With no split there is no test, and validation takes the last event of a few users."""
    position = np.arange(len(events))
    before = position - events.firsts
    after = np.searchsorted(events.firsts, events.firsts, side="right") - 1 - position
    if split is Split.TIME:
        cuts = np.quantile(
            events.order, [1 - _TEST_SHARE - _VALIDATION_SHARE, 1 - _TEST_SHARE], method="lower"
        )
        test = events.order > cuts[1]
        validation = (events.order > cuts[0]) & ~test
    elif split is Split.LAST:
        test, validation = (after == 0) & (before > 0), (after == 1) & (before > 0)
    else:
        test, validation = np.zeros((2, len(events)), bool)
        lasts = np.flatnonzero((after == 0) & (before > 0))
        # By their hashes, so that a refresh does not validate on events that an earlier run learned.
        lasts = lasts[np.argsort(_mix(events.fingerprints[lasts]))]
        validation[lasts[: min(int(_SPARED_SHARE * len(lasts)), _MAX_SPARED)]] = True
    return Division(
        ~(test | validation), np.flatnonzero(validation & (before > 0)), np.flatnonzero(test & (before > 0))
    )


def sample(positions: Ints, most: int) -> Ints:
    """At most `most` of `positions`: the same ones each time."""
    return np.sort(np.random.default_rng(0).permutation(positions)[:most])


def newest_items(catalog: pa.Table, share: float) -> Bools:
    """The newest `share` of the catalog by `added`. An item with a blank there is never among them."""
    if not 0 < share < 1:
        raise InvalidInput(f"--cold takes a share between 0 and 1, such as 0.02, not {share}")
    if "added" not in catalog.column_names or not pa.types.is_timestamp(catalog["added"].type):
        raise InvalidInput("--cold needs --items with a column of dates named added")
    dated = len(catalog) - catalog["added"].null_count
    newest_first = pc.array_sort_indices(catalog["added"], order="descending").to_numpy()
    cold = np.zeros(len(catalog), bool)
    cold[newest_first[: min(int(share * len(catalog)), dated)]] = True
    if not cold.any():
        raise InvalidInput(f"--cold {share} selects none of the {dated} items that have a date in added")
    return cold


def _checksums(strings: pa.Array) -> Ints:
    return np.array([zlib.crc32(text.encode()) for text in strings.to_pylist()], np.int64)


def _mix(values: Ints) -> Ints:
    """Scramble integers into 53 bits, which JSON holds exactly."""
    product = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    product = (product ^ product >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return np.asarray(product >> np.uint64(11), np.int64)
