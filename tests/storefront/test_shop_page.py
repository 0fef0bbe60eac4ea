"""espalier.js on a page of another origin, and the demo's storefront, in headless Chromium."""

import json
import re
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import jwt
import pytest
from playwright.sync_api import expect

from espalier import Client, RecommendRequest
from tests.support.forked import Forked
from tests.support.server import Server
from tests.support.shop import trained_shop

PATIENCE_MS = 90_000
SECRET = "s" * 32
KEYS = [
    {"name": "root", "key": "root-secret", "scopes": ["query", "users", "admin"]},
    {"name": "web", "key": "web-secret", "scopes": ["query", "users"], "token_secret": SECRET},
]
MARKUP = """"'><img src=x onerror="document.title = 'ran'">&amp;"""

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture
def visit(browser):
    """Open an address as a new visitor. No script may fail."""
    faults = []
    with ExitStack() as contexts:

        def visit(url, **device):
            page = contexts.enter_context(browser.new_context(**device)).new_page()
            page.set_default_timeout(PATIENCE_MS)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
            page.goto(url)
            return page

        yield visit
    assert faults == []


def eventually(read, expected):
    deadline = time.monotonic() + PATIENCE_MS / 1e3
    while read() != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert read() == expected


def history(client, user):
    return [(event.type, event.item_id) for event in client.user(user).events]


# The module, on a shop's own site.


def sign(user, seconds=600):
    return jwt.encode({"sub": user, "exp": int(time.time()) + seconds}, SECRET, "HS256", {"kid": "web"})


