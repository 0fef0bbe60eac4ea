"""Opens the store that holds histories: Redis, or one SQLite file."""

from espalier.errors import InvalidInput
from espalier.events.histories import Histories
from espalier.events.log import Log
from espalier.events.redis_store import RedisHistories
from espalier.events.retention import Retention
from espalier.events.sqlite_store import SqliteHistories
from espalier.feed.redis_client import RedisClient
from espalier.versions.folder import VersionFolder

HISTORY_FILE = "histories.sqlite"

_FOREVER = 1e10  # Seconds. Redis refuses an expiry that overflows its clock.


def open_histories(
    data_dir: str,
    redis: str | None,
    namespace: str,
    max_items: int,
    ttl_seconds: float,
    allow_volatile_redis: bool = False,
    max_purchases: int = 1000,
    log_days: float = 400.0,
) -> Histories:
    """Redis need not be up yet."""
    retention = Retention(max_items, max_purchases, min(ttl_seconds, _FOREVER))
    if redis is not None:
        client = RedisClient(redis, "--redis or --history-redis", allow_volatile_redis, namespace)
        return Histories(RedisHistories(client, namespace), retention)
    folder = VersionFolder(data_dir)
    if folder.local is None:
        raise InvalidInput(f"{folder.location} is not a local folder, so it needs --redis")
    return Histories(SqliteHistories(folder.local / HISTORY_FILE), retention)


def open_log(data_dir: str, redis: str | None, namespace: str, allow_volatile_redis: bool) -> Log:
    return Log()
