"""Work that a worker's event loop repeats, such as writing out a buffer."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from espalier.errors import EspalierError


async def repeat(work: Callable[[], Awaitable[None]], seconds: float, warning: str) -> None:
    """Until it is cancelled. Only the first of several failures in a row is logged."""
    failing = False
    while True:
        await asyncio.sleep(seconds)
        try:
            await work()
            failing = False
        except Exception as error:
            if not failing:
                expected = isinstance(error, EspalierError)
                structlog.get_logger().warning(warning, cause=str(error), exc_info=not expected)
            failing = True
