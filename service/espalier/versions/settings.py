"""What a worker or a builder can be told."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from espalier.files.options import DEFAULTS, FileOptions

Observer = Callable[[str, str, float], None]
"""Any thread calls it with (kind, outcome, seconds), for metrics: ("build", "ok", 1.2)."""


@dataclass(frozen=True)
class BuildPolicy:
    """When versions are built, and how many are kept. Times are in seconds."""

    debounce: float = 1.0  # New items are built in once none has come for this long,
    max_delay: float = 10.0  # or the first of them has waited this long.
    max_changes: int = 100_000  # Other changes are checkpointed once there are this many,
    max_age: float = 600.0  # or the first of them is this old.
    lease: float = 10.0  # How long a builder that has died keeps others waiting.
    keep_versions: int = 5
    keep_models: int = 3
    keep_hours: int = 24


@dataclass(frozen=True)
class StoreSettings:
    data_dir: str  # A path, or an fsspec URL.
    redis: str | None = None  # Without it, the feed is in `data_dir`.
    namespace: str = "espalier"
    allow_volatile_redis: bool = False
    model: Path | None = None  # `model` and `items` seed an empty store. Later, only edits to them count.
    items: Path | None = None
    files: FileOptions = DEFAULTS
    device: str = "cpu"
    half: bool = False
    eager: bool = False
    mask_bytes: int = 256 << 20
    max_staleness: float | None = None  # Seconds of feed lag past which the worker is not ready.
    build: BuildPolicy = BuildPolicy()
    embeds_builder: bool = True  # Whether, without Redis, a worker runs the builder on a thread of its own.
    fetched: Path | None = None  # Where a host's workers share their copies of what is in an object store.
