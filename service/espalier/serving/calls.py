"""Who is calling, what they may see, and how long they will wait."""

import asyncio
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Self, TypeAlias, get_args

import structlog

from espalier.catalog.filters.parser import parse
from espalier.catalog.filters.tree import Filter
from espalier.catalog.schema import Schema
from espalier.errors import DeadlineExceeded, Forbidden, InvalidInput

Scope: TypeAlias = Literal["query", "users", "write", "admin"]


@dataclass(frozen=True, eq=False)
class Caller:
    name: str
    scopes: frozenset[Scope]
    filter: str | None = None
    attributes: tuple[str, ...] | None = None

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


ANYONE = Caller("anyone", frozenset(get_args(Scope)))


@dataclass(slots=True)
class Call:
    """One call on either transport."""

    caller: Caller
    timeout: float | None = None  # In seconds, where the transport carries a deadline of its own.
    seconds: dict[str, float] | None = None  # By stage, once the engine has answered.


class Deadline:
    """Ends its block with DeadlineExceeded after `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._timeout = asyncio.timeout(seconds)

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        return self

    async def __aexit__(self, *outcome: Any) -> None:
        try:
            await self._timeout.__aexit__(*outcome)
        except TimeoutError:
            raise DeadlineExceeded(f"no answer within the deadline of {1e3 * self.seconds:,.0f} ms") from None


class View(NamedTuple):
    """The part of the catalog that exists for a caller."""

    schema: Schema
    key_filter: Filter | None


@lru_cache(maxsize=4096)
def view_of(caller: Caller, schema: Schema) -> View:
    try:
        key_filter = None if caller.filter is None else parse(caller.filter, None, schema)
    except InvalidInput as error:
        # The cause can name an attribute that is hidden from this caller, so only the log gives it.
        structlog.get_logger().warning("key refused", key=caller.name, cause=str(error))
        raise Forbidden(f"the filter of {caller.name} does not fit the catalog; the log says why") from None
    return View(schema.only(caller.attributes), key_filter)
