"""What the engine and the builder ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from espalier.arrays import Bools, Floats, Ints, read_array, spread
from espalier.errors import Damaged
from espalier.search.decoder import Decoder
from espalier.search.query import Query, Result


@dataclass(frozen=True, eq=False)
class Placement:
    """Where one model puts a catalog's rows. A model that needs more about them keeps it in a subclass."""

    sids: Ints  # int32 [rows, depth]. A short SID is padded with -1, and an unplaced item is all -1.

    @property
    def placed(self) -> Bools:
        return np.asarray(self.sids[:, 0] >= 0)

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, field.name).nbytes for field in fields(self))

    def take(self, rows: Ints) -> Self:
        return replace(self, sids=self.sids[rows])

    def extend(self, other: Self) -> Self:
        return replace(self, sids=np.concatenate([self.sids, other.sids]))

    def spread(self, at: Bools) -> Self:
        """With its rows at the places that `at` marks, and unplaced rows between them."""
        return replace(self, sids=spread(self.sids, at))

    def write(self, folder: Path) -> None:
        for field in fields(self):
            np.save(folder / f"placement.{field.name}.npy", getattr(self, field.name))


NO_TIME = -(2**63)
# An earlier time than this one, in 1979, is no date. It numbers an order or a row, and gives a sequence.
EARLIEST_DATE = 300_000_000 * 1_000_000


@dataclass(slots=True)
class Context:
    """All that a model is told of one request: its events of positive types whose items are placed.

    They are the newest that fit the model's window, and then the rest of the oldest one's order, so that a
    model can make the cut without regard to the sequence of an order's lines.
    """

    history: Ints  # int64 rows of the placement, oldest first.
    exact: bool = False  # If set, scores have no tolerance.
    types: Sequence[str | None] | None = None  # One for each event, unless no event has a type.
    times: Ints | None = None  # int64 microseconds or NO_TIME, unless no event has a time. They never fall.
    goal: str | None = None  # The type of event to predict.
    at: int = NO_TIME  # The time to predict for, in microseconds. It is set whenever `times` is.


@dataclass(frozen=True)
class Costs:
    """What the planner needs to know of a model on its device."""

    # A scan is the cheaper plan while no more than this share of the items is eligible,
    scan_share: float = 0.0
    # or no more than this many for each beam of a first pass. One call then scores the prefixes that a beam
    # would score in a call for each level.
    scan_per_beam: float = 1.0
    # A cap may pass over this many items before a scan of the catalog is cheaper than fetching more.
    spare_items: int = 0


class Searcher(ABC):
    """A model's own search of one trie, for queries that name no beam."""

    @abstractmethod
    def search(self, decoder: Decoder, queries: Sequence[Query], scans: Sequence[bool]) -> list[Result]:
        """As `beam_search`. `scans` says for which of the queries the plan is a scan."""


class Related(ABC):
    """What a model knows of pairs of items. Each method gives distinct rows, and a strength for each.

    `anchors` are distinct rows that are placed. A method raises InvalidInput if the model cannot say.
    """

    @abstractmethod
    def similar(self, anchors: Ints) -> tuple[Ints, Floats]:
        """Alternatives to the anchors."""

    @abstractmethod
    def together(self, anchors: Ints) -> tuple[Ints, Floats]:
        """Items that go with the anchors."""


class Newcomers(ABC):
    """Items that have been placed since a placement was made. They change no other item's SID."""

    rows: Ints  # int64, ascending.
    sids: Ints  # int32 [rows, depth]
    related: Related  # Among these and the placement's items.

    @abstractmethod
    def encode(self, contexts: Sequence[Context]) -> Decoder:
        """As `Model.encode`, for histories that may hold these rows too."""


class Placer(ABC):
    """Adds items to one placement, in a time that does not grow with it."""

    attributes: Collection[str]  # Those that it reads.

    @abstractmethod
    def warm_up(self) -> None:
        """Compile its kernels and those of its newcomers, so that neither the feed nor a request waits."""

    @abstractmethod
    def describe(self, items: pa.Table, given: Ints) -> Placement:
        """The part of `Model.place` that depends on each item alone. Its SIDs are not final."""

    @abstractmethod
    def place(self, rows: Ints, described: Placement) -> Newcomers:
        """Give SIDs to the items at these catalog rows, in turn. Those that can get none are left out."""


class Model(ABC):
    """A retriever, loaded on one device. It never changes, so versions of the catalog share it."""

    ids: pa.Array  # The items that it was made for.
    vocab_sizes: tuple[int, ...]  # Codes per SID level: level d holds codes in [0, vocab_sizes[d]).
    window: int  # How many of a history's newest items it reads.
    goals: Sequence[str] = ()  # The types of event that it has learned to predict.
    sid_map: str  # A digest of what the codes mean. Models that share it can share SIDs.
    costs = Costs()

    @abstractmethod
    def place(self, items: pa.Table, taken: Ints | None = None, given: Ints | None = None) -> Placement:
        """Place `items`: a table with a text column `id` and any attributes.

        An item that the model knows keeps its SID. Another takes its row of `given` [items, depth]
        unless that is all -1, or else a SID from its content that avoids the model's own and those in
        `taken` while tie-breaking codes last. Failing that, it is unplaced.
        """

    def strangers(self, placement: Placement) -> Bools:
        """The rows that are placed though the model knows nothing of them, so that all score alike."""
        return np.zeros(len(placement.sids), bool)

    def placer(self, placement: Placement) -> Placer | None:
        """None if new items must wait for the next placement."""
        return None

    def related(self, placement: Placement) -> Related | None:
        """None if it knows nothing of pairs of items."""
        return None

    def searcher(self, sids: Ints, tie_ranks: Ints) -> Searcher | None:
        """For a trie whose items have `sids`, if the model has a faster search than a call for each level."""
        return None

    def read_placement(self, folder: Path) -> Placement:
        """Map what `Placement.write` wrote, and check all that this model's kernels rely on."""
        sids = read_array(folder / "placement.sids.npy", 2, np.int32)
        if sids.shape[1] != len(self.vocab_sizes) or (sids < -1).any() or (sids >= self.vocab_sizes).any():
            raise Damaged(f"the SIDs in {folder} do not fit the model")
        return Placement(sids)

    @abstractmethod
    def encode(self, placement: Placement, contexts: Sequence[Context]) -> Decoder:
        """Read a batch of requests. An empty history gets the model's prior."""

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write a model folder, whole or not at all."""
