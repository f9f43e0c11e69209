"""The system's Chromium, and the page as a user works it."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# Chromium builds its address bar's popups as pages of their own in every window, a third of a test's time.
_UNUSED = ["WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "SpareRendererForSitePerProcess"]
# A second --disable-features replaces Playwright's, so these repeat what keeps it quiet and off the network.
_QUIET = [
    *("AimEnabled", "HttpsUpgrades", "LensOverlay", "MediaRouter", "NetworkTimeServiceQuerying"),
    *("OptimizationHints", "PaintHolding", "PreconnectToSearch", "Translate"),
]
_PATIENCE_MS = 30_000


@contextlib.contextmanager
def chromium():
    """While this is open, the thread has an event loop, so no async test can run."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("the page's tests need chromium on PATH (apt-get install chromium)")
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        flags = [*_FLAGS, "--disable-features=" + ",".join(_UNUSED + _QUIET)]
        yield playwright.chromium.launch(executable_path=path, args=flags)


class Tab:
    """`problems` gathers script errors, breaches of the page's policy and requests to other hosts."""

    def __init__(self, context, url):
        self.page = page = context.new_page()
        self.problems = []
        self.posted = []
        page.on("pageerror", lambda error: self.problems.append(str(error)))
        page.on("console", lambda line: "Failed to load" in line.text or self.problems.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(url) or self.problems.append(sent.url))
        page.on("request", lambda sent: sent.post_data and self.posted.append(sent.post_data_json))
        page.goto(url)
        self.view = page.locator("[data-view]:not([hidden])")
        self.tokens = self.view.locator(".token")
        self.alternatives = self.view.locator(".inspector").get_by_role("button")
        self.error = self.view.get_by_role("alert")

    def go(self, name):
        self.page.get_by_role("link", name=name).click()
        expect(self.view).to_have_attribute("aria-label", name)

    def part(self, name):
        return self.view.locator(f"[data-part={name}]")

    def figure(self, name):
        return self.view.locator(f"dt:text-is('{name}') + dd")

    def press(self, name):
        self.view.get_by_role("button", name=name, exact=True).click()
        self.settle()

    def start(self, text, **settings):
        self.view.locator("textarea").fill(text)
        for name, value in settings.items():
            self.view.locator(f"[name={name}]").fill(str(value))
        self.part("submit").click()

    def run(self, text, **settings):
        self.start(text, **settings)
        self.settle()

    def pick(self, position, place):
        """Continue from an alternative of the token at that position."""
        self.tokens.nth(position).click()
        self.alternatives.nth(place).click()
        self.settle()

    def settle(self):
        self.part("stop").wait_for(state="hidden")
