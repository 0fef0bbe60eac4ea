"""Who is calling, what they may see, and how long they will wait."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias, get_args

import numpy as np
import structlog

from espalier.arrays import Ints
from espalier.catalog.filters.parser import parse
from espalier.catalog.filters.tree import Filter
from espalier.catalog.schema import Schema, shown
from espalier.errors import DeadlineExceeded, Forbidden, InvalidInput, NotFound
from espalier.serving.allowance import Allowances
from espalier.serving.share import Share

if TYPE_CHECKING:
    from espalier.engine.snapshot import Snapshot

Scope: TypeAlias = Literal["query", "users", "write", "admin"]


@dataclass(frozen=True, slots=True)
class Token:
    """What a user token that has been checked stands for."""

    user: str = field(repr=False)
    key: "Caller"  # Whose calls it makes. All of a key's tokens share one, and so one entry of `view_of`.
    event_types: tuple[str, ...]
    events_per_minute: int
    allowances: Allowances


@dataclass(frozen=True, eq=False)
class Caller:
    name: str
    scopes: frozenset[Scope]
    filter: str | None = None
    attributes: tuple[str, ...] | None = None
    token: Token | None = None  # With one it has no scopes, and only `serving.token_calls` acts for it.

    @property
    def restricted(self) -> bool:
        return self.filter is not None or self.attributes is not None

    @property
    def is_operator(self) -> bool:
        """Whether it may be told addresses, paths and the shop's totals."""
        return "admin" in self.scopes and not self.restricted

    def require(self, scope: Scope) -> None:
        if scope not in self.scopes:
            raise Forbidden(f"{self.name} lacks the scope {scope!r}")

    def require_whole_catalog(self) -> None:
        if self.restricted:
            raise Forbidden(
                f"{self.name} has a filter or an attribute list, and this needs the whole catalog"
            )


ANYONE = Caller("anyone", frozenset(get_args(Scope)))


@dataclass(slots=True)
class Call:
    """One call on either transport."""

    caller: Caller
    timeout: float | None = None  # In seconds, where the transport carries a deadline of its own.
    seconds: dict[str, float] | None = None  # By stage, once the engine has answered.
    share: Share | None = None  # For the requests of a batch call.
    admitted: bool = False  # Whether one of its requests has had a place in the engine's queue.


class Deadline:
    """Ends its block with DeadlineExceeded after `seconds`. Every call has one, so it is kept cheap."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._expired: asyncio.Task[Any] | None = None

    async def __aenter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._timer = task.get_loop().call_later(self.seconds, self._expire, task)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._timer.cancel()
        # If the task was also cancelled from outside, that wins.
        if self._expired and not self._expired.uncancel() and kind is asyncio.CancelledError:
            raise DeadlineExceeded(f"no answer within the deadline of {1e3 * self.seconds:,.0f} ms") from None

    def _expire(self, task: asyncio.Task[Any]) -> None:
        self._expired = task
        task.cancel()


class View(NamedTuple):
    """The part of the catalog that exists for a caller."""

    schema: Schema
    key_filter: Filter | None

    def rows(self, snapshot: "Snapshot", ids: Sequence[str]) -> Ints:
        """Each ID's row, or -1 if it is unknown, deleted or outside the view."""
        rows = snapshot.visible_rows(ids, self.key_filter)
        known = np.flatnonzero(rows >= 0)
        rows[known[snapshot.catalog.deleted[rows[known]]]] = -1
        return rows

    def require(self, snapshot: "Snapshot", ids: Sequence[str]) -> Ints:
        """As `rows`, but it refuses an ID that has none, in the same words whatever the cause."""
        if ((rows := self.rows(snapshot, ids)) < 0).any():
            raise NotFound(f"no item has the ID {shown(ids[int(rows.argmin())])}")
        return rows


@lru_cache(maxsize=4096)
def view_of(caller: Caller, schema: Schema) -> View:
    try:
        key_filter = None if caller.filter is None else parse(caller.filter, None, schema)
    except InvalidInput as error:
        # The cause can name an attribute that is hidden from this caller, so only the log gives it.
        structlog.get_logger().warning("key refused", key=caller.name, cause=str(error))
        raise Forbidden(f"the filter of {caller.name} does not fit the catalog; the log says why") from None
    return View(schema.only(caller.attributes), key_filter)
