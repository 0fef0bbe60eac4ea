"""Opens the store of the histories and the log's stage, which is Redis or one SQLite file."""

from pathlib import Path

from espalier.errors import InvalidInput
from espalier.events.archive import Archive
from espalier.events.histories import Histories
from espalier.events.log import Log
from espalier.events.redis_store import RedisHistories
from espalier.events.retention import Retention
from espalier.events.sqlite_store import SqliteHistories
from espalier.events.trend_stores import RedisTrends, SqliteTrends
from espalier.events.trending import Trending
from espalier.feed.redis_client import RedisClient
from espalier.versions.data_folder import DataFolder

HISTORY_FILE, TREND_FILE = "histories.sqlite", "trends.sqlite"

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
    return Histories(
        open_log(data_dir, redis, namespace, allow_volatile_redis), retention, min(log_days, _FOREVER)
    )


def open_log(data_dir: str, redis: str | None, namespace: str, allow_volatile_redis: bool = False) -> Log:
    """`redis` is the server that holds the histories."""
    archive = Archive(data_dir, namespace)
    if redis is not None:
        client = RedisClient(redis, "--redis or --history-redis", allow_volatile_redis, namespace)
        return Log(RedisHistories(client, namespace), archive)
    if archive.local is None:
        raise InvalidInput(f"{archive.location} is not a local folder, so it needs --redis")
    return Log(SqliteHistories(archive.local / HISTORY_FILE), archive)


def open_trending(
    data_dir: str, redis: str | None, namespace: str, allow_volatile_redis: bool, half_life: float
) -> Trending:
    """`half_life` is in seconds. Without Redis, the data folder is local."""
    half_life = round(half_life)
    if redis is not None:
        client = RedisClient(redis, "--redis or --history-redis", allow_volatile_redis, namespace)
        return Trending(RedisTrends(client, namespace, half_life), half_life)
    folder = DataFolder(data_dir).local or Path(data_dir)
    return Trending(SqliteTrends(folder / TREND_FILE, half_life), half_life)
