from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.storefront.console.steps import sign_in

PATIENCE_MS = 90_000

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture
def visit(browser, embedded):
    """Open the console and give it a key. No script may fail, and nothing may load from elsewhere."""
    faults = []
    with ExitStack() as contexts:

        def visit(key="root-secret", server=embedded, at="", **device):
            page = contexts.enter_context(browser.new_context(**device)).new_page()
            page.set_default_timeout(PATIENCE_MS)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
            page.on("request", lambda sent: sent.url.startswith(server.url) or faults.append(sent.url))
            page.goto(f"{server.url}/{at}")
            sign_in(page, key)
            return page

        yield visit
    assert faults == []
