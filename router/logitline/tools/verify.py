"""Ask a server the same thing under different conditions, and see whether its numbers move."""

import asyncio
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from logitline.errors import RequestError, StartupError
from logitline.tools.client import Client, describe
from logitline.tools.completions import Completion, prompt_fields, random_text, route
from logitline.tools.drift import Check, Position, compare, positions, shared_length
from logitline.tools.tables import print_table

_CHECKS = ("repeat", "warm cache", "under load", "rescored")
_TOP = 5
_REFUSED = (400, 422, 501)
_OPENING = (
    "\n\nThe ferry left before dawn with forty sheep, a piano and a surveyor who had lost her maps. "
    "Halfway across the sound the engine coughed twice, and the captain explained"
)


class Settings(Struct, frozen=True, kw_only=True):
    model: str
    prompts: int = 3
    max_tokens: int = 48
    concurrency: int = 12
    tolerance: float = 0.0
    chat: bool = False
    seed: int = 0


class Report(Struct, kw_only=True):
    settings: Settings
    drift: bool
    fingerprints: list[str]
    checks: list[Check]


class Verifier:
    def __init__(self, client: Client, settings: Settings) -> None:
        self._client = client
        self._settings = settings
        self._rng = random.Random(settings.seed)
        self._extended = True
        self._fingerprints: set[str] = set()
        self._pairs: defaultdict[str, list[tuple[list[Position], list[Position]]]] = defaultdict(list)
        self._not_rescored = ""

    async def run(self, on_done: Callable[[], object] = lambda: None) -> Report:
        await self._probe()
        for number in range(self._settings.prompts):
            # Random words come first, so that no cache has seen the prompt. Lengths differ, as tiles do.
            await self._try(random_text(self._rng, (12, 75, 230)[number % 3]) + _OPENING)
            on_done()
        checks = [
            compare(name, self._pairs[name], self._settings.tolerance)
            if self._pairs[name]
            else Check(name=name, verdict="not checked", note=self._not_rescored)
            for name in _CHECKS
        ]
        drift = any(check.verdict == "drift" for check in checks)
        return Report(
            settings=self._settings, drift=drift, fingerprints=sorted(self._fingerprints), checks=checks
        )

    async def _probe(self) -> None:
        """Find out whether the server takes fields beyond OpenAI's own."""
        try:
            await self._ask(self._body("Hello", 1))
        except RequestError as error:
            if error.status not in _REFUSED:
                raise
            self._extended = False

    async def _try(self, prompt: str) -> None:
        body = self._body(prompt, self._settings.max_tokens)
        first = await self._ask(body)
        cold = _positions(first)
        if not any(position.logprob is not None for position in cold):
            raise StartupError(f"{self._client.url} returned no logprobs, so there is nothing to compare")
        started = time.monotonic()
        warm = _positions(await self._ask(body))
        seconds = time.monotonic() - started
        self._pairs["warm cache"].append((cold, warm))
        self._pairs["repeat"].append((warm, _positions(await self._ask(body))))
        self._pairs["under load"] += [(warm, copy) for copy in await self._under_load(body, seconds)]
        await self._rescore(prompt, first)

    async def _under_load(self, body: dict[str, Any], seconds: float) -> list[list[Position]]:
        """Copies of a request, among as many others, all starting within the time that one takes alone."""
        rng, count = self._rng, self._settings.concurrency
        copies = [body] * (count // 2)
        others = [
            self._body(random_text(rng, rng.randrange(5, 120)), rng.randint(1, self._settings.max_tokens))
            for _ in range(count - len(copies))
        ]
        asked = [self._ask(request, rng.random() * seconds) for request in copies + others]
        # Wait for all, so that none is left running when one fails.
        replies = await asyncio.gather(*asked, return_exceptions=True)
        if failures := [reply for reply in replies if isinstance(reply, BaseException)]:
            raise failures[0]
        return [_positions(reply) for reply in replies[: len(copies)] if isinstance(reply, Completion)]

    async def _rescore(self, prompt: str, reply: Completion) -> None:
        if self._settings.chat:
            self._not_rescored = "the chat route cannot score a prompt"
            return
        choice, generated = reply.choices[0], _positions(reply)
        whole: str | list[int] = prompt + (choice.text or "")
        start = reply.usage.prompt_tokens if reply.usage else 0
        if choice.prompt_token_ids and choice.token_ids:
            whole, start = choice.prompt_token_ids + choice.token_ids, len(choice.prompt_token_ids)
        try:
            # A new salt keeps a cache from answering with what generation itself computed.
            echoed = _positions(await self._ask(self._body("", 1) | {"prompt": whole, "echo": True}))
        except RequestError as error:
            if error.status not in (*_REFUSED, 500):
                raise
            self._not_rescored = f"the server refuses `echo`: {describe(error)}"
            return
        rescored = echoed[start : start + len(generated)]
        if not any(position.logprob is not None for position in rescored):
            self._not_rescored = "the server gives no logprobs for a prompt"
            return
        if isinstance(whole, list) and len(rescored) == len(generated):
            # The ids were the same, however the server spells them in a prompt.
            rescored = [Position(a.token, b.logprob, b.top) for a, b in zip(generated, rescored, strict=True)]
        # Text may be cut into other tokens than were generated, which is no fault of the server.
        if shared := shared_length(generated, rescored):
            self._pairs["rescored"].append((generated[:shared], rescored[:shared]))
        else:
            self._not_rescored = "the server gives no token ids, and the text was cut into other tokens"

    def _body(self, prompt: str, max_tokens: int) -> dict[str, Any]:
        body = prompt_fields(prompt, _TOP, self._settings.chat) | {
            "model": self._settings.model,
            "max_tokens": max_tokens,
            "temperature": 1.0,
            "top_p": 1.0,
            "seed": self._rng.randrange(1, 2**31),
        }
        if self._extended:
            body |= {"ignore_eos": True, "return_token_ids": True, "cache_salt": secrets.token_hex(8)}
            # With ids for keys, two alternatives that have the same text cannot overwrite each other.
            body["return_tokens_as_token_ids"] = True
        return body

    async def _ask(self, body: dict[str, Any], delay: float = 0.0) -> Completion:
        await asyncio.sleep(delay)
        reply = await self._client.post(route(self._settings.chat), body, Completion)
        if not reply.choices:
            raise StartupError(f"{self._client.url} returned a reply without choices")
        if reply.system_fingerprint:
            self._fingerprints.add(reply.system_fingerprint)
        return reply


def _positions(reply: Completion) -> list[Position]:
    return positions(reply.choices[0].logprobs)


def show(report: Report) -> None:
    print_table(
        ["check", "other tokens", "other logprobs", "largest gap", "verdict"],
        (
            [check.name, "-", "-", "-", check.verdict]
            if check.verdict == "not checked"
            else [
                check.name,
                f"{check.diverged} of {check.replies}",
                f"{check.different} of {check.compared}",
                f"{check.largest_gap:.2g}",
                check.verdict,
            ]
            for check in report.checks
        ),
    )
    for check in report.checks:
        if check.note:
            print(f"{check.name}: {check.note}")
    if len(report.fingerprints) > 1:
        print(f"Replies came from {len(report.fingerprints)} fingerprints: the replicas are not all equal.")
    print("Drift found." if report.drift else "No drift found.", f"(--seed {report.settings.seed})")
