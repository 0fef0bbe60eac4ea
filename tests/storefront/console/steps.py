"""What the console's tests do in headless Chromium."""

from playwright.sync_api import expect

from espalier import RecommendRequest

SCRIPT = "<script>document.title = 'ran'</script>"
MARKUP = """"'><img src=x onerror="document.title = 'ran'">&amp;"""
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True}


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    press(page, "Connect")


def press(within, name):
    within.get_by_role("button", name=name).first.click()


def shows(page, client, **request):
    """Wait until the console shows the service's own answer to `request`, and return its items."""
    items = client.recommend(RecommendRequest(**request, fields=["title"])).items
    expect(page.locator("#page .name")).to_have_text([item.fields["title"] for item in items])
    expect(page.locator("#page .score")).to_contain_text([f"{item.score:.2f}" for item in items])
    return items


def ask_why(page, id):
    page.get_by_label("An item ID to ask about").fill(id)
    press(page, "Ask why")
    return page.locator("#why")


def fits(part):
    return part.evaluate("node => node.scrollWidth <= node.clientWidth")
