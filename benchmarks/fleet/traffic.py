"""Seeded requests, what the fake engine must answer to them, and clients that check it."""

import asyncio
import json
import random
from collections import Counter

import aiohttp

from logitline_protocol.fake import FakeModel
from logitline_protocol.lines import Begin, Logprob, Params, PromptLogprob, Token


def random_body(rng, vocab=49_152):
    """A completion request. Streams, several choices, penalties and prompt logprobs all occur."""
    return {
        "prompt": [rng.randrange(20, vocab) for _ in range(rng.randint(2, 24))],
        "max_tokens": rng.randint(1, 16),
        "n": rng.choice([1, 1, 1, 3]),
        "seed": rng.randrange(2**40),
        "frequency_penalty": rng.choice([0.0, 0.5]),
        "echo": rng.random() < 0.2,
        "stream": rng.random() < 0.5,
        "logprobs": 1,
        "ignore_eos": True,
        "return_token_ids": True,
    }


def oracle(body):
    """Each choice's token ids and logprobs."""
    choices = {}
    for index in range(body["n"]):
        params = Params(
            seed=body["seed"],
            choice=index,
            frequency_penalty=body["frequency_penalty"],
            logprobs=0,
            prompt_logprobs=0 if body["echo"] else None,
        )
        lines = FakeModel().lines(Begin(0, body["max_tokens"], body["prompt"], params))
        logprobs = [line.scores.logprob for line in lines if isinstance(line, Logprob | PromptLogprob)]
        choices[index] = (
            [line.id for line in lines if isinstance(line, Token)],
            [None] * body["echo"] + logprobs,
        )
    return choices


class Failed(Exception):
    """The message is the error's code."""


async def complete(session, body):
    """The reply in the form of `oracle`, whether or not it was streamed."""
    async with session.post("/v1/completions", json=body) as response:
        text = await response.text()
    frames = [frame.removeprefix("data: ") for frame in text.strip().split("\n\n")]
    choices = {}
    for chunk in (json.loads(frame) for frame in frames if frame != "[DONE]"):
        if "error" in chunk:
            raise Failed(chunk["error"]["code"])
        for choice in chunk["choices"]:
            ids, logprobs = choices.setdefault(choice["index"], ([], []))
            ids += choice.get("token_ids") or []
            logprobs += (choice.get("logprobs") or {}).get("token_logprobs", [])
    return choices


def connect(url):
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))


async def run_clients(url, clients, bodies, expected=oracle, cancelled_share=0.0, seed=0):
    """Send all of an iterator's bodies, and count how they ended."""
    outcomes, rng = Counter(), random.Random(seed)

    async def client(session):
        for body in bodies:
            hangs_up = rng.random() < cancelled_share
            try:
                async with asyncio.timeout(rng.uniform(0, 0.01) if hangs_up else 300):
                    reply = await complete(session, body)
                outcomes["right" if reply == expected(body) else "wrong"] += 1
            except TimeoutError:
                outcomes["cancelled" if hangs_up else "never answered"] += 1
            except (Failed, aiohttp.ClientError) as error:
                outcomes[f"failed: {error}"] += 1

    async with connect(url) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return outcomes