class BlankPages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(b"<!doctype html><title>A shop</title>")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), BlankPages) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.fixture(scope="module")
def server(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("for_browsers")
    (folder / "keys.json").write_text(json.dumps(KEYS))
    with Server.of(trained_shop(), folder, "--keys", folder / "keys.json", "--cors-origin", site) as server:
        yield server


@pytest.fixture
def root(server):
    with server.client("root-secret") as client:
        yield client


@pytest.fixture
def user():
    return f"Zoë ~?>{uuid.uuid4().hex}"


@pytest.fixture
def script(visit, site, server):
    """Run the body of a function on the site's page, with the module's names and those that are given."""

    def script(body, **given):
        return script.page.evaluate(
            f"""async ({{{", ".join(given)}}}) => {{
                const {{ Espalier, EspalierError }} = await import("{server.url}/espalier.js");
                const fault = (error) => [error instanceof EspalierError, error.code, error.message];
                {body}
            }}""",
            given,
        )

    script.page = visit(site)
    return script


def test_pages_follow_the_events_before_them_which_count_for_their_page(script, root, user):
    first, second, refused, item = script(
        """const espalier = new Espalier({ token });
        const first = await espalier.recommend({ k: 3, placement: "module" });
        espalier.send({ type: "view", item_id: first.items[0].id }, first);
        const [second, refused] = await espalier.recommendBatch([{ k: 3 }, { filter: "prize < 1" }]);
        return [first, second, [...fault(refused), refused.field], await espalier.item("item-7")];""",
        token=sign(user),
    )
    assert history(root, user) == [("view", first["items"][0]["id"])]
    expected = root.recommend(RecommendRequest(user_id=user, k=3))
    assert [each["id"] for each in second["items"]] == [each.id for each in expected.items]
    assert refused[:2] == [True, "invalid_filter"] and refused[3] == "filter"
    assert item["fields"]["title"] == root.item("item-7").fields["title"]
    eventually(lambda: sum(row.clicks for row in root.report(2).rows if row.placement == "module"), 1)


def test_calls_share_one_renewal_of_an_expired_token(script, root, user):
    renewals = script(
        """let renewals = 0;
        const espalier = new Espalier({ token: expired, getToken: async () => (renewals++, fresh) });
        const events = [{ item_id: "item-1" }, { item_id: "item-2", type: "cart" }];
        await Promise.all([espalier.item("item-1"), espalier.send(events), espalier.recommend()]);
        await espalier.recommend();
        return renewals;""",
        expired=sign(user, -5),
        fresh=sign(user),
    )
    assert renewals == 1 and history(root, user) == [("view", "item-1"), ("cart", "item-2")]


def test_an_event_survives_leaving_the_page(script, site, root, user):
    with script.page.expect_navigation():
        script(
            """new Espalier({ token }).send({ item_id: "item-1" }); location = "/next";""", token=sign(user)
        )
    eventually(lambda: history(root, user), [("view", "item-1")])

    # One that still waits for a token is sent by the next page, and only for the same user.
    for item, next_user in ("item-2", user), ("item-3", f"{user}-2"):
        script(
            """const espalier = new Espalier({ token, getToken: () => new Promise(() => {}) });
            espalier.send({ item_id });""",
            token=sign(user, -5),
            item_id=item,
        )
        script.page.goto(f"{site}/{item}")
        script("new Espalier({ token });", token=sign(next_user))
        script.page.wait_for_function("sessionStorage.length === 0")
    assert history(root, user) == [("view", "item-1"), ("view", "item-2")]
    assert history(root, f"{user}-2") == []


def test_an_event_that_met_overload_is_sent_by_the_next_page(script, site, root, user):
    problem = {"code": "overloaded", "detail": "Try again."}
    script.page.route(
        "**/v1/events",
        lambda route: route.fulfill(status=429, json=problem, headers={"access-control-allow-origin": "*"}),
        times=1,
    )
    sent = """return new Espalier({ token }).send({ item_id: "item-1" }).catch((error) => error.code);"""
    assert script(sent, token=sign(user)) == "overloaded"
    script.page.goto(f"{site}/next")
    script("new Espalier({ token });", token=sign(user))
    eventually(lambda: history(root, user), [("view", "item-1")])


def test_each_error_says_what_went_wrong(script, site, user):
    faults = script(
        """return Promise.all([
            new Espalier({ token }).send({ item_id: "item-1", type: "purchase" }),
            new Espalier({ token: expired }).recommend(),
            new Espalier({ getToken: () => expired }).recommend(),
            new Espalier({ getToken: () => { throw new Error("signed out"); } }).recommend(),
            new Espalier({ getToken: async () => "<h1>Bad gateway</h1>" }).recommend(),
            new Espalier({ url: location.origin }).item("item-1"),
            new Espalier({ token }).recommend({}, { signal: AbortSignal.abort() }),
        ].map((call) =>
            call.catch((error) => (error instanceof EspalierError ? fault(error) : error.name))));""",
        token=sign(user),
        expired=sign(user, -5),
    )
    assert faults.pop() == "AbortError"
    expected = [
        ("forbidden", "token_events"),
        *[("unauthenticated", "expired")] * 2,
        ("no_token", "signed out"),
        ("no_token", "no token"),
        ("bad_answer", "answered 200"),
    ]
    for (ours, code, message), (expected_code, cause) in zip(faults, expected, strict=True):
        assert ours and code == expected_code and cause in message

    script.page.goto(unlisted := site.replace("127.0.0.1", "localhost"))
    _, code, message = script("return new Espalier({ token }).recommend().catch(fault);", token=sign(user))
    assert code == "unreachable" and f"--cors-origin lacks {unlisted}" in message


def test_serve_has_no_storefront(server):
    for method, path in ("GET", "/shop/"), ("GET", "/shop/shop.js"), ("POST", "/shop/token"):
        assert httpx.request(method, server.url + path).status_code == 404


# The demo.


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The address of its storefront."""
    flags = "--size=300", "--epochs=1", "--http-port=0", "--grpc-port=0"
    command, folder = ["espalier", "demo", *flags], tmp_path_factory.mktemp("demo")
    with Forked([*command, f"--folder={folder}"], stdout=subprocess.PIPE) as process:
        try:
            yield next(line.split()[1] for line in process.stdout if re.match(r"\s*Shop ", line))
        finally:
            process.terminate()
            process.wait()


@pytest.fixture
def console(demo):
    """A client with no key."""
    with Client(demo.removesuffix("/shop/")) as client:
        yield client


def titles(page, shelf):
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    expect(page.locator("#fault, .fault")).to_have_text([""])
    return page.locator(f"#{shelf} a span").all_text_contents()


def own_titles(client, **request):
    return [
        item.fields["title"] for item in client.recommend(RecommendRequest(**request, fields=["title"])).items
    ]


def enter(page, target):
    """Reach it by Tab, and go where it leads."""
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return page.keyboard.press("Enter")
    raise AssertionError(f"Tab does not reach {target}")


def test_the_shelves_change_as_a_visitor_shops_by_keyboard(visit, demo, console):
    page, calls = visit(demo), []
    page.on("request", lambda sent: "/v1/" in sent.url and calls.append(sent))
    before = titles(page, "for_you")
    assert len(before) == len(titles(page, "trending")) == 6 and titles(page, "again") == []
    (user,) = [cookie["value"] for cookie in page.context.cookies()]
    id = console.recommend(RecommendRequest(user_id=user)).items[4].id
    anchored = {"user_id": user, "anchors": [id], "k": 6, "exclude_history": False}

    enter(page, page.locator("#for_you a").nth(4))
    expect(page.locator("h1")).to_have_text(before[4])
    assert titles(page, "similar") == own_titles(console, shelf="similar", **anchored)
    enter(page, page.get_by_role("button", name="Add to cart"))
    eventually(lambda: history(console, user), [("view", id), ("cart", id)])
    enter(page, page.get_by_role("link", name="Cart (1)"))
    expect(page.locator(".lines a")).to_have_text([before[4]])
    assert titles(page, "together") == own_titles(console, shelf="together", **anchored)

    enter(page, page.get_by_role("button", name="Place the order"))
    expect(page.get_by_role("status")).to_contain_text("Thank you")
    assert titles(page, "again") == [before[4]]
    assert before != titles(page, "for_you") == own_titles(console, user_id=user, k=6)
    assert console.user(user).events[-1].value == console.item(id).fields["price"]
    eventually(lambda: (page.reload(), before[4] in titles(page, "trending"))[1], True)

    page.get_by_role("searchbox").fill("TENT")
    page.keyboard.press("Enter")
    expect(page.locator("#query h2")).to_contain_text("TENT")
    assert titles(page, "query") and all("tent" in title for title in titles(page, "query"))

    tokens = {sent.headers["authorization"].split()[1] for sent in calls}
    assert {jwt.decode(token, options={"verify_signature": False})["sub"] for token in tokens} == {user}
    placements = {"home", "home-trending", "home-again", "product", "cart", "search"}
    eventually(lambda: {row.placement for row in console.report(2).rows} >= placements, True)
    assert [(row.clicks, row.purchases) for row in console.report(2).rows if row.clicks] == [(1, 1)]


def test_an_items_text_stays_text_and_fits_a_phone(visit, demo, console):
    id, title = "a/b?c=#d&e", f"zyx {MARKUP} {'W' * 80}"
    change = {"id": id, "title": title, "category": MARKUP, "brand": MARKUP, "price": 1234567.5}
    change["available"] = True
    httpx.post(demo.replace("/shop/", "/v1/items"), json={"items": [change]}).raise_for_status()
    page = visit(demo, viewport={"width": 320, "height": 640}, is_mobile=True)

    def is_plain():
        return page.evaluate("document.documentElement.scrollWidth <= 320 && !document.images.length")

    assert titles(page, "for_you") and is_plain()
    eventually(lambda: (page.goto(f"{demo}?q=zyx"), titles(page, "query"))[1], [title])
    assert is_plain()
    page.locator("#query a").click()
    expect(page.locator("h1")).to_have_text(title)
    page.get_by_role("button", name="Add to cart").dblclick()
    assert is_plain()
    page.get_by_role("link", name="Cart (1)").click()
    expect(page.locator(".lines a")).to_have_text([title])
    assert is_plain()
    page.get_by_role("button", name="Remove").click()
    expect(page.locator("h1")).to_be_focused()
    expect(page.locator("main")).to_contain_text("It is empty.")
    page.goto(f"{demo}?item=never-made")
    expect(page.get_by_role("alert")).to_contain_text("no item has the ID")


def test_the_demo_checks_its_tokens_and_gives_none_to_another_site(demo):
    token, url = httpx.post(f"{demo}token").text, demo.replace("/shop/", "/v1/events")

    def status(token, **event):
        events = {"events": [{"item_id": "item-1", **event}]}
        return httpx.post(url, json=events, headers={"authorization": f"Bearer {token}"}).status_code

    assert [status(token), status(token, type="purchase"), status(sign("u"))] == [200, 403, 401]
    for headers in {"origin": "https://other.example"}, {"host": "other.example"}:
        for path in ("token", "checkout"):
            assert httpx.post(demo + path, headers=headers).status_code == 403
    assert httpx.get(demo.removesuffix("/")).headers["location"] == "/shop/"
