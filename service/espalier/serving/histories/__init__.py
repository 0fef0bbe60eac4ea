"""Users' stored histories, in Redis or in one SQLite file."""

from espalier.errors import InvalidInput
from espalier.inventory.redis_client import RedisClient
from espalier.inventory.versions import VersionFolder
from espalier.serving.histories.histories import Histories
from espalier.serving.histories.records import Retention
from espalier.serving.histories.redis_store import RedisStore
from espalier.serving.histories.sqlite_store import SqliteStore

__all__ = ["Histories", "open_histories"]

HISTORY_FILE = "histories.sqlite"

_FOREVER = 1e10  # Seconds. Redis refuses an expiry that overflows its clock.


def open_histories(
    data_dir: str,
    redis: str | None,
    namespace: str,
    max_items: int,
    ttl_seconds: float,
    allow_volatile_redis: bool = False,
) -> Histories:
    """Redis need not be up yet."""
    retention = Retention(max_items, min(ttl_seconds, _FOREVER))
    if redis is not None:
        client = RedisClient(redis, "--redis or --history-redis", allow_volatile_redis, namespace)
        return Histories(RedisStore(client, namespace), retention)
    folder = VersionFolder(data_dir)
    if folder.local is None:
        raise InvalidInput(f"{folder.location} is not a local folder, so it needs --redis")
    return Histories(SqliteStore(folder.local / HISTORY_FILE), retention)
