"""The console by keyboard, by mouse and on a phone."""

from playwright.sync_api import expect

from espalier import RecommendRequest
from tests.storefront.console.steps import PHONE, fits, press, shows, sign_in


def test_the_keyboard_passes_the_catalog_quickly_and_copies_the_command(visit, client):
    page = visit(permissions=["clipboard-read", "clipboard-write"])
    expect(page.locator("#found li")).to_have_count(30)
    page.get_by_label("Search the catalog").focus()
    for _ in range(9):
        page.keyboard.press("Tab")
    expect(page.locator("#filter")).to_be_focused()
    page.get_by_label("Search the catalog").focus()
    for key in ("Tab", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    third = client.items().items[2]
    shows(page, client, history=[third.id])

    page.get_by_text("This request, for curl").focus()
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#toast")).to_have_text("Copied.")
    assert page.evaluate("navigator.clipboard.readText()") == page.locator("#curl").text_content()


def test_the_request_outlasts_reload_and_back_but_not_its_key(visit, client, embedded):
    page = visit()
    press(page, "Add to history")
    page.locator("#filter").fill("price < 60")
    page.locator("#k").fill("4")
    press(page, "+ Cap")
    page.get_by_label("Cap items with the same").select_option("category")
    page.get_by_label("At most").fill("1")
    request = {"history": [client.items().items[0].id], "caps": [{"attribute": "category", "max": 1}]}
    page.reload()
    shows(page, client, **request, filter="price < 60", k=4)
    page.goto(f"{embedded.url}/icon.svg")
    page.go_back()
    shows(page, client, **request, filter="price < 60", k=4)
    press(page, "Key")
    sign_in(page, "query-secret")
    shows(page, client)


def test_a_double_click_acts_once_and_undo_is_in_reach_over_a_dialog(visit, client):
    page = visit()
    first = shows(page, client)[0]
    press(page.locator("#page"), "Why?")
    press(page.locator("#why"), "Mark sold out")
    expect(page.locator("#why")).to_contain_text("It is sold out.")
    writes = []
    page.on(
        "request", lambda sent: sent.method == "POST" and sent.url.endswith("/items") and writes.append(sent)
    )
    page.get_by_role("button", name="Undo").dblclick()
    expect(page.locator("#why")).to_contain_text("Shown at position 1.")
    assert len(writes) == 1
    assert client.item(first.id).available
    press(page, "Close")
    expect(page.locator("body > #toast")).to_contain_text("is back in stock")
    page.get_by_role("button", name="Add to history").first.dblclick()
    expect(page.locator("#history .chip")).to_have_count(1)


def test_a_new_search_starts_at_its_top(visit):
    page = visit()
    press(page, "Show more")
    expect(page.locator("#found li")).to_have_count(60)
    expect(page.locator("#found li").nth(30).get_by_role("button").first).to_be_focused()
    page.get_by_label("Search the catalog").fill("item-2")
    expect(page.locator("#found li")).to_have_count(30)
    expect(page.locator("#found li").first).to_be_in_viewport()


def test_a_phone_fits_a_long_title_a_price_and_a_fault_under_its_filter(visit, client):
    (item,) = client.recommend(RecommendRequest(k=1, fields=["title", "brand"])).items
    title = "Waterproof breathable insulated hiking jacket with a detachable hood, dark green"
    client.write_items([{"id": item.id, "title": title, "brand": "The Great Northern Outfitting Company"}])
    try:
        page = visit(**PHONE)
        page.get_by_label("Search the catalog").fill(title)
        expect(page.locator("#found .name")).to_have_text([title])
        for rows in ("#found li", "#page li"):
            assert fits(page.locator(rows).first.get_by_text("price"))
        press(page, "Add to history")
        press(page.locator("#page"), "Why?")
        expect(page.locator("#why")).to_contain_text("Shown at")
        assert all(fits(page.locator(part)) for part in ("html", "#request", "#why"))
        press(page, "Close")
    finally:
        client.write_items([{"id": item.id, **item.fields}])

    page.locator("#filter").fill("prize < 3")
    fault, filter = (page.locator(part).bounding_box() for part in ("#fault", "#filter"))
    assert 0 < fault["y"] - filter["y"] - filter["height"] < 16
