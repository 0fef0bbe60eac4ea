"""Users' histories, and how they are divided into training, validation and test events."""

import zlib
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Bools, Floats, Ints
from espalier.catalog.event_types import NEGATIVE_TYPES, type_key, usual_name
from espalier.catalog.schema import shown
from espalier.errors import InvalidInput
from espalier.files.event_rows import is_negative
from espalier.models.base import EARLIEST_DATE
from espalier.training.cases import Cases

_TEST_SHARE, _VALIDATION_SHARE = 0.1, 0.05  # Of all events, in a split by time.
_SPARED_SHARE, _MAX_SPARED = 0.1, 5000  # Of users, who give up one order when nothing is held out.
_MOST_NAMED = 12  # Types in a message.


class Split(StrEnum):
    LAST = "last"  # Each user's last event is the test, and the one before validates.
    TIME = "time"  # The newest events of all are the test, and those just before validate.
    BASKET = "basket"  # Each user's last order is the test, and the one before validates.


@dataclass(frozen=True)
class EventLog:
    """Every event of a positive type, by user and then by time. An event is named by its position here.

    A user's events with one time are one order. Its lines are sorted by a hash, so their sequence in the
    file leaves no trace. A guest's order is a user of its own.
    """

    catalog: pa.Table  # The item table, and then a blank row for each item that only the events name.
    items: Ints  # int32 [events]: rows of the catalog.
    firsts: Ints  # int64 [events]: the position of the same user's first event.
    orders: Ints  # int64 [events]: the position of the same order's first line.
    order: Ints  # int64 [events]: the time, or else the row in the file at which the event's order begins.
    fingerprints: Ints  # int64 [events]: a hash that recognises the event in another file.
    types: Ints  # int32 [events]: places in `type_names`.
    type_names: tuple[str, ...]  # "" for no type, and then the others in sorted order.
    times: Ints | None  # int64 microseconds [events]. None if there are no times, or they are no clock's.
    guests: Bools  # [events]: the lines of guests' orders. They are learned from, and never tested.
    rows: Ints  # int64 [events]: rows of the table that the log was made of.

    @classmethod
    def of(cls, events: pa.Table, items: pa.Table | None = None) -> Self:
        """`events` has `user` and `item`, and may have `time`, `type` and `order`, the order's number."""
        kept = np.arange(len(events))
        if "type" in events.column_names:
            positive = ~is_negative(events["type"])
            events, kept = events.filter(positive), kept[positive]
        if not len(events):
            raise InvalidInput("there are no events")
        user, user_checksums = _users(events)
        named = events["item"].combine_chunks().dictionary_encode()
        item = named.indices.to_numpy()
        types, type_names = _types(events)
        timed = "time" in events.column_names
        order = events["time"].cast(pa.int64()).to_numpy() if timed else _order_rows(events, user)

        rows = np.lexsort((order, user))
        user, order = user[rows], order[rows]
        firsts = np.searchsorted(user, user)
        begins = np.append(True, (np.diff(user) != 0) | (np.diff(order) != 0))
        numbers = begins.cumsum() - 1
        orders = np.flatnonzero(begins)[numbers]
        first_rows = rows[orders]  # The sort is stable, so this is where each order begins in the file.
        who_and_what = user_checksums[user] << 32 | _checksums(named.dictionary)[item[rows]]
        fingerprints = _mix(_mix(who_and_what) + (order if timed else orders - firsts))
        lines = np.lexsort((types[rows], fingerprints, numbers))
        rows, fingerprints = rows[lines], fingerprints[lines]

        # Items that only the events name are listed as the file has them, with each order's lines sorted.
        as_met = pc.unique(pa.array(item[rows][np.argsort(first_rows, kind="stable")]))
        catalog = pa.table({"id": named.dictionary.take(as_met).cast(pa.string())})
        if items is not None:
            unlisted = catalog.filter(pc.invert(pc.is_in(catalog["id"], items["id"])))
            catalog = pa.concat_tables([items, unlisted], promote_options="default")
        listed = pc.index_in(named.dictionary, catalog["id"]).to_numpy()[item[rows]]
        times = order if timed and np.median(order) >= EARLIEST_DATE else None
        guests = events["user"].is_null().to_numpy()[rows]
        types, rows = types[rows], kept[rows]
        return cls(
            catalog, listed, firsts, orders, order, fingerprints, types, type_names, times, guests, rows
        )

    def __len__(self) -> int:
        return len(self.items)

    def history(self, event: int) -> Ints:
        """The items that the same user had before `event`, oldest first."""
        return self.items[self.firsts[event] : event]

    def has_baskets(self) -> bool:
        """Whether any order has more than one line."""
        return bool((self.orders != np.arange(len(self))).any())

    def seconds(self) -> Floats:
        """Each event's date, or NaN where it has none, such as a placeholder in 1900."""
        times = np.zeros(len(self)) if self.times is None else self.times
        return np.where(times >= EARLIEST_DATE, times / 1e6, np.nan)

    def of_type(self, *names: str) -> Bools:
        return np.isin(self.type_names, names)[self.types]

    def type_named(self, goal: str) -> str:
        """The log's own spelling of the type that a user asks to predict."""
        if usual_name(goal) in NEGATIVE_TYPES:
            raise InvalidInput(f"--goal {shown(goal)} is a negative type, which no model predicts")
        names = {type_key(name): name for name in self.type_names if name}
        if name := names.get(type_key(usual_name(goal))):
            return name
        found = f"their types are {', '.join(map(shown, list(names.values())[:_MOST_NAMED]))}"
        advice = found if names else "they have no types, so name their column with --type-column"
        raise InvalidInput(f"--goal {shown(goal)} is the type of none of the events; {advice}")

    def through_last(self, marked: Bools) -> Bools:
        """All events but those that follow the order with their user's last `marked` one."""
        last = np.full(len(self), -1)
        np.maximum.at(last, self.firsts[marked], self.orders[marked])
        return np.asarray((last[self.firsts] < 0) | (self.orders <= last[self.firsts]))

    def cases(self, wanted: Ints, cuts: Ints | None = None) -> Cases:
        """The events at `wanted`, each predicted from its place in `cuts`, or by default from just before it.

        Neighbours with the same cut are one case.
        """
        cuts = wanted if cuts is None else cuts
        starts = np.flatnonzero(np.diff(cuts, prepend=-1))
        return Cases(cuts[starts], np.append(starts, len(wanted)), wanted, self.items[wanted])

    def repeats(self, cases: Cases) -> Floats:
        """For each case, the share of its wanted items that its user had before."""
        pairs, earliest = np.unique(self.firsts << 32 | self.items, return_index=True)
        numbers, places = cases.distinct()
        wanted = self.firsts[cases.positions[places]] << 32 | cases.items[places]
        had = earliest[np.searchsorted(pairs, wanted)] < cases.cuts[numbers]
        return np.asarray(np.bincount(numbers, had) / np.bincount(numbers))

    def without_content(self) -> Self:
        return replace(self, catalog=self.catalog.select(["id"]))

    def only(self, kept: Bools) -> Self:
        users, orders = self.firsts[kept], self.orders[kept]
        return replace(
            self,
            items=self.items[kept],
            firsts=np.searchsorted(users, users),
            orders=np.searchsorted(orders, orders),
            order=self.order[kept],
            fingerprints=self.fingerprints[kept],
            types=self.types[kept],
            times=None if self.times is None else self.times[kept],
            guests=self.guests[kept],
            rows=self.rows[kept],
        )

    def with_items(self, rows: Ints) -> Self:
        """The same events over a catalog of `rows`, in that order. It must cover them all."""
        moved = np.full(len(self.catalog), -1, np.int32)
        moved[rows] = np.arange(len(rows))
        return replace(self, catalog=self.catalog.take(rows), items=moved[self.items])


