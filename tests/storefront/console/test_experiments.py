"""Experiments and reports in the console."""

import random
import re
import zlib

import pytest
from playwright.sync_api import expect

from espalier import RecommendRequest
from espalier.events.messages import Event
from espalier.versions.messages import Arm, NewExperiment
from tests.inventory.workers import eventually
from tests.storefront.console.steps import MARKUP, PHONE, fits, press, shows


@pytest.fixture
def name(client, request):
    """For an experiment or a placement. None is left running."""
    yield f"{zlib.crc32(request.node.name.encode()):x}"
    for experiment in client.experiments():
        if not experiment.stopped:
            client.stop_experiment(experiment.name)


def shop(client, placement, users, chances):
    """Each of these new users sees a page, and buys its first item with the chance of their arm."""
    dice, ids = random.Random(0), [f"{placement}-{user}" for user in users]
    pages = client.recommend_batch([RecommendRequest(user_id=id, placement=placement, k=1) for id in ids])
    client.add_events(
        [
            Event(id, page.items[0].id, type="purchase", value=12.5, recommendation_id=page.recommendation_id)
            for id, page in zip(ids, pages, strict=True)
            if dice.random() < chances[page.arm]
        ]
    )


def go_to(page, view):
    page.get_by_role("link", name=view).click()


def start(page, name, placement):
    page.locator("#new-name").fill(name)
    page.get_by_label("Placement").fill(placement)
    page.keyboard.press("Enter")


def figures(row):
    return [f"{row.pages:,}", f"{row.clicks:,}", f"{row.purchases:,}", f"{row.value:,.2f}"]


