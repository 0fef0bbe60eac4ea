"""Shelves and search in the console."""

import json
import shlex
import uuid

from playwright.sync_api import expect

from espalier import RecommendRequest
from espalier.engine.messages import ExplainRequest
from espalier.events.messages import Event
from tests.inventory.workers import eventually
from tests.storefront.console.steps import PHONE, ask_why, fits, press, shows


def says(page, id, answer):
    expect(ask_why(page, id)).to_contain_text(answer)
    press(page, "Close")


def test_a_shelf_and_a_query_make_the_services_own_page_and_why_explains_it(visit, client):
    ranking = client.recommend(RecommendRequest(k=50, fields=["title"])).items
    bought, other, user = ranking[-1], ranking[0], uuid.uuid4().hex
    client.add_events([Event(user, bought.id, type="purchase")])
    eventually(lambda: not client.explain(ExplainRequest(shelf="trending", item_id=bought.id)).level_scores)
    page = visit()
    page.locator("#shelf").select_option("trending")
    says(page, bought.id, "The shelf gives it a score of its own")
    says(page, client.recommend(RecommendRequest(shelf="trending", k=300)).items[-1].id, "does not list it")

    page.locator("#shelf").select_option("again")
    page.get_by_label("User ID").fill(user)
    assert [item.id for item in shows(page, client, shelf="again", user_id=user)] == [bought.id]
    says(page, other.id, "has not bought it")

    page.locator("#shelf").select_option("For you")
    page.get_by_label("Query").fill(other.fields["title"])
    shows(page, client, user_id=user, query=other.fields["title"])
    says(page, bought.id, "It lacks a word of the query.")
    says(page, other.id, "plan is scan")


def test_anchors_come_from_the_catalog_and_outlast_a_reload(visit, client):
    anchor, page = client.items().items[0], visit(**PHONE)
    page.locator("#shelf").select_option("similar")
    expect(page.locator("#fault")).to_contain_text("needs at least one")
    for _ in range(2):
        press(page, "Anchor on")
    page.get_by_label("Query").fill(query := anchor.fields["category"])
    page.reload()
    expect(page.locator("#anchors .name")).to_have_text([anchor.fields["title"]])
    request = {"shelf": "similar", "anchors": [anchor.id], "query": query}
    assert shows(page, client, **request)
    assert json.loads(shlex.split(page.locator("#curl").text_content())[-1]).items() >= request.items()
    assert fits(page.locator("html"))
    says(page, anchor.id, "It is an anchor.")

    page.locator("#shelf").select_option("For you")
    shows(page, client, query=query)
    expect(page.locator("#anchors")).to_be_hidden()
    expect(page.locator("#curl")).not_to_contain_text("anchors")
