"""Shelves and search in the console."""

import uuid

from playwright.sync_api import expect

from espalier import RecommendRequest
from espalier.engine.messages import ExplainRequest
from espalier.events.messages import Event
from tests.inventory.workers import eventually
from tests.storefront.console.steps import ask_why, press, shows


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
