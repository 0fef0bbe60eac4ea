"""A real worker whose model reads types, times and orders."""

import time
from pathlib import Path

import pytest

from espalier import Event, PastEvent, RecommendRequest
from tests.support.server import Server

MODEL = Path(__file__).parents[1] / "fixtures/model-format-2"


def test_stored_events_give_the_page_of_the_same_events_in_a_request(tmp_path):
    (items := tmp_path / "items.csv").write_text("id\n" + "".join(f"item-{n}\n" for n in range(24)))
    now = int(time.time())
    events = [
        ("item-3", "purchase", now - 900_000),
        ("item-7", "purchase", now - 900_000),
        ("item-1", "cart", now - 7200),
    ]
    with Server(tmp_path, "--model", MODEL, "--items", items) as server, server.client() as client:

        def scores(**fields):
            page = client.recommend(
                RecommendRequest(k=24, goal="purchase", at=now, exclude_history=False, **fields)
            )
            assert page.certified and not page.notices
            return {item.id: item.score for item in page.items}

        client.add_events([Event("u", id, at, type=type) for id, type, at in reversed(events)])
        typed = scores(events=[PastEvent(*each) for each in events])
        assert scores(user_id="u") == pytest.approx(typed, abs=1e-5)
        for plainer in (
            [PastEvent(id, type) for id, type, _ in events],
            [PastEvent(id, None, at) for id, _, at in events],
        ):
            assert scores(events=plainer) != pytest.approx(typed, abs=1e-2)
