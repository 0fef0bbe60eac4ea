"""`espalier events push` with types and amounts, and over what the first release pushed."""

import hashlib
import uuid
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime

import msgspec
import pytest
from redis import Redis

from espalier.catalog.values import SECOND, now_micros
from espalier.errors import InvalidInput
from espalier.events import records
from tests.storefront.test_service import by_user, events
from tests.support.transports import Http, ids


@pytest.fixture
def user():
    return uuid.uuid4().hex


@pytest.fixture
def redis(on_redis):
    with Redis.from_url(on_redis.histories.url) as client:
        yield client


@pytest.fixture
def push(on_redis, redis, user, tmp_path):
    """Pushes rows as the user's, and returns the user's stored events."""

    def push(header, rows, *flags):
        file = tmp_path / "events.csv"
        file.write_text("\n".join([f"user,{header}", *(row.replace("@", user) for row in rows)]))
        events(on_redis, "push", file, *flags)
        return records.events_of(redis.get(key_of(user)))

    return push


def key_of(user):
    return f"{{espalier:feed}}:history:{user}"


def test_types_amounts_and_negatives_are_pushed_once(push, on_redis, user):
    header = "item,time,event_type,value,quantity,order_id"
    rows = [
        "@,item-3,2020-01-01,view_item,,,",
        "@,item-3,2020-01-02 10:00,purchase,19.5,2,A1",
        "@,item-7,2020-01-02 10:01,purchase,4,1,A1",
        "guest,item-7,2020-01-02 11:00,purchase,4,1,A2",
        "@,item-7,2020-01-03,purchase,-4,-1,A3",
        "@,item-40,2020-01-04,dislike,,,",
    ]
    stored = push(header, rows)
    assert [(e.item, e.type, e.value, e.quantity) for e in stored] == [
        ("item-3", "view", None, None),
        ("item-3", "purchase", 19.5, 2),
        ("item-7", "purchase", 4, 1),
        ("item-7", "return", -4, 1),
        ("item-40", "dislike", None, None),
    ]
    assert stored[1].time == stored[2].time
    assert push(header, rows[::-1]) == push(header, rows[1:]) == stored
    with closing(Http(on_redis, "root-secret")) as api:
        page = by_user(api, user, candidates=["item-3", "item-40"], exclude_history=False)
    assert ids(page) == ["item-3"]


def test_files_of_one_type_each_do_not_hide_each_other_s_rows(push):
    for type in ("view", "purchase", "return", "view"):
        stored = push("item,date,type", [f"@,A,2020-01-01,{type}"])
    assert [event.type for event in stored] == ["view", "purchase", "return"]


def test_a_type_that_is_too_long_stops_the_push_before_it_starts(push, redis, user):
    with pytest.raises(InvalidInput, match=r"the type .* is over 64 characters"):
        push("item,type", ["@,A,view", f"@,B,{'x' * 65}"], "--batch-size", 1)
    assert not redis.exists(key_of(user))


def test_undated_rows_keep_their_turn_when_a_second_push_fills_a_call(push):
    rows = ["0-first,A,view"] * 10 + [f"@,i{n},{'purchase' if n % 5 == 0 else 'view'}" for n in range(70)]
    once = [event.item for event in push("item,type", rows)]
    assert len(once) == 14 + 50 and once == sorted(once, key=lambda item: int(item[1:]))
    assert [event.item for event in push("item,type", rows, "--batch-size", 75)] == once


def as_first_released(rows, now):
    """The record that 0.1.0 made of a file's items and times. With no times, its IDs covered the file."""
    seen, stored = Counter(), []
    for item, time in rows:
        name = f"{time.isoformat() if time else 'digest of the file'} {item}"
        seen[name] += 1
        id = hashlib.blake2s(f"{seen[name]} {name}".encode(), digest_size=12).hexdigest()
        mark = hashlib.blake2s(id.encode(), digest_size=8).digest()
        stored.append([item, int(time.timestamp()) * SECOND if time else now, mark, now])
    return b"\x01" + msgspec.msgpack.encode(stored[-50:])


@pytest.mark.parametrize("length", [12, 80])
@pytest.mark.parametrize(
    "columns", ["item", "item type", "item time", "item time type", "item time order_id", "item time qty"]
)
def test_a_push_over_the_first_release_s_gives_what_a_first_push_gives(push, redis, user, columns, length):
    table = [
        {
            "item": f"i{n % 7}",
            "time": datetime(2020, 1, 1 + n // 4, 10, n % 4 // 2, tzinfo=UTC),
            "type": ["view", "purchase", "view", "return", "view"][n % 5],
            "order_id": n // 4 + 1,
            "qty": 1 if n % 5 else -1,
        }
        for n in range(length)
    ]
    header = columns.replace(" ", ",")
    rows = [",".join(["@", *(str(row[name]) for name in columns.split())]) for row in table]

    def pushed():
        return [(event.item, event.time, event.type, event.mark) for event in push(header, rows)]

    fresh = pushed()
    old = [(row["item"], row["time"] if "time" in columns else None) for row in table]
    redis.set(key_of(user), as_first_released(old, now_micros()))
    assert pushed() == fresh and len(fresh) >= min(length, 50)
