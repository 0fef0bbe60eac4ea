"""How much of the queue one batch call may hold at a time, so that other callers never wait for all of it."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager


class Share:
    def __init__(self, most: int) -> None:
        """`most` is in ordinary requests."""
        self._most, self._free, self._turn = most, asyncio.Semaphore(most), asyncio.Lock()

    @asynccontextmanager
    async def taking(self, cost: float) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            async with self._turn:  # Or else two requests could each hold half of what they need.
                for _ in range(min(math.ceil(cost), self._most)):
                    await held.enter_async_context(self._free)
            yield
