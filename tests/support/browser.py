"""The system's Chromium, and the page as a user works it."""

import contextlib
import os
import shutil
from itertools import count
from pathlib import Path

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
_HANDS = Path(__file__).with_name("browser.js")
_FORGET = "import('./static/js/storage.js').then((storage) => storage.forgetAll())"

WIDE = {"width": 1000, "height": 720}
NARROW = {"width": 360, "height": 640}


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
    """One page for many tests, since a new one costs more than most of them.

    `problems` gathers script errors and breaches of the page's policy, such as a request to another host.
    """

    def __init__(self, browser):
        context = browser.new_context(viewport=WIDE, permissions=["clipboard-read", "clipboard-write"])
        context.add_init_script(path=_HANDS)
        self.page = page = context.new_page()
        self.problems = []
        self._visits = count()
        page.on("pageerror", lambda error: self.problems.append(str(error)))
        page.on("console", lambda line: "Failed to load" in line.text or self.problems.append(line.text))
        self.header = page.locator("header")
        self.view = page.locator("[data-view]:not([hidden])")
        self.tokens = self.view.locator(".token")
        self.blocks = self.view.locator(".block")
        self.alternatives = self.view.locator("button.bar")
        self.error = self.view.get_by_role("alert")
        self.status = self.part("progress")

    @property
    def posted(self):
        """The bodies that went to the routes under /v1 since the page was loaded."""
        return self.page.evaluate("hands.posted")

    def open(self, url, view="Generate", size=WIDE):
        if size != self.page.viewport_size:
            self.page.set_viewport_size(size)
        self.page.goto(f"{url}/?{next(self._visits)}#{view.lower()}")  # a new hash alone would load nothing
        self.settle()
        return self

    def forget(self):
        """The next page that is opened starts as in a browser that has never seen it."""
        self.page.evaluate(_FORGET)
        self.problems = []

    def reload(self):
        self.page.reload()
        self.settle()

    def go(self, name):
        self.page.evaluate("(name) => hands.go(name)", name)

    def part(self, name):
        return self.view.locator(f"[data-part={name}]")

    def field(self, name):
        return self.view.locator(f"[name={name}]")

    def button(self, name):
        return self.view.locator(f"button:text-is('{name}')")

    def figure(self, name):
        return self.view.locator(f"dt:text-is('{name}') + dd")

    def text(self):
        return self.part("blocks").text_content()

    def runs(self):
        return self.part("runs").locator("option").count() - 1

    def press(self, name):
        self.page.evaluate("(name) => (hands.press(name), hands.settle())", name)

    def fill(self, **fields):
        self.page.evaluate("(fields) => hands.fill(fields)", fields)

    def start(self, text, **settings):
        self.page.evaluate("(fields) => hands.submit(fields)", {"text": text, **settings})

    def run(self, text, **settings):
        self.page.evaluate("(fields) => (hands.submit(fields), hands.settle())", {"text": text, **settings})

    def pick(self, position, place):
        """Continue from an alternative of the token at that position."""
        self.tokens.nth(position).click()
        self.alternatives.nth(place).click()
        self.settle()

    def settle(self):
        self.page.evaluate("hands.settle()")

    def complaint(self):
        """What the browser says of the field that it refused."""
        return self.page.evaluate("document.activeElement.validationMessage")

    def enter_key(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")
