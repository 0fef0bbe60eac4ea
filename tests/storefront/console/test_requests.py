"""Building a request in the console, and reading its answer."""

import json
import subprocess
import uuid

from playwright.sync_api import expect

from espalier import RecommendRequest
from espalier.events.messages import Event
from tests.storefront.console.steps import MARKUP, PHONE, SCRIPT, ask_why, fits, press, shows, sign_in


def test_a_history_a_filter_and_rules_make_the_services_own_page(visit, client, monkeypatch):
    page = visit()
    shows(page, client)
    title = client.item("item-299").fields["title"]
    page.get_by_label("Search the catalog").fill("ITEM-299")
    expect(page.locator("#found .name")).to_have_text([title])
    press(page, "Add to history")
    expect(page.locator("#history .name")).to_have_text([title])
    request = {"history": ["item-299"]}
    shows(page, client, **request)
    expect(page.locator("#verdict")).to_contain_text("Certified")
    expect(page.locator("#stages dt")).to_have_text(["queue", "filter", "model", "search", "other"])
    expect(page.locator("#total")).not_to_have_text("0.00 ms")

    page.locator("#filter").fill("title != '😀' AND prize < 40")
    expect(page.locator("#fault mark")).to_have_text("prize")
    expect(page.locator("#fault")).to_contain_text("did you mean 'price'")
    request["filter"] = "price < 40 AND 'DE' IN regions"
    page.locator("#filter").fill(request["filter"])
    shows(page, client, **request)
    expect(page.locator("#fault")).to_have_count(0)

    for rule in ("+ Boost", "+ Boost", "+ Slot", "+ Cap"):  # The first is left empty.
        press(page, rule)
    boost = page.get_by_label("Boost items where").last
    boost.fill("on_sail")
    expect(boost).to_have_attribute("aria-invalid", "true")
    boost.fill("on_sale")
    page.get_by_label("Keep slots for items where").fill("category = 'games'")
    page.get_by_label("Cap items with the same").select_option("category")
    items = shows(
        page,
        client,
        **request,
        boosts=[{"filter": "on_sale", "factor": 2}],
        slots=[{"filter": "category = 'games'", "positions": [2, 5]}],
        caps=[{"attribute": "category", "max": 2}],
    )
    expect(page.locator("#page li").nth(4).locator(".badge").first).to_have_text("slot")

    monkeypatch.setenv("ESPALIER_KEY", "query-secret")
    pasted = subprocess.run(page.locator("#curl").text_content(), shell=True, check=True, capture_output=True)
    assert [item["id"] for item in json.loads(pasted.stdout)["items"]] == [item.id for item in items]


def test_a_user_id_brings_its_history_and_why_gives_each_reason(visit, client):
    user, seen = uuid.uuid4().hex, client.recommend(RecommendRequest()).items[0].id
    client.add_events([Event(user, seen)])
    ranking = client.recommend(RecommendRequest(history=[seen], k=50)).items
    page = visit()
    page.get_by_label("User ID").fill(user)
    shows(page, client, history=[seen])
    answers = {
        seen: "Not eligible. It is in the history.",
        "no/such item": "No item has this ID.",
        ranking[1].id: "Shown at position 2.",
        ranking[-1].id: f"not shown. It scores {ranking[9].score - ranking[-1].score:#.3g} below",
    }
    for id, answer in answers.items():
        expect(ask_why(page, id)).to_contain_text(answer)
        press(page, "Close")


def test_a_sold_out_item_leaves_whoever_marks_it(visit, client):
    page = visit()
    first, second, *_ = shows(page, client)
    press(page.locator("#page"), "Mark sold out")
    expect(page.locator("#page li").first).to_have_attribute("data-id", second.id)
    assert not client.item(first.id).available
    press(page, "Undo")
    expect(page.locator("#page li").first).to_have_attribute("data-id", first.id)

    page.get_by_label("Search the catalog").fill(f"{first.id} {first.fields['title']}")
    expect(page.locator("#found .name").first).to_have_text(first.fields["title"])
    client.write_items([{"id": first.id, "available": False}])
    expect(page.locator("#page li").first).to_have_attribute("data-id", second.id)
    expect(page.locator("#found li").first).to_contain_text("sold out")
    why = ask_why(page, first.id)
    expect(why).to_contain_text("It is sold out.")
    press(why, "Restock")
    expect(why).to_contain_text("Shown at position 1.")


