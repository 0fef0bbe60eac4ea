"""A version and a worker's status, as callers get them. It imports no torch, for the client's sake."""

from msgspec import Struct

from espalier.feed.messages import Rejection


class Version(Struct):
    number: int
    active: bool
    model: str
    created: str
    reason: str
    items: int
    indexed: int
    unplaced: int
    feed_position: str
    feed_gap: bool


class Latency(Struct):
    """Over the newest recommend calls that this worker answered."""

    p50: float
    p99: float


class Status(Struct, kw_only=True):
    """One worker's state. A key is not shown the counts, rejections or warnings that it has no use for."""

    ready: bool = True
    version: int
    active_version: int
    model: str
    feed_position: str
    feed_lag_seconds: float
    feed_connected: bool
    feed_gap: bool
    items: int | None = None
    indexed: int | None = None
    newcomers: int | None = None  # Those of the indexed items that this worker has placed by itself.
    pending: int | None = None
    unplaced: int | None = None
    rejected_entries: int
    recent_rejections: list[Rejection] = []
    refused_version: str | None = None
    warnings: list[str] = []
    queue_depth: int = 0
    latency_ms: Latency | None = None
    scopes: list[str] = []
