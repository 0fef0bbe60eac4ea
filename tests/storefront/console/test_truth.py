"""What the console shows stays true while the shop changes, and what it advises works."""

import re
import uuid
from contextlib import suppress

from playwright.sync_api import expect

from espalier import RecommendRequest
from espalier.errors import Conflict
from espalier.events.messages import Event
from tests.storefront.console.steps import MARKUP, ask_why, press, shows


def test_the_advised_boost_puts_the_item_on_the_page_past_a_cap_and_a_boost(visit, client):
    page = visit()
    press(page, "+ Cap")
    page.get_by_label("Cap items with the same").select_option("category")
    page.get_by_label("At most").fill("1")
    page.locator("#k").fill("3")
    request = {"k": 3, "caps": [{"attribute": "category", "max": 1}]}
    best = client.recommend(RecommendRequest(k=1, fields=["category"])).items[0]
    rival = client.recommend(RecommendRequest(k=20, filter=f"category = '{best.fields['category']}'")).items[
        -1
    ]
    press(page, "+ Boost")
    page.get_by_label("Boost items where").fill(f"id = '{rival.id}'")
    page.get_by_label("Factor").fill("0.5")
    request["boosts"] = [{"filter": f"id = '{rival.id}'", "factor": 0.5}]
    shows(page, client, **request)

    why = ask_why(page, rival.id)
    expect(why).to_contain_text("would put it at position 1.")
    factor = float(re.search(r"further boost of .(\S+)", why.inner_text())[1])
    request["boosts"].append({"filter": f"id = '{rival.id}'", "factor": factor / 1.02})
    assert rival.id not in [item.id for item in client.recommend(RecommendRequest(**request)).items]
    press(why, "Add this boost")
    expect(page.locator("#page li").first).to_have_attribute("data-id", rival.id)

    press(page, "+ Slot")
    page.get_by_label("Keep slots for items where").fill(f"id = '{rival.id}'")
    page.get_by_label("Positions").fill("1")
    expect(ask_why(page, best.id)).to_contain_text("No boost was found")


def test_a_users_stored_history_is_shown_and_followed(visit, server):
    user, page = f"{uuid.uuid4().hex}/?#{MARKUP}", visit(server=server)
    page.get_by_label("User ID").fill(f" {user} ")
    expect(page.locator("#stored-notes")).to_contain_text("No history is stored")
    expect(page.locator("#history")).not_to_contain_text("new visitor")
    with server.client("root-secret") as client:
        first = shows(page, client)[0]
        client.add_events([Event(user, first.id, type="view")])
        expect(page.locator("#stored .name")).to_have_text([first.fields["title"]])
        shows(page, client, user_id=user)
    expect(page.locator("#stored-notes")).to_be_empty()
    expect(ask_why(page, f" {first.id} ")).to_contain_text("It is in the history.")
    press(page, "Close")
    with page.expect_request("**/v1/recommend"):
        press(page, "Send again")


def test_redis_going_down_shows_in_the_header_and_the_page_recovers(visit, on_redis):
    user, page = uuid.uuid4().hex, visit(server=on_redis)
    with on_redis.client("root-secret") as client:
        client.add_events([Event(user, shows(page, client)[0].id)])
        for redis in (on_redis.feed, on_redis.histories):
            expect(page.locator("#health")).not_to_have_text("Degraded")
            redis.kill()
            try:
                if redis is on_redis.histories:
                    expect(page.locator("#warnings")).to_contain_text("histories cannot be read")
                    expect(page.locator("#health")).to_have_class("badge warn")
                    page.get_by_label("User ID").fill(user)
                    expect(page.locator("#results-notes")).to_contain_text("could not be read")
                expect(page.locator("#health")).to_have_text("Degraded")
            finally:
                redis.start()
        expect(page.locator("#results-notes")).to_be_empty()
        shows(page, client, user_id=user)
    expect(page.locator("#stored .chip")).to_have_count(1)
    expect(page.locator("#health")).not_to_have_text("Degraded")


def test_the_catalog_follows_changes_made_elsewhere(visit, client):
    ids = [f"follow-{uuid.uuid4().hex}" for _ in range(2)]
    client.write_items([{"id": id, "available": True, **client.item("item-7").fields} for id in ids])
    page = visit()
    page.get_by_label("Search the catalog").fill("follow-")
    expect(page.locator("#found li")).to_have_count(2)
    client.write_items([{"id": ids[0], "available": False, "price": 123.45}, {"id": ids[1], "_delete": True}])
    expect(page.locator("#found li")).to_have_text([re.compile("sold out.*price 123.45")])
    client.write_items([{"id": ids[0], "_delete": True}])
    expect(page.locator("#catalog-note")).to_have_text("No item matches.")


def test_a_short_page_says_why_and_rows_show_what_is_filtered(visit, client):
    page = visit()
    for filter, hint in {"id = item-12": "put it in single quotes", "added > now - 7d": "is now()"}.items():
        page.locator("#filter").fill(filter)
        expect(page.locator("#fault")).to_contain_text(hint)
    page.locator("#filter").fill("category = 'Shoes'")
    expect(page.locator("#results-notes")).to_contain_text("Did you mean category = 'shoes'?")
    page.locator("#filter").fill("age_rating = 0 AND title != 'regions'")
    for rows in ("#page li", "#found li"):
        expect(page.locator(rows).first).to_contain_text("age_rating")
        expect(page.locator(rows).first).not_to_contain_text("regions")
    first = shows(page, client, filter="age_rating = 0")[0]
    press(page, "+ Slot")
    page.get_by_label("Keep slots for items where").fill(f"id = '{first.id}'")
    page.get_by_label("Positions").fill("2, 5, 11")
    expect(page.locator("#results-notes p")).to_contain_text(
        ["1 of 2 slots could not be filled", "no slot at 11"]
    )


def test_a_rollback_is_offered_and_announced_only_while_that_holds(visit, client, swap_model):
    swap_model()
    with suppress(Conflict):
        while True:
            client.rollback()
    version, page = client.status().version, visit()
    expect(page.locator("#version-list li").first).to_contain_text(f"Version {version}")
    expect(page.locator("#rollback")).to_be_disabled()
    press(page, "Activate")
    press(page.locator("#confirm"), "Swap")
    expect(page.locator("#versions-notes")).to_have_text(f"Version {version + 1} is live.")
    expect(page.locator("#rollback")).to_be_enabled()
    client.rollback()
    expect(page.locator("#versions-notes")).to_be_empty()


def test_a_late_answer_leaves_the_fault_of_an_invalid_input(visit, client):
    page, held = visit(), []
    shows(page, client)
    page.route("**/v1/recommend", lambda route: held.append(route))
    with page.expect_request("**/v1/recommend"):
        page.locator("#k").fill("3")
    page.locator("#k").fill("")
    expect(page.locator("#fault")).to_be_visible()
    with page.expect_event("requestfinished", lambda sent: sent.url.endswith("/v1/recommend")):
        for route in held:
            route.continue_()
    page.wait_for_event("request", lambda sent: sent.url.endswith("/status"))
    expect(page.locator("#fault")).to_be_visible()
    expect(page.locator("#results")).to_have_class(re.compile("pending"))
