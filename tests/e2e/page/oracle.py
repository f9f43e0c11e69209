"""What the page should show, from the server's own replies."""

import math

from tests.support.api import COMPLETIONS


def complete(server, prompt, **fields):
    body = {
        "prompt": prompt,
        "temperature": 0.7,
        "logprobs": 8,
        "logprobs_mode": "raw",
        "return_token_ids": True,
    }
    return server.ok(COMPLETIONS, body | fields)["choices"][0]


def scored(server, prompt, **fields):
    """The logprobs of all tokens but the first."""
    return complete(server, prompt, max_tokens=0, echo=True, **fields)["logprobs"]["token_logprobs"][1:]


def total(logprobs):
    return f"{sum(logprobs):.3f}"


def surprises(logprobs):
    return [f"s{sum(math.exp(value) < bound for bound in (0.5, 0.2, 0.05, 0.01))}" for value in logprobs]


def levels(tokens):
    return tokens.evaluate_all("all => all.map(token => token.dataset.level)")


def outlines(tab):
    """The plot's paths, by their colour."""
    paths = tab.view.locator("path[data-level]")
    return dict(paths.evaluate_all("all => all.map(path => [path.dataset.level, path.getAttribute('d')])"))
