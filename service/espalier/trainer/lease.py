"""The right to train on a store. It is apart from the builder's lease, so builds go on during a training."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from espalier.feed.lease import Busy, leased
from espalier.feed.redis_client import RedisClient
from espalier.feed.redis_lease import RedisLease
from espalier.versions.store import Store

LOCK_FILE = "trainer.lock"
LEASE_SECONDS = 30.0  # With Redis, how long a trainer that has died keeps others waiting.


@contextmanager
def sole_trainer(store: Store) -> Iterator[None]:
    """Raises Busy if another trainer is at work on the store."""
    settings = store.settings
    with ExitStack() as stack:
        try:
            if settings.redis is not None:
                client = RedisClient(
                    settings.redis, "--redis", settings.allow_volatile_redis, settings.namespace
                )
                stack.callback(client.close)
                lease = RedisLease(client, f"{{{settings.namespace}:feed}}:lease:trainer")
                stack.enter_context(leased(lease, LEASE_SECONDS))
            else:  # Such a store is on one host, where a lock ends with its process.
                assert store.folder.local is not None
                file = stack.enter_context((store.folder.local / LOCK_FILE).open("a"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (Busy, BlockingIOError):
            raise Busy("another trainer is at work on this store") from None
        yield
