"""Recommend and explain: the path from a caller's message to the engine and back."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from espalier.catalog.filters.parser import is_known
from espalier.catalog.matches import MOST_UNINDEXED, Unindexed
from espalier.engine import explain as explaining
from espalier.engine.answers import Explanation, Page
from espalier.engine.messages import ExplainRequest, RecommendRequest
from espalier.engine.request import Request
from espalier.engine.resolve import resolve
from espalier.errors import StoreUnavailable
from espalier.serving.batcher import COSTLY, cost_of
from espalier.serving.calls import Call
from espalier.serving.lane import Answerer
from espalier.serving.messages import from_values
from espalier.serving.service import Service
from espalier.serving.share import Share

# A comparison costs as much as this many rows more than it tests. Up to this many tests, a filter's first use
# costs the engine less than a trip to another thread would.
_ROWS_A_COMPARISON, _QUICK_SCAN = 5000, 150_000
_NO_SHARE: AbstractAsyncContextManager[None] = nullcontext()
_QUICK_PARSE = 400  # Characters of new filters, or values of parameters, that take the event loop under 1 ms.


async def recommend(service: Service, call: Call, asked: RecommendRequest, among: int = 1) -> Page:
    """`among` is the number of requests in the call."""
    async with service.deadline(call, asked.timeout_ms) as deadline:
        request, notices = await _prepare(service, call, asked, deadline.seconds, among)
        cost, share = cost_of(request), _NO_SHARE
        if among > 1:
            call.share = call.share or Share(service.limits.max_batch)
            share = call.share.taking(cost)
        async with share:
            page: Page = await _submit(service, service.run_batch, request, cost, call)
    page.notices += notices
    service.metrics.record_page(page)
    service.pages.add(request, page, service.inventory.version.model)
    return page


async def recommend_each(
    service: Service,
    call: Call,
    requests: Sequence[Any],
    restrict: Callable[[RecommendRequest], RecommendRequest] = lambda asked: asked,
) -> list[Page | BaseException]:
    """Answer or refuse each of `requests`, which are plain values that nothing has checked yet."""
    service.limits.check("max_requests", "the length of requests", len(requests))

    async def one(values: Any) -> Page:
        return await recommend(service, call, restrict(from_values(values, RecommendRequest)), len(requests))

    return await asyncio.gather(*map(one, requests), return_exceptions=True)


async def explain(service: Service, call: Call, asked: ExplainRequest) -> Explanation:
    def work(requests: list[Request]) -> tuple[list[Any], dict[str, float]]:
        snapshot = service.inventory.snapshot
        return [explaining.explain(snapshot, requests[0], asked.item_id, service.batcher.pause)], {}

    async with service.deadline(call, asked.timeout_ms) as deadline:
        request, _ = await _prepare(service, call, asked, deadline.seconds)
        explanation: Explanation = await _submit(service, work, request, COSTLY, call)
    return explanation


async def _submit(service: Service, work: Answerer, request: Request, cost: float, call: Call) -> Any:
    """The engine indexes no words. It sends back a query that needs that, which happens seldom."""
    request.most_unindexed = MOST_UNINDEXED
    while True:
        try:
            return await service.batcher.submit(work, request, cost, call)
        except Unindexed:
            await service.in_thread(
                "browsing", service.inventory.snapshot.catalog.index_words, request.schema
            )
            request.most_unindexed = math.inf  # Or else a flood of edits could send it back for ever.


async def _prepare(
    service: Service, call: Call, asked: RecommendRequest, seconds: float, among: int = 1
) -> tuple[Request, list[str]]:
    """Do everything that can wait or be slow before the request takes a place in a batch."""
    service.limits.check_request(asked)
    if asked.min_feed_position and not service.inventory.has_applied(asked.min_feed_position):
        with service.waiting_for("the feed"):
            await service.reach(asked.min_feed_position)  # First, since that entry may add an attribute.
    if _parsing(asked) * among > _QUICK_PARSE:
        request = await service.in_thread(
            "parsing", resolve, asked, *service.view(call), service.limits.filters
        )
    else:
        request = resolve(asked, *service.view(call), service.limits.filters)
    notices = []
    if asked.user_id is not None:
        call.caller.require("users")
        try:
            with service.waiting_for("histories"):
                # Half of the deadline, so that a page can still be made without it.
                request.stored_history = await service.histories.read(asked.user_id, seconds / 2)
        except StoreUnavailable:
            notices.append("history_unavailable")
            service.metrics.histories_missed.inc()
    snapshot = service.inventory.snapshot
    if asked.user_id is not None and asked.placement is not None:
        experiments = service.inventory.version.experiments
        running = service.assignments.at(asked.placement, experiments, snapshot.catalog.schema)
        if (
            running
            and running.covers(asked, snapshot)
            and service.pages.can_expose(running.name, asked.user_id)
        ):
            running.enrol(request, asked.user_id)
    if request.asked.shelf == "trending":
        request.trends = await service.trending.read(seconds / 2)
    tests = (len(snapshot.catalog) + _ROWS_A_COMPARISON) * max(request.comparisons, 1)
    if tests * among > _QUICK_SCAN and not request.is_shortlisted:
        for filter in request.filters(snapshot.catalog):
            if not snapshot.masks.has(filter):
                await service.in_thread("filters", snapshot.masks.prepare, filter)
    return request, notices


def _parsing(asked: RecommendRequest) -> float:
    """The work in its filters, in characters. A text that has been parsed lately costs far less."""
    size = 0.0
    for text in (asked.filter, *[rule.filter for rules in (asked.boosts, asked.slots) for rule in rules]):
        if text is not None:
            size += len(text) / 50 if is_known(text) else len(text)
    for value in asked.params.values():
        size += len(value) / 2 if isinstance(value, list) else 0
    return size