@dataclass(frozen=True)
class Division:
    training: Bools  # [events]
    validation: Cases  # Each has a history.
    test: Cases

    def wanting(self, events: Bools) -> Self:
        """Narrowed to the events that `events` marks, such as those of a goal. Training stays as it is."""
        return replace(self, validation=self.validation.wanting(events), test=self.test.wanting(events))


def divide(events: EventLog, split: Split | None) -> Division:
    """With no split there is no test, and validation takes the last order of a few users."""
    position = np.arange(len(events))
    cuts = position if split in (Split.LAST, Split.TIME) else events.orders
    follows = (cuts > events.firsts) & ~events.guests
    steps = (cuts == position).cumsum()  # A step is an event or an order, whichever is held out whole.
    after = steps[np.searchsorted(events.firsts, events.firsts, side="right") - 1] - steps
    if split is Split.TIME:
        limits = np.quantile(
            events.order, [1 - _TEST_SHARE - _VALIDATION_SHARE, 1 - _TEST_SHARE], method="lower"
        )
        test = events.order > limits[1]
        validation = (events.order > limits[0]) & ~test
    elif split is not None:
        test, validation = (after == 0) & follows, (after == 1) & follows
    else:
        lasts = np.flatnonzero((after == 0) & follows & (cuts == position))
        # By their hashes, so that a refresh does not validate on events that an earlier run learned.
        lasts = lasts[np.argsort(_mix(events.fingerprints[lasts]))]
        spared = lasts[: min(int(_SPARED_SHARE * len(lasts)), _MAX_SPARED)]
        test, validation = np.zeros(len(events), bool), np.isin(cuts, spared)
    held_out = (np.flatnonzero(part & follows) for part in (validation, test))
    return Division(~(test | validation), *(events.cases(wanted, cuts[wanted]) for wanted in held_out))


