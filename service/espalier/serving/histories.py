"""Users' stored histories."""

from collections.abc import Sequence

from espalier.errors import StoreUnavailable
from espalier.serving.messages import Event


class Histories:
    """What the service asks of a store. This one has none behind it, so every call is refused."""

    async def read(self, user_id: str) -> list[str]:
        raise StoreUnavailable("there is no store for histories")

    async def append(self, events: Sequence[Event]) -> None:
        raise StoreUnavailable("there is no store for histories")

    async def erase(self, user_id: str) -> None:
        raise StoreUnavailable("there is no store for histories")

    async def close(self) -> None:
        pass


def open_histories(
    data_dir: str, redis: str | None, namespace: str, max_items: int, ttl_seconds: float
) -> Histories:
    return Histories()
