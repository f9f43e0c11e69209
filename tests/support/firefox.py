"""The system's Firefox, driven through WebDriver BiDi, since Playwright needs a build of its own."""

import asyncio
import contextlib
import json
import re
import shutil
from itertools import count

import aiohttp
import pytest

_PATIENCE_SECONDS = 120
# Without names or a proxy, its own services stay off the network.
_OFFLINE = 'user_pref("network.dns.disabled", true);\nuser_pref("network.proxy.type", 0);\n'


class Firefox:
    """One tab. `problems` gathers what it logs."""

    def __init__(self, socket):
        self._socket, self._numbers = socket, count()
        self.context, self.problems = None, []

    async def send(self, method, **params):
        await self._socket.send_json({"id": next(self._numbers), "method": method, "params": params})
        while (message := await self._socket.receive_json(timeout=_PATIENCE_SECONDS))["type"] == "event":
            self.problems.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    async def open(self, url):
        await self.send("browsingContext.navigate", context=self.context, url=url, wait="complete")

    async def reload(self):
        await self.send("browsingContext.reload", context=self.context, wait="complete")

    async def evaluate(self, expression):
        """`all(selector)` lists the elements of the view that is shown."""
        scope = "const all = (query) => [...document.querySelectorAll(`[data-view]:not([hidden]) ${query}`)];"
        source = f"{{ {scope} JSON.stringify(({expression}) ?? null) }}"
        reply = await self.send(
            "script.evaluate", expression=source, target={"context": self.context}, awaitPromise=False
        )
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    async def until(self, expression):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while not await self.evaluate(f"Boolean({expression})"):
                await asyncio.sleep(0.05)

    async def texts(self, selector):
        return await self.evaluate(f"all({selector!r}).map((node) => node.textContent)")

    async def click(self, selector, index=0):
        """Waits for the step that it starts, if any."""
        node = f"all({selector!r}).at({index})"
        await self.until(node)
        box = await self.evaluate(
            f"{node}.scrollIntoView({{block: 'center'}}), [...{node}.getClientRects()].at(-1)"
        )
        point = {"x": round(box["x"] + box["width"] / 2), "y": round(box["y"] + box["height"] / 2)}
        presses = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        await self._perform("pointer", [{"type": "pointerMove", **point}, *presses])
        await self.until("!document.querySelector('[data-phase]:not([data-phase=idle])')")

    async def fill(self, selector, text):
        await self.evaluate(f"all({selector!r})[0].focus(), all({selector!r})[0].select()")
        await self._perform(
            "key", [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")]
        )

    async def _perform(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        await self.send("input.performActions", context=self.context, actions=[source])


@contextlib.asynccontextmanager
async def firefox(profile):
    path = shutil.which("firefox") or shutil.which("firefox-esr")
    if path is None:
        pytest.fail("this test needs firefox on PATH (apt-get install firefox-esr)")
    (profile / "user.js").write_text(_OFFLINE)
    flags = ["--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    process = await asyncio.create_subprocess_exec(path, *flags, stderr=asyncio.subprocess.PIPE)
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while not (found := re.search(rb"ws://\S+", await process.stderr.readuntil())):
                pass
        address = f"{found[0].decode()}/session"
        async with aiohttp.ClientSession() as session, session.ws_connect(address) as socket:
            tab = Firefox(socket)
            await tab.send("session.new", capabilities={})
            tab.context = (await tab.send("browsingContext.create", type="tab"))["context"]
            await tab.send("session.subscribe", events=["log.entryAdded"], contexts=[tab.context])
            yield tab
    finally:
        process.terminate()
        await process.wait()
