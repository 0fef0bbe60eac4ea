"""The log's two views, made from rows that a test writes out."""

from datetime import UTC, datetime, timedelta

import duckdb
import pyarrow as pa

from espalier.catalog.values import DAY, SECOND
from espalier.versions.messages import Arm, Experiment

MINUTE, HOUR = 60 * SECOND, 3600 * SECOND
START = 20_000 * DAY  # 2024-10-04, at midnight.

_TEXT, _TIME = pa.string(), pa.timestamp("us")
EVENTS = pa.schema(
    {"user_id": _TEXT, "item_id": _TEXT, "time": _TIME, "received": _TIME, "type": _TEXT}
    | {"value": pa.float64(), "quantity": pa.float64(), "recommendation_id": _TEXT}
)
PAGES = pa.schema(
    {"recommendation_id": _TEXT, "time": _TIME, "user_id": _TEXT, "placement": _TEXT, "shelf": _TEXT}
    | {
        "items": pa.list_(_TEXT),
        "variants": pa.list_(_TEXT),
        "experiment": _TEXT,
        "arm": _TEXT,
        "model": _TEXT,
    }
)


def page(id, at=0, user="ann", items=("hat", "boot"), arm=None, **more):
    """Times are microseconds after START."""
    return {
        "recommendation_id": id,
        "time": START + at,
        "user_id": user,
        "placement": "home",
        "shelf": "for_you",
        "items": list(items),
        "variants": [],
        "experiment": arm and "trial",
        "arm": arm,
        "model": "first",
    } | more


def event(type, at, page=None, user="ann", item="hat", received=None, **more):
    return {
        "user_id": user,
        "item_id": item,
        "time": START + at,
        "received": START + (at if received is None else received),
        "type": type,
        "recommendation_id": page,
    } | more


def views(pages, events):
    db = duckdb.connect(config={"threads": 1})
    db.register("pages", pa.Table.from_pylist(pages, PAGES))
    db.register("events", pa.Table.from_pylist(events, EVENTS))
    return db


def trial(weights=None, stopped=None):
    def moment(at):
        return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=START + at)

    weights = weights or {"control": 50, "new": 50}
    arms = [Arm(name=name, weight=weight, model="first") for name, weight in weights.items()]
    return Experiment(
        name="trial", placement="home", arms=arms, started=moment(0), stopped=stopped and moment(stopped)
    )
