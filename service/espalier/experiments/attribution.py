"""Which page an event counts for, and the report that follows from that. docs/experiments.md has the rules.

The queries read the two views of `Log.reading`, and leave temporary tables on that connection. Times are
microseconds since 1970. Callers' text reaches a query only as data.
"""

from collections.abc import Callable
from typing import TypeAlias

import pyarrow as pa
from duckdb import DuckDBPyConnection

from espalier.catalog.changes import MOST_AHEAD
from espalier.catalog.event_types import NEGATIVE_TYPES, PURCHASE
from espalier.catalog.values import DAY
from espalier.experiments.messages import Report, ReportRow

Products: TypeAlias = Callable[[list[str]], list[str]]
"""Each ID's product's ID, or the ID itself if it is no variant."""

WINDOW_DAYS = 7  # From a page to a click on it, and again from a click to a purchase.
WINDOW = WINDOW_DAYS * DAY
CLOCK_ERROR = MOST_AHEAD  # A sender's clock may be as far behind ours as it may be ahead.
OTHER_PLACEMENTS = "(other)"
_MOST_PLACEMENTS = 200  # Callers name them, so nothing else bounds a report's size.
_MOST_VALUE = 1e15  # Above any price, and low enough that sums of squares stay finite.
_IDS_AT_ONCE = 20_000

_NEGATIVE = ", ".join(f"'{type}'" for type in sorted(NEGATIVE_TYPES))

# The purchases, and the positive events that name a page. None happened after it was received, whatever its
# sender says. A line with money and no type is a till's. One that gives money back or takes nothing is no
# purchase.
_GATHERED = f"""
    CREATE OR REPLACE TEMP TABLE gathered AS
    SELECT user_id, item_id, recommendation_id,
        epoch_us(least(time, received)) AS time,
        epoch_us(received) AS received,
        coalesce(type = '{PURCHASE}', value IS NOT NULL OR quantity IS NOT NULL)
            AND coalesce(value, 0) >= 0 AND coalesce(quantity, 1) > 0 AS bought,
        least(coalesce(value, 0), {_MOST_VALUE}) AS value
    FROM events
    WHERE (recommendation_id IS NOT NULL OR bought) AND coalesce(type NOT IN ({_NEGATIVE}), true)
        AND events.time >= make_timestamp($since)
        AND least(events.time, events.received) <= make_timestamp($until)
"""

_ACTIONS = """
    CREATE OR REPLACE TEMP VIEW actions AS
    SELECT gathered.rowid AS action, gathered.*, coalesce(product, item_id) AS product
    FROM gathered LEFT JOIN parents USING (item_id)
"""

# A page's ID is only needed to tell it from others of its microsecond, so a hash of it will do.
_CREDITED = f"""
    CREATE OR REPLACE TEMP TABLE credited AS
    SELECT action, named.user_id, named.product, named.time, named.bought, named.value,
        hash(recommendation_id) AS page, epoch_us(pages.time) AS shown, pages.shelf, pages.placement
    FROM pages JOIN (FROM actions WHERE recommendation_id IS NOT NULL) AS named
        USING (recommendation_id, user_id)
    WHERE pages.time BETWEEN make_timestamp($since) AND make_timestamp($until)
        AND ($experiment IS NULL OR pages.experiment = $experiment)
        AND named.time - epoch_us(pages.time) BETWEEN -{CLOCK_ERROR} AND {WINDOW}
        AND (
            list_contains(pages.items, named.product)
            OR list_contains(pages.items, named.item_id)
            OR list_contains(pages.variants, named.item_id)
        )
"""