def test_an_experiment_is_started_followed_and_promoted(visit, client, swap_model, name):
    other = client.status().model
    swap_model()
    live, page = client.status().model, visit()
    press(page, "+ Boost")
    page.get_by_label("Boost items where").fill("on_sale")
    page.locator("#shelf").select_option("trending")
    go_to(page, "Experiments")
    second = page.get_by_role("group", name="Arm 2")
    second.get_by_label("Weight").fill("60")
    second.get_by_label("Model").select_option(other)
    second.get_by_label("With the request's rules").check()
    start(page, name, f"{name}-home")
    expect(page.locator("#experiment-title")).to_have_text(name)
    control, new = client.experiments()[0].arms
    assert control == Arm("control", 50, live) and new.shelf == "trending"
    expect(page.locator("#arms")).to_contain_text("shelf trending")
    assert (new.weight, new.model, [(b.filter, b.factor) for b in new.boosts]) == (
        60,
        other,
        [("on_sale", 2)],
    )
    expect(page.locator(".verdict")).to_contain_text("No winner yet")
    expect(page.locator("#plots strong")).to_have_text(["not known yet"] * 3)
    expect(page.locator("#experiment")).not_to_contain_text("Simulated")

    for first in (0, 250, 500):
        shop(client, f"{name}-home", range(first, first + 250), {"control": 0.3, "new": 0.9})
    results = client.experiment(name)
    expect(page.locator(".verdict")).to_have_text(results.verdict)
    expect(page.locator("#outcome")).to_contain_text("Balanced")
    assert results.winner == "new"
    for row, arm in zip(page.locator("#arms tbody tr").all(), results.arms, strict=True):
        expect(row.locator("td")).to_have_text([f"{arm.weight:g}", str(arm.users), *figures(arm)])
    lift = results.arms[1].lift.purchases
    words = f"{lift.estimate:+.1%} ({lift.low:+.1%} to {lift.high:+.1%})"
    plot = page.locator("figure", has_text="Purchases")
    expect(plot.locator("strong")).to_have_text(words)
    page.get_by_text("The plots as a table").click()
    expect(page.locator("#looks tbody tr").first).to_contain_text(words)

    press(page, "Stop, and promote new")
    expect(page.locator("#confirm")).to_contain_text("Its rules are not kept")
    press(page.locator("#confirm"), "Cancel")
    assert not client.experiments()[0].stopped
    press(page, "Stop, and promote new")
    press(page.locator("#confirm"), "Promote")
    expect(page.locator("#experiment-about")).to_contain_text("new was promoted")
    expect(page.locator("#experiment-actions button")).to_have_count(0)
    eventually(lambda: client.status().model == other)  # The page can show it before the swap.
    expect(page.locator("#looks tbody tr")).to_have_count(len(client.experiment(name).looks))
    expect(page.locator("#looks")).to_be_visible()

    # The band ends where the interval does, on the scale that the estimate and the line of zero set.
    band = [
        float(point.split(",")[1]) for point in plot.locator("polygon").last.get_attribute("points").split()
    ]
    estimate = float(plot.locator("circle").get_attribute("cy"))
    zero = float(plot.locator(".zero").get_attribute("y1")) - float(
        plot.locator("svg svg").get_attribute("y")
    )
    ends = [lift.estimate * (zero - y) / (zero - estimate) for y in band[len(band) // 2 - 1 :][:2]]
    assert ends == pytest.approx([lift.high, lift.low], rel=0.02)


def test_a_refused_start_keeps_the_form_and_a_stop_keeps_the_model(visit, client, name):
    client.start_experiment(NewExperiment(name, name, [Arm("a"), Arm("b")]))
    live, page = client.status().model, visit(at="#experiments")
    start(page, f"{name}-2", "console")
    expect(page.locator("#new-notes")).to_contain_text("the console's own")
    press(page, "+ Arm")
    page.keyboard.type("third")
    start(page, f"{name}-2", name)
    expect(page.locator("#new-notes")).to_contain_text("stop it first")
    press(page, f"Stop {name}")
    press(page.locator("#confirm"), "Stop")
    expect(page.locator("#experiment-about")).to_contain_text("No arm was promoted")
    press(page, "Start")
    expect(page.locator("#arms tbody bdi")).to_have_text(["control", "new", "third"])
    assert client.status().model == live
    page.get_by_role("link", name=name, exact=True).click()
    expect(page.locator("#arms tbody bdi")).to_have_text(["a", "b"])


def test_simulated_figures_are_marked_and_names_stay_text_on_a_phone(visit, client, name):
    placement = f"simulated-{MARKUP}"
    client.start_experiment(NewExperiment(name, placement, [Arm(MARKUP), Arm("w" * 64)]))
    shop(client, placement, range(60), {MARKUP: 0.5, "w" * 64: 0.5})
    page = visit(at="#experiments", **PHONE)
    expect(page.locator("#experiment-about")).to_contain_text("Simulated.")
    expect(page.locator("#plots h3")).to_contain_text(MARKUP)
    assert fits(page.locator("html"))

    go_to(page, "Reports")
    expect(page.locator("#report-notes")).to_contain_text("Simulated.")
    for users in ((), range(60, 100)):  # The second lot arrive while it is open.
        if users:
            shop(client, placement, users, {MARKUP: 1, "w" * 64: 1})
        row = [row for row in client.report().rows if row.placement == placement][-1]
        shown = page.locator("#report-days tr", has_text=placement).first
        expect(shown.locator("th, td")).to_have_text(
            [row.day, row.shelf, f"{placement} simulated", *figures(row)]
        )
    expect(page.locator("img:not(h1 img)")).to_have_count(0)
    assert fits(page.locator("html"))


def test_the_consoles_own_pages_are_kept_apart_from_a_shops(visit, client):
    def pages():
        return sum(row.pages for row in client.report().rows if row.placement != "console")

    before, page = pages(), visit()
    page.get_by_label("User ID").fill("someone")
    expect(page.locator("#curl")).to_contain_text("someone")
    expect(page.locator("#curl")).not_to_contain_text("placement")
    press(page.locator("#page"), "Why?")
    expect(page.locator("#why")).to_contain_text("Shown at position 1")
    assert pages() == before
    assert "console" in {row.placement for row in client.report().rows}
    press(page, "Close")
    go_to(page, "Reports")
    expect(page.locator("#report-rules")).to_contain_text("left out")
    expect(page.locator("#report-days")).not_to_contain_text("console")


def test_a_slow_report_is_asked_for_once_and_only_while_it_is_shown(visit, client):
    def wait_for_polls():
        for _ in range(2):
            page.wait_for_event("request", lambda sent: sent.url.endswith("/status"))

    page, held = visit(), []
    page.route(re.compile("/v1/(reports|experiments)"), lambda route: held.append(route))
    wait_for_polls()
    assert held == []
    go_to(page, "Reports")
    for days in ("30", "90"):
        page.get_by_label("Period").select_option(days)
    wait_for_polls()
    assert len(held) == 1
    with page.expect_request("**/reports?days=90"):
        held[0].continue_()
    page.unroute_all(behavior="ignoreErrors")


def test_a_key_without_admin_gets_neither_view(visit, client):
    page = visit("query-secret", at="#experiments")
    shows(page, client)
    for part in ("#views", "#experiments-view", "#reports-view"):
        expect(page.locator(part)).to_be_hidden()