def sample(cases: Cases, most: int) -> Cases:
    """At most `most` of `cases`: the same ones each time."""
    return cases[np.sort(np.random.default_rng(0).permutation(len(cases))[:most])]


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


def _users(events: pa.Table) -> tuple[Ints, Ints]:
    """Each row's user as a number, and each user's checksum. Guests go by order, or else by row."""
    names = events["user"].cast(pa.string())
    if names.null_count:
        own = pa.array(np.arange(len(events))).cast(pa.string())
        # A till may use a number again, so the time is part of the name. No user's has a null character.
        if "order" in events.column_names:
            parts = [
                events[name].cast(pa.string()) for name in ("order", "time") if name in events.column_names
            ]
            own = pc.coalesce(pc.binary_join_element_wise("order", *parts, "\0"), own)
        names = pc.coalesce(names, pc.binary_join_element_wise("guest", own, "\0"))
    users = names.combine_chunks().dictionary_encode()
    return users.indices.to_numpy(), _checksums(users.dictionary)


def _types(events: pa.Table) -> tuple[Ints, tuple[str, ...]]:
    if "type" not in events.column_names:
        return np.zeros(len(events), np.int32), ("",)
    given = events["type"].cast(pa.string()).fill_null("")
    names = tuple(sorted({"", *given.unique().to_pylist()}))
    return pc.index_in(given, pa.array(names)).to_numpy(), names


def _order_rows(events: pa.Table, user: Ints) -> Ints:
    """For each row, the first with the same user and order number. A row with no number stands alone."""
    rows = np.arange(len(events))
    if "order" not in events.column_names:
        return rows
    number = events["order"].combine_chunks().dictionary_encode().indices.fill_null(-1).to_numpy()
    _, first, group = np.unique(
        user.astype(np.int64) << 32 | number + 1, return_index=True, return_inverse=True
    )
    return np.where(number < 0, rows, first[group])


def _checksums(strings: pa.Array) -> Ints:
    return np.array([zlib.crc32(text.encode()) for text in strings.to_pylist()], np.int64)


def _mix(values: Ints) -> Ints:
    """Scramble integers into 53 bits, which JSON holds exactly."""
    product = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    product = (product ^ product >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return np.asarray(product >> np.uint64(11), np.int64)