_TALLY = f"""
    WITH served AS MATERIALIZED (
        SELECT epoch_us(time) // {DAY} AS day, shelf, placement, count(*) AS pages
        FROM pages WHERE time BETWEEN make_timestamp($since) AND make_timestamp($until) GROUP BY ALL
    ), busiest AS (
        SELECT placement FROM served WHERE placement IS NOT NULL
        GROUP BY placement ORDER BY sum(pages) DESC, placement LIMIT $most_placements
    ), clicks AS (
        SELECT DISTINCT page, product, shown, shelf, placement FROM credited
    ), unclaimed AS (
        SELECT user_id, product, time, value, ((time + 1)::HUGEINT << 64) - 1 AS turn
        FROM actions WHERE bought AND action NOT IN (SELECT action FROM credited WHERE bought)
    ), leads AS (  -- They take turns by time. Of two clicks at one time, that on the newer page is the last.
        SELECT user_id, product, time, shown, shelf, placement, (time::HUGEINT << 64) + shown AS turn
        FROM credited SEMI JOIN unclaimed USING (user_id, product)
    ), sales AS (
        SELECT shown, shelf, placement, value FROM credited WHERE bought
        UNION ALL
        SELECT shown, shelf, placement, value FROM unclaimed ASOF JOIN leads USING (user_id, product, turn)
        WHERE unclaimed.time - leads.time <= {WINDOW}
    ), counts AS (
        SELECT day, shelf, placement, pages, 0 AS clicks, 0 AS purchases, 0.0::DOUBLE AS value FROM served
        UNION ALL
        SELECT shown // {DAY}, shelf, placement, 0, 1, 0, 0 FROM clicks WHERE shown >= $since
        UNION ALL
        SELECT shown // {DAY}, shelf, placement, 0, 0, 1, value FROM sales WHERE shown >= $since
    )
    SELECT strftime(make_timestamp(day * {DAY}), '%Y-%m-%d'), shelf,
        if(placement IS NULL OR placement IN (FROM busiest), placement, '{OTHER_PLACEMENTS}'),
        sum(pages), sum(clicks), sum(purchases), fsum(value)
    FROM counts GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
"""


def report(db: DuckDBPyConnection, days: int, now: int, products: Products | None = None) -> Report:
    """The pages of the last `days` days in UTC, of which today is one."""
    return Report(tally(db, _first_day(days, now), now, products, _MOST_PLACEMENTS), WINDOW_DAYS)


def report_reads_from(days: int, now: int) -> int:
    """What to give `Log.reading` for `report`."""
    return tally_reads_from(_first_day(days, now))


def tally_reads_from(since: int) -> int:
    """An earlier page may have had the last click before a purchase, which a later page then does not get."""
    return max(0, since - WINDOW - 2 * CLOCK_ERROR)


def tally(
    db: DuckDBPyConnection, since: int, until: int, products: Products | None, most_placements: int
) -> list[ReportRow]:
    """The pages shown from `since` to `until`, with what is credited to them. Minor placements share rows."""
    _gather(db, since, until, products)
    _match(db, tally_reads_from(since), until, None)
    rows = db.execute(_TALLY, {"since": since, "until": until, "most_placements": most_placements})
    return [ReportRow(*row) for row in rows.fetchall()]


def credit(
    db: DuckDBPyConnection, experiment: str, since: int, until: int, products: Products | None
) -> None:
    """Make `actions`, which holds all purchases, and `credited`: the events that count for its pages."""
    _gather(db, since, until, products)
    _match(db, since, until, experiment)


def _first_day(days: int, now: int) -> int:
    return max(0, now // DAY - days + 1) * DAY


def _gather(db: DuckDBPyConnection, since: int, until: int, products: Products | None) -> None:
    """Make the view `actions` of the events that may count for pages since then, each with its product."""
    first = max(1, since - CLOCK_ERROR)  # A file's row with no time is dated 0.
    db.execute(_GATHERED, {"since": first, "until": until})
    db.execute("CREATE OR REPLACE TEMP TABLE parents (item_id VARCHAR, product VARCHAR)")
    if products:
        _find_parents(db, products)
    db.execute(_ACTIONS)


def _match(db: DuckDBPyConnection, since: int, until: int, experiment: str | None) -> None:
    """Join as written, so that the pages stream by. The optimizer would hold them all, with their items."""
    db.execute("SET disabled_optimizers = 'join_order, build_side_probe_side'")
    db.execute(_CREDITED, {"since": since, "until": until, "experiment": experiment})
    db.execute("RESET disabled_optimizers")


def _find_parents(db: DuckDBPyConnection, products: Products) -> None:
    db.execute("CREATE OR REPLACE TEMP TABLE named_items AS SELECT DISTINCT item_id FROM gathered")
    batch = f"SELECT item_id FROM named_items WHERE rowid >= $first AND rowid < $first + {_IDS_AT_ONCE}"
    first = 0
    while ids := [id for (id,) in db.execute(batch, {"first": first}).fetchall()]:
        found = pa.table({"item_id": ids, "product": products(ids)})
        db.from_arrow(found).filter("item_id <> product").insert_into("parents")
        first += _IDS_AT_ONCE
