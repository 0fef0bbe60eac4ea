"""docs/start.md, followed as it is written: its commands in a shell, and its site in headless Chromium.

Only the two ports differ. Each step that the page leaves to its reader is done where the page asks for it.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from loadtest.stack import free_ports

ROOT = Path(__file__).parents[1]
PATIENCE = 300  # Seconds. A first run compiles kernels.
BLOCK = re.compile(r"(?:Save this as `(\S+)`:\n\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Newcomer:
    """Goes through the page's blocks in order. The first terminal keeps its folder and its variables."""

    def __init__(self, checkout, stack):
        service, site = free_ports(2)
        self.service, self.site = f"http://localhost:{service}", f"http://localhost:{site}"
        ports = {"8080": str(service), "8000": str(site)}
        page = re.sub(r"\b80[08]0\b", lambda port: ports[port[0]], (ROOT / "docs/start.md").read_text())
        self.blocks = BLOCK.findall(page[page.index("\n## 1. ") :])
        self.new_terminal = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "ESPALIER_URL": self.service,
            "ESPALIER_HTTP_PORT": str(service),
            "ESPALIER_GRPC_PORT": "0",
        }
        self.variables = self.new_terminal | {"PWD": str(checkout)}
        self.checkout, self.stack = checkout, stack

    def take(self, language):
        """The next block, after saving the files that come before it."""
        name, found, text = self.blocks.pop(0)
        if name:
            Path(self.variables["PWD"], name).write_text(text)
            return self.take(language)
        assert found == language, text
        return text

    def run(self):
        script, saved = self.take("sh"), self.checkout / "variables"
        done = subprocess.run(
            ["bash", "-euc", f"{script}env -0 > {saved}"],
            cwd=self.variables["PWD"],
            env=self.variables,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, f"{script}{done.stdout}{done.stderr}"
        self.variables = dict(each.split("=", 1) for each in saved.read_text().split("\0")[:-1])
        return done.stdout

    def start(self, ready):
        """Run the next block in a new terminal, until the address `ready` answers."""
        command = ["bash", "-euc", self.take("sh")]
        process = subprocess.Popen(
            command, cwd=self.variables["PWD"], env=self.new_terminal, start_new_session=True
        )
        self.stack.callback(process.wait)
        self.stack.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
        deadline = time.monotonic() + PATIENCE
        with httpx.Client() as http:
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if http.get(ready).is_success:
                        return
                time.sleep(0.1)
        pytest.fail(f"{ready} never answered")

    def get(self, path):
        headers = {"Authorization": f"Bearer {self.variables['ESPALIER_KEY']}"}
        return httpx.get(self.service + path, headers=headers, timeout=PATIENCE).json()


@pytest.fixture
def newcomer(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    with ExitStack() as stack:
        yield Newcomer(tmp_path, stack)


@pytest.fixture
def tab():
    program = shutil.which("chromium") or pytest.fail("This needs chromium on PATH: run scripts/test-tools.")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"]).new_page()
        page.set_default_timeout(60_000)
        yield page


def shelf(tab):
    links = tab.locator("#shelf a")
    expect(links).to_have_count(6, timeout=60_000)
    return links.all_text_contents()


def at_home(report):
    """The placement's totals. It has two rows if midnight has passed."""
    rows = [row for row in report["rows"] if row["placement"] == "home"]
    return {name: sum(row[name] for row in rows) for name in ("pages", "clicks", "purchases", "value")}


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_shop_gets_from_its_exports_to_an_experiment(newcomer, tab):
    newcomer.run()  # The folder.
    newcomer.run()  # The exports.
    checked = newcomer.run()
    assert set(newcomer.take("text").splitlines()) <= set(checked.splitlines()) and "(100.0%)" in checked
    assert "Wrote model" in newcomer.run()

    newcomer.run()  # The keys.
    newcomer.start(f"{newcomer.service}/readyz")
    pushed, page = newcomer.run().splitlines()
    prices = [item["fields"]["price"] for item in json.loads(page)["items"]]
    assert "200 users" in pushed and len(prices) == 3 and max(prices) < 50

    newcomer.start(newcomer.site)
    tab.goto(newcomer.site)
    chosen = shelf(tab)[0]
    tab.get_by_role("link", name=chosen).click()
    # A person takes longer to press the button than the click takes to arrive.
    wait_until(lambda: at_home(newcomer.get("/v1/reports"))["clicks"])
    tab.get_by_role("button", name="Buy").click()
    tab.get_by_role("link", name="Back to the shop").click()
    assert chosen not in shelf(tab)

    wait_until(lambda: at_home(newcomer.get("/v1/reports"))["pages"] == 2)
    report, shown = json.loads(newcomer.run()), json.loads(newcomer.take("json"))
    assert at_home(report) | {"shelf": report["rows"][-1]["shelf"], "placement": "home"} == shown

    assert "Started cheaper-first" in newcomer.run()
    tab.reload()
    shelf(tab)
    wait_until(lambda: any(arm["users"] for arm in newcomer.get("/v1/experiments/cheaper-first")["arms"]))
    assert sorted(re.findall(r"^(?:control|cheaper) +(\d+)", newcomer.run(), re.MULTILINE)) == ["0", "1"]
    assert "Stopped cheaper-first" in newcomer.run()

    assert "Nothing to change" in newcomer.run()
    assert not newcomer.blocks

    command = ["espalier", "experiments", "list"]
    with_no_key = subprocess.run(command, env=newcomer.new_terminal, capture_output=True, text=True)
    assert with_no_key.returncode == 1 and "--key, or in ESPALIER_KEY" in with_no_key.stderr
