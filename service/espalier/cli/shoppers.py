"""Simulated shoppers, who use the HTTP interface as a storefront does.

The console knows them by the prefix of their IDs and of their placement, and says that they are simulated.
"""

import random
import time
from collections import defaultdict

from espalier.api.client import Client
from espalier.catalog.event_types import PURCHASE, VIEW
from espalier.engine.messages import RecommendRequest
from espalier.events.messages import Event

PREFIX = "simulated-"
PLACEMENT = f"{PREFIX}home"

_LIKED_SHARE, _MOST_LIKED = 0.25, 25  # Of a category's items.
_CLICK_LIKED, _CLICK_OTHER = 0.3, 0.01  # The chance of a click on an item of a page.
_BUY_CLICKED, _BUY_BROWSED = 0.4, 0.1
_BROWSED = 3  # Items that a shopper finds unaided in a visit.
_NEWCOMERS = 0.35  # The share of visits that are a first one.
_REGULARS = 100  # The others are by one of the latest so many shoppers.
_STEP_SECONDS = 0.001  # Events that had one time would be one order.


class Shoppers:
    """Each keeps to one category, in which all like the same few items. Items need `category` and `price`."""

    def __init__(self, client: Client, seed: int = 0) -> None:
        self._client, self._random = client, random.Random(seed)
        self._prices: dict[str, float | None] = {}
        self._categories: dict[str, list[str]] = defaultdict(list)
        cursor: str | None = ""
        while cursor is not None:
            listed = client.items(cursor=cursor, limit=1000)
            for item in listed.items:
                if item.available:
                    self._prices[item.id] = item.fields["price"]
                    self._categories[item.fields["category"]].append(item.id)
            cursor = listed.next_cursor
        self._shoppers: list[str] = []  # Each one's category.
        self.liked: dict[str, list[str]] = {}  # By category.
        self.shift_taste()

    def shift_taste(self) -> None:
        """From now on, they like other items."""
        for category, ids in sorted(self._categories.items()):
            others = sorted(set(ids) - set(self.liked.get(category, ()))) or ids
            count = max(1, min(int(_LIKED_SHARE * len(ids)), _MOST_LIKED))
            self.liked[category] = self._random.sample(others, count)

    def visit(self) -> None:
        """One shopper looks at a page, and then browses alone."""
        draw = self._random
        if not self._shoppers or draw.random() < _NEWCOMERS:
            self._shoppers.append(draw.choice(sorted(self.liked)))
            number = len(self._shoppers) - 1
        else:
            number = draw.choice(range(len(self._shoppers))[-_REGULARS:])
        user, liked = f"{PREFIX}{number}", self.liked[self._shoppers[number]]
        page = self._client.recommend(RecommendRequest(user_id=user, placement=PLACEMENT))
        clicked = [
            item.id
            for item in page.items
            if draw.random() < (_CLICK_LIKED if item.id in liked else _CLICK_OTHER)
        ]
        viewed = [(id, page.recommendation_id, _BUY_CLICKED) for id in clicked]
        viewed += [(id, None, _BUY_BROWSED) for id in draw.sample(liked, min(_BROWSED, len(liked)))]
        events = [Event(user, id, type=VIEW, recommendation_id=source) for id, source, _ in viewed]
        events += [
            Event(user, id, type=PURCHASE, value=self._prices.get(id))
            for id, _, chance in viewed
            if draw.random() < chance
        ]
        for event in events:
            event.time = time.time()
            time.sleep(_STEP_SECONDS)
        self._client.add_events(events)
