"""A made-up shop with habits that a model can learn."""

from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from espalier.arrays import Ints
from espalier.catalog.values import DAY, now_micros
from espalier.engine.times import micros_of

# Shoppers tend to move on from one product to the next in its list.
_PRODUCTS = {
    "shoes": ["trail shoes", "running shoes", "sandals", "boots"],
    "bags": ["backpack", "duffel", "tote", "wallet"],
    "camping": ["tent", "sleeping bag", "stove", "lantern"],
    "kitchen": ["coffee grinder", "kettle", "mug", "carving knife"],
    "garden": ["planter", "trowel", "watering can", "trellis"],
    "games": ["board game", "card game", "puzzle", "dice set"],
}
_COLOURS = ["black", "blue", "green", "grey", "orange", "red", "white", "yellow"]
_STYLES = ["classic", "compact", "deluxe", "everyday", "lightweight", "rugged"]
_SYLLABLES = (
    *("al", "bri", "cor", "da", "el", "fen", "go", "hal"),
    *("is", "jun", "ka", "lo", "mar", "no", "or", "pel"),
)
_REGIONS = ["DE", "FR", "GB", "US"]
_PER_LINE = 4  # Items in a product line (one brand's version of one product), on average.
_LAST_EVENT = datetime(2025, 6, 1, tzinfo=UTC)
_TIME = pa.timestamp("us", "UTC")


@dataclass(frozen=True)
class Shop:
    items: pa.Table  # id, available, title, brand, category, price, on_sale, added, regions, age_rating
    events: pa.Table  # user, item, time; oldest first.


def make_shop(items: int = 2000, users: int = 4000, *, seed: int = 0, now: datetime | None = None) -> Shop:
    """A shop with about ten events a user, and items from the two years before `now`.

    Without `now`, items date from before today, so that a filter for new ones finds some. Events then end on
    a fixed day, since their times decide which are held out, and so what a model learns.
    """
    rng = np.random.default_rng(seed)
    today, end = (micros_of(now),) * 2 if now else (now_micros() // DAY * DAY, micros_of(_LAST_EVENT))
    kinds = sum(len(products) for products in _PRODUCTS.values())
    lines = kinds * max(1, items // (kinds * _PER_LINE))
    catalog = _items(np.arange(items) % lines, kinds, today, rng)
    return Shop(catalog, _events(catalog["id"], users, lines, end, rng))


def _items(line: Ints, kinds: int, end: int, rng: np.random.Generator) -> pa.Table:
    size = len(line)
    products = [(category, product) for category, products in _PRODUCTS.items() for product in products]
    categories, names = (pa.array(column).take(line % kinds) for column in zip(*products, strict=True))
    brands = pa.array([_brand(number) for number in range(line.max() // kinds + 1)]).take(line // kinds)
    styles, colours = (
        pa.array(words).take(rng.integers(len(words), size=size)) for words in (_STYLES, _COLOURS)
    )
    region_sets = [
        [region for bit, region in enumerate(_REGIONS) if bits >> bit & 1] for bits in range(1, 16)
    ]
    return pa.table(
        {
            "id": _numbered("item-", np.arange(size)),
            "available": rng.random(size) < 0.95,
            "title": pc.binary_join_element_wise(brands, styles, colours, names, " "),
            "brand": brands,
            "category": categories,
            "price": pa.array(np.round(rng.lognormal(3.2, 0.8, size), 2), mask=rng.random(size) < 0.02),
            "on_sale": rng.random(size) < 0.2,
            "added": pa.array(end - (730 * rng.random(size) ** 2).astype(np.int64) * DAY, _TIME),
            "regions": pa.array(region_sets).take(rng.integers(len(region_sets), size=size)),
            "age_rating": rng.choice([0.0, 12.0, 18.0], size, p=[0.8, 0.12, 0.08]),
        }
    )


def _events(ids: pa.ChunkedArray, users: int, lines: int, end: int, rng: np.random.Generator) -> pa.Table:
    lengths = 3 + rng.geometric(1 / 7, users)
    user = np.arange(users).repeat(lengths)
    position = np.arange(len(user))
    first = (lengths.cumsum() - lengths)[user]

    # A run of events stays with one brand and category. Lines and their items both have favourites.
    run = np.maximum.accumulate(np.where((position == first) | (rng.random(len(user)) < 0.2), position, 0))
    opening = (lines * rng.random(len(user)) ** 1.5).astype(np.int64)[run]
    moves = (rng.random(len(user)) < 0.7).cumsum()
    line = opening - opening % 4 + (opening + moves - moves[run]) % 4
    stocked = (len(ids) - line + lines - 1) // lines
    item = (line + lines * (stocked * rng.random(len(user)) ** 2).astype(np.int64)) % len(ids)

    waits = rng.integers(60_000_000, 2 * DAY, len(user)).cumsum()
    time = end - rng.integers(180 * DAY, size=users)[user] - (waits[first + lengths[user] - 1] - waits)
    order = np.argsort(time, kind="stable")
    return pa.table(
        {
            "user": _numbered("user-", user[order]),
            "item": ids.take(item[order]),
            "time": pa.array(time[order], _TIME),
        }
    )


def _numbered(prefix: str, numbers: Ints) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def _brand(number: int) -> str:
    return "".join(_SYLLABLES[int(digit, 16)] for digit in f"{17 + 7 * number:x}").title()
