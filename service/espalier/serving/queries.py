"""Recommend and explain: the path from a caller's message to the engine and back."""

import asyncio
from collections.abc import Sequence
from typing import Any

from espalier.engine import explain as explaining
from espalier.engine.recommend import filters_of
from espalier.engine.requests import Explanation, Page, Request
from espalier.errors import StoreUnavailable
from espalier.serving.batcher import COSTLY, cost_of
from espalier.serving.calls import Call
from espalier.serving.messages import ExplainRequest, RecommendRequest, from_values
from espalier.serving.resolve import check_limits, is_long, resolve
from espalier.serving.service import Service

# Up to this many items, a filter's first use costs the engine less than a trip to another thread would.
_SMALL_CATALOG = 50_000


async def recommend(service: Service, call: Call, asked: RecommendRequest) -> Page:
    async with service.deadline(call, asked.timeout_ms) as deadline:
        request, notices = await _prepare(service, call, asked, deadline.seconds)
        page: Page = await service.batcher.submit(service.run_batch, request, cost_of(request), call)
    page.notices += notices
    if asked.user_id is not None and request.scope is not None:  # A stored history may name hidden items.
        named = {*asked.history, *asked.exclude, *(asked.candidates or ())}
        page.unknown_ids = [id for id in page.unknown_ids if id in named]
    service.metrics.record_page(page)
    return page


async def recommend_each(service: Service, call: Call, requests: Sequence[Any]) -> list[Page | BaseException]:
    """Answer or refuse each of `requests`, which are plain values that nothing has checked yet."""
    service.limits.check("max_requests", "the length of requests", len(requests))

    async def one(values: Any) -> Page:
        return await recommend(service, call, from_values(values, RecommendRequest))

    return await asyncio.gather(*map(one, requests), return_exceptions=True)


async def explain(service: Service, call: Call, asked: ExplainRequest) -> Explanation:
    def work(requests: list[Request]) -> tuple[list[Any], dict[str, float]]:
        return [explaining.explain(service.inventory.snapshot, requests[0], asked.item_id)], {}

    async with service.deadline(call, asked.timeout_ms) as deadline:
        request, _ = await _prepare(service, call, asked, deadline.seconds)
        explanation: Explanation = await service.batcher.submit(work, request, COSTLY, call)
    return explanation


async def _prepare(
    service: Service, call: Call, asked: RecommendRequest, seconds: float
) -> tuple[Request, list[str]]:
    """Do everything that can wait or be slow before the request takes a place in a batch."""
    check_limits(asked, service.limits)
    if asked.min_feed_position and not service.inventory.has_applied(asked.min_feed_position):
        with service.waiting_for("the feed"):
            await service.reach(asked.min_feed_position)  # First, since that entry may add an attribute.
    if is_long(asked):
        request = await service.in_thread("parsing", resolve, asked, service.view(call), service.limits)
    else:
        request = resolve(asked, service.view(call), service.limits)
    notices = []
    if asked.user_id is not None:
        call.caller.require("users")
        try:
            with service.waiting_for("histories"):
                stored = await service.histories.read(
                    asked.user_id, seconds / 2
                )  # Time is left to do without.
            request.history = [*stored, *asked.history]
        except StoreUnavailable:
            notices.append("history_unavailable")
            service.metrics.histories_missed.inc()
    snapshot = service.inventory.snapshot
    if snapshot.trie.size > _SMALL_CATALOG:
        for filter in filters_of(request):
            if not snapshot.masks.has(filter):
                await service.in_thread("filters", snapshot.masks.prepare, filter)
    return request, notices