def test_a_page_names_the_variant_on_offer_and_sells_out_that_one(visit, client):
    """The product is a new one, since one that has had variants never stands alone again."""
    fields = client.item("item-7").fields | {"title": "Linen smock", "brand": "Smocks"}
    large, medium = "ZQ-L", f"ZQ-M{MARKUP}"
    client.write_items(
        [{"id": "smock", "available": True, **fields}]
        + [{"id": id, "_parent": "smock", "available": True} for id in (large, medium)]
    )
    page = visit()
    page.locator("#filter").fill("brand = 'Smocks'")
    page.get_by_label("Search the catalog").fill("linen smock")
    expect(page.locator("#page .variant")).to_have_text([f"On offer: {large}"])
    expect(page.locator("#found .variant")).to_have_text(["Variant of smock"] * 2)
    expect(ask_why(page, medium)).to_contain_text(f"its product is shown at position 1, as {large}.")
    press(page, "Close")

    press(page.locator("#page"), "Mark sold out")
    expect(page.locator("#toast")).to_contain_text(f"Linen smock ({large})")
    expect(page.locator("#page .variant")).to_have_text([f"On offer: {medium}"])
    expect(page.locator("#found li").first).to_contain_text("sold out")
    assert [client.item(id).available for id in ("smock", large, medium)] == [True, False, True]

    press(page.locator("#page"), "Why?")
    why = page.locator("#why")
    expect(why).to_contain_text(f"Shown at position 1, as {medium}.")
    expect(why.locator("h3")).to_have_text(["Variant on offer", "Product"])
    expect(page.locator("img:not(h1 img)")).to_have_count(0)
    press(why, "Mark sold out")
    expect(why).to_contain_text("No variant of it is in stock.")
    press(page, "Close")
    expect(page.locator("#page li")).to_have_count(0)
    press(page, "Undo")
    expect(page.locator("#page .variant")).to_have_text([f"On offer: {medium}"])
    client.write_items([{"id": "smock", "_delete": True}])
    expect(ask_why(page, medium)).to_contain_text("Its product is not in the catalog.")
    client.write_items([{"id": id, "_delete": True} for id in (large, medium)])


def test_a_title_that_is_a_script_stays_text_and_fits_a_phone(visit, client):
    (item,) = client.recommend(RecommendRequest(k=1, fields=["title", "brand"])).items
    client.write_items([{"id": item.id, "title": SCRIPT, "brand": MARKUP + "w" * 300}])
    page = visit(**PHONE)
    page.get_by_label("Search the catalog").fill("<script>")
    expect(page.locator("#found .name")).to_have_text([SCRIPT])
    expect(page.locator("#page li").first).to_contain_text(MARKUP)
    press(page.locator("#page"), "Mark sold out")
    expect(page.locator("#toast")).to_contain_text(SCRIPT)
    press(page, "Add to history")
    expect(page.locator("#history .name")).to_have_text([SCRIPT])
    page.locator("#filter").fill(MARKUP)
    expect(page.locator("#fault code")).to_have_text(MARKUP)
    page.locator("#filter").fill("")
    press(page.locator("#found"), "Why?")
    expect(page.locator("#why-title")).to_have_text(SCRIPT)
    expect(page.locator("#why")).to_contain_text(MARKUP)

    # The page's policy would stop a script too, so look for the elements themselves.
    expect(page.locator("body script, img:not(h1 img)")).to_have_count(0)
    expect(page).to_have_title("Espalier console")
    for part in ("html", "#why"):
        assert fits(page.locator(part))
    client.write_items([{"id": item.id, "available": True, **item.fields}])


def test_versions_and_figures_are_shown_and_a_model_can_be_rolled_back(visit, client, swap_model):
    page, before = visit(), client.status()
    shows(page, client)
    version = swap_model()
    shows(page, client)
    expect(page.locator("#version-list li").first).to_contain_text(f"Version {version}")
    expect(page.locator("#figures dt")).to_have_text(["Version", "Feed lag", "Latency p50", "Latency p99"])
    expect(page.locator("#figures dd")).to_contain_text([str(version), "s", "ms", "ms"])

    for choice in ("Cancel", "Swap"):
        press(page, "Roll back")
        press(page.locator("#confirm"), choice)
    expect(page.locator("#versions-notes")).to_have_text(f"Version {version + 1} is live.")
    expect(page.locator("#verdict")).to_contain_text(f"version {version + 1}")
    assert client.status().model == before.model
    shows(page, client)


def test_a_key_is_shown_only_what_it_may_see_and_do(visit, client):
    page = visit("wrong")
    expect(page.locator("#key-notes")).to_have_text("That key is not known.")
    expect(page.locator("main")).to_be_hidden()
    sign_in(page, "replace-with-a-secret")  # The children's key of the recipes.
    shows(page, client, filter="age_rating = 0")
    expect(page.locator("#attributes code")).to_have_text(["id", "title", "category", "price"])
    for hidden in (
        page.get_by_role("button", name="Mark sold out"),
        page.locator("#versions"),
        page.locator("#user"),
    ):
        expect(hidden).to_be_hidden()
    why = ask_why(page, client.items(filter="age_rating > 0").items[0].id)
    expect(why).to_contain_text("No item has this ID.")
    press(page, "Close")

    press(page, "Key")
    sign_in(page, "users-secret")
    expect(page.locator("#workbench")).to_contain_text("lacks the scope")
    press(page, "Key")
    press(page, "Forget the key")
    expect(page.locator("#health")).to_have_text("Locked")


def test_an_outage_is_shown_and_the_console_recovers(visit, client):
    page = visit()
    shows(page, client)
    page.context.set_offline(True)
    expect(page.locator("#health")).to_have_text("Offline")
    page.locator("#filter").fill("on_sale")
    expect(page.locator("#results-notes")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    shows(page, client, filter="on_sale")
    expect(page.locator("#outage")).to_be_hidden()
