"""A request for the engine on a host that has no msgspec, and so cannot make the wire message."""

from types import SimpleNamespace

from espalier.catalog.filters.tree import Filter
from espalier.engine.request import Request


class _Asked(SimpleNamespace):
    def __getattr__(self, _: str) -> tuple[()]:
        return ()  # Empty and false, as a field that was not set.


def request(history: list[str], k: int, beam: int, filter: Filter | None = None, **fields: object) -> Request:
    return Request(_Asked(history=history, k=k, beam=beam, candidates=None, exact=False, **fields), filter)
