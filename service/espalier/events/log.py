"""The event log."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import duckdb


class ShownPage(NamedTuple):
    recommendation_id: str
    time: int
    user_id: str | None
    placement: str | None
    shelf: str
    items: list[str]
    variants: list[str]
    experiment: str | None
    arm: str | None
    model: str


class Log:
    def append_pages(self, batch_id: str, pages: Sequence[ShownPage]) -> None:
        pass

    def reading(self, since: int = 0) -> AbstractContextManager[duckdb.DuckDBPyConnection]:
        raise NotImplementedError
