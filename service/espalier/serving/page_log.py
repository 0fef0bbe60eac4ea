"""The buffer through which pages reach the event log, off the path of their requests."""

import asyncio
import random
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

from espalier.catalog.values import now_micros
from espalier.engine.answers import Page
from espalier.engine.request import Request
from espalier.errors import EspalierError
from espalier.events.log import Log, ShownPage
from espalier.events.periodic import repeat
from espalier.serving.metrics import Metrics

WRITE_SECONDS = 0.2
MOST_ITEMS = 500_000  # On the pages that wait: about 50 MB, and 10 s of a worker at its peak.
MOST_EXPOSURES = 200_000
_PAGES_A_WRITE = 5000


class PageLog:
    """It belongs to the event loop.

    A page that finds it full is dropped. If that page is in an experiment, its user's exposure is kept.
    """

    def __init__(self, log: Log, metrics: Metrics, all_pages: bool = True) -> None:
        """Without `all_pages`, it logs only those of experiments."""
        self._log, self._metrics, self._all_pages = log, metrics, all_pages
        self._pages: list[ShownPage] = []
        self._exposures: dict[tuple[str, str], ShownPage] = {}  # By experiment and user.
        self._items = 0  # On the pages that are not written yet, with one more for each page.
        self._unwritten: tuple[str, list[ShownPage]] | None = None  # A batch keeps its ID through retries.
        self._thread, self._writing = ThreadPoolExecutor(1, "pages"), asyncio.Lock()
        self._task: asyncio.Task[None] | None = None

    def add(self, request: Request, page: Page, model: str) -> None:
        """Give the page its ID and its arm, and log it. `model` is the live one."""
        page.recommendation_id = id = f"{random.getrandbits(96):024x}"  # A counter would tell our traffic.
        if request.arm:
            page.experiment, page.arm = request.arm
        elif not self._all_pages:
            return
        asked, fits = request.asked, self._items < MOST_ITEMS
        items = page.items if fits else ()
        shown = ShownPage(
            id,
            now_micros(),
            asked.user_id,
            asked.placement,
            asked.shelf or "for_you",
            [item.id for item in items],
            [item.variant_id for item in items if item.variant_id],
            page.experiment,
            page.arm,
            request.retriever_name or model,
        )
        if fits:
            self._pages.append(shown)
            self._items += 1 + len(items)
            return
        self._metrics.dropped_pages.inc()
        if page.experiment and asked.user_id:
            self._exposures.setdefault((page.experiment, asked.user_id), shown)

    def can_expose(self, experiment: str, user_id: str) -> bool:
        """False only after a long outage. The user must then get a page from outside the experiment."""
        return len(self._exposures) < MOST_EXPOSURES or (experiment, user_id) in self._exposures

    def start(self) -> None:
        self._task = asyncio.create_task(repeat(self.write, WRITE_SECONDS, "pages cannot be logged"))

    async def write(self) -> None:
        """Write all that has been added so far."""
        async with self._writing:
            for _ in range(2 + (len(self._pages) + len(self._exposures)) // _PAGES_A_WRITE):
                if not (batch := self._unwritten or self._next_batch()):
                    return
                self._unwritten = batch
                await asyncio.wrap_future(self._thread.submit(self._log.append_pages, *batch))
                self._unwritten = None
                self._items -= sum([1 + len(page.items) for page in batch[1]])
                self._metrics.logged_pages.inc(len(batch[1]))

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
        with suppress(EspalierError):
            await self.write()
        self._thread.shutdown(wait=False)

    def _next_batch(self) -> tuple[str, list[ShownPage]] | None:
        """Exposures go first, since they are the last that may be lost."""
        first = [self._exposures.pop(key) for key in list(islice(self._exposures, _PAGES_A_WRITE))]
        room = _PAGES_A_WRITE - len(first)
        pages, self._pages = first + self._pages[:room], self._pages[room:]
        self._items += len(first)
        return (secrets.token_hex(12), pages) if pages else None
