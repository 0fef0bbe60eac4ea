"""A small made-up log of the kind that shops keep: views, carts, and orders with repeat buying."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from espalier.training.synthetic import Shop, make_shop

END = datetime(2024, 6, 1, tzinfo=UTC)
DAY = 86_400


def make_typed_shop(items=120, users=200, *, visits=6, seed=0):
    """Events are `user`, `item`, `time`, `type` and `order`, oldest first, and all before END.

    A user has five staples and comes about once a week. In a visit they view a few items, put some of those
    in the cart, and then order most of the cart and most of their staples. What is only viewed is seldom
    bought. One item is a hit in the last ten days, and a few purchases are returned.
    """
    rng, rows = np.random.default_rng(seed), []
    catalog = make_shop(items=items, users=1, seed=seed, now=END).items
    end, appeal = int(END.timestamp()), rng.permutation(1 / np.arange(10, items + 10))
    for user in range(users):
        staples = rng.choice(items, 5, replace=False, p=appeal / appeal.sum())
        days = rng.uniform(3, 11, rng.integers(max(visits - 2, 1), visits + 3)).cumsum()[::-1] - 2
        for visit, time in enumerate((end - days * DAY).astype(int)):
            viewed = rng.choice(items, rng.integers(1, 5), replace=False)
            carted = viewed[rng.random(len(viewed)) < 0.35]
            browsing = [(item, "view") for item in viewed] + [(item, "cart") for item in carted]
            rows += [(user, item, time + 40 * step, type, None) for step, (item, type) in enumerate(browsing)]
            bought = {*carted[rng.random(len(carted)) < 0.85], *staples[rng.random(5) < 0.6]}
            if time > end - 10 * DAY and rng.random() < 0.6:
                bought.add(appeal.argmin())
            rows += [(user, item, time + 600, "purchase", f"{user}-{visit}") for item in sorted(bought)]
            if bought and rng.random() < 0.05:
                rows.append((user, min(bought), time + DAY // 2, "return", None))
    user, item, time, type, order = zip(*sorted(rows, key=lambda row: row[2]), strict=True)
    events = {
        "user": [f"user-{each}" for each in user],
        "item": catalog["id"].take(list(item)),
        "time": pa.array(np.array(time) * 10**6, pa.timestamp("us", "UTC")),
        "type": list(type),
        "order": pa.array(order, pa.string()),
    }
    return Shop(catalog, pa.table(events))
