"""The stage: the newest part of the event log, which waits beside the histories until it is archived."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from espalier.errors import StoreUnavailable
from espalier.feed.base import START, Position
from espalier.feed.lease import Leasable

# The kinds of entry, each with its format. `entries.py` has their bodies.
EVENTS, PAGES, MOVE = "events-1", "pages-1", "move-1"

# The bytes on the stage at which a kind is refused. An erasure or a merge never is.
MOST_BYTES = {PAGES: 128 << 20, EVENTS: 256 << 20}
# The batches of pages whose IDs are remembered. It is a count, so that no outage makes the stage forget one.
REMEMBERED_BATCHES = 10_000

_READ_BYTES = 1 << 20
_FEWEST_ENTRIES, _MOST_ENTRIES = 8, 1024


class Entry(NamedTuple):
    position: Position
    kind: str
    body: bytes


class StageState(NamedTuple):
    pointer: str  # Names the manifest of the files that hold all earlier entries. It is empty at first.
    size: int  # The bytes of all bodies.


class StageFull(StoreUnavailable):
    def __init__(self, kind: str) -> None:
        super().__init__(
            f"over {MOST_BYTES[kind] >> 20} MiB of the event log is waiting to be archived, so "
            f"{kind.partition('-')[0]} are refused; the status says why archiving fails"
        )


class Stage(Leasable, Protocol):
    """Any thread may call. Events and moves arrive through `HistoryStore.compare_and_set`."""

    def append_pages(self, batch_id: str, body: bytes) -> None: ...

    def state(self) -> StageState: ...

    def read(self, after: Position, most: int) -> list[Entry]: ...

    def commit(self, holder: str, parent: str, pointer: str, through: Position, size: int) -> bool:
        """Replace the pointer and drop the entries up to `through`, which are `size` bytes, in one step.

        It is refused unless `holder` has the lease and the pointer is still `parent`.
        """


def chunks(stage: Stage) -> Iterator[list[Entry]]:
    """All entries, in reads that are short enough to keep no history waiting."""
    after, most = START, _FEWEST_ENTRIES
    while entries := stage.read(after, most):
        yield entries
        if len(entries) < most:
            return
        fitting = _READ_BYTES * most // sum(len(entry.body) for entry in entries)
        after, most = entries[-1].position, max(_FEWEST_ENTRIES, min(fitting, 4 * most, _MOST_ENTRIES))
