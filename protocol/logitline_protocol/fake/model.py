"""What the fake engine answers, as pure functions."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from itertools import islice
from typing import NamedTuple

from logitline_protocol.bans import Bans
from logitline_protocol.fake.distribution import Distribution, float32, mix
from logitline_protocol.lines import (
    Beam,
    Begin,
    Done,
    Error,
    Experts,
    Live,
    Logprob,
    Params,
    PromptLogprob,
    Reason,
    Scores,
    SlotLine,
    Token,
)
from logitline_protocol.params import DEFAULTS
from logitline_protocol.shared import derived

FINGERPRINT = "fa4e0000"
VOCAB = 49152

_DRAWN_FROM = 16  # a sample is one of the best so many tokens
_LARGEST_POOL = 2048  # under a mask, the processed distribution ends after so many
_EXPERTS = 64


def digest(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(values).encode(), digest_size=8).digest())


def loaded_fingerprint(model: str, size: int = 0) -> str:
    """The fake engine's fingerprint after a LOAD of this folder, or of this file while it has that size."""
    return f"{digest(model, size):016x}"


def adapter_digest(content: bytes) -> str:
    """What the fake engine answers to ATTACH, for a file with these bytes."""
    return f"{digest(content):016x}"


def _sampler_key(params: Params, prompt_length: int) -> int:
    """Settings that the fake does not act on still change the draw, so that losing one shows."""
    return digest(
        (prompt_length, params.seed, params.choice, params.top_k, params.min_tokens),
        [float(value) for value in (params.temperature, params.top_p, params.min_p)],
        [float(v) for v in (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)],
        sorted((token, float(value)) for token, value in params.bias),
        (params.processor, params.processor_params, params.grammar_kind, params.grammar),
    )


class _Path(NamedTuple):
    """A beam."""

    state: int
    cumulative: float
    steps: tuple[tuple[int, Distribution], ...]
    parent: int = 0  # its place among the beams that were live


class FakeModel:
    """A raw logprob depends only on the fingerprint, the preceding ids and the token, as in a real model."""

    def __init__(self, fingerprint: str = FINGERPRINT, vocab: int = VOCAB, routed: int = 0) -> None:
        """`routed` is the number of ids on an EXP line."""
        self._weights = digest(fingerprint)
        self._routed = routed
        self._vocab = vocab

    def scores(
        self,
        context: Sequence[int],
        token: int,
        top: int = 0,
        named: Sequence[int] = (),
        temperature: float = 1.0,
        adapter: str = "",
    ) -> Scores:
        """The raw logprobs after `context`, or the scaled ones for a temperature."""
        state = reduce(mix, context, self._origin(adapter))
        return Distribution(state, self._vocab).scores(token, top, named, temperature)

    def experts(self, context: Sequence[int], adapter: str = "") -> list[int]:
        """Those of the context's last position."""
        return self._experts(reduce(mix, context, self._origin(adapter)))

    def generate(self, prompt: Sequence[int], max_new: int, params: Params = DEFAULTS) -> list[int]:
        lines = self.lines(Begin(0, max_new, list(prompt), params))
        return [line.id for line in lines if isinstance(line, Token)]

    def lines(self, begin: Begin, scripted: Sequence[int] = ()) -> list[SlotLine]:
        """All that a cold engine answers."""
        steps = self.output_steps(begin, scripted)
        return [*self.prompt_lines(begin), *(line for step in steps for line in step)]

    def prompt_lines(self, begin: Begin) -> Iterator[PromptLogprob | Experts]:
        params = begin.params
        if params.prompt_logprobs is None and params.experts is None:
            return
        temperature = params.temperature if params.prompt_mode == "scaled" else 1.0
        state, scored = (
            self._origin(params.adapter),
            range(params.prompt_start, len(begin.ids) - params.resume),
        )
        for position, token in enumerate(begin.ids):
            yield from self._routing(begin, position - 1, state)
            if params.prompt_logprobs is not None and position in scored:
                distribution = Distribution(state, self._vocab)
                scores = distribution.scores(token, params.prompt_logprobs, params.ids, temperature)
                yield PromptLogprob(begin.slot, position, scores)
            state = mix(state, token)

    def output_steps(self, begin: Begin, scripted: Sequence[int] = ()) -> Iterator[list[SlotLine]]:
        """The lines of each step after the prompt. The last step ends with DONE or ERR.

        A scripted token takes the place of the drawn one unless it is masked. It changes no logprob.
        """
        state = reduce(mix, begin.ids, self._origin(begin.params.adapter))
        return self._search(begin, state) if begin.params.beams else self._sample(begin, state, scripted)

    def _origin(self, adapter: str) -> int:
        return digest(self._weights, adapter) if adapter else self._weights

    def _experts(self, state: int) -> list[int]:
        return [mix(state, place) % _EXPERTS for place in range(self._routed)]

    def _routing(self, begin: Begin, position: int, state: int) -> list[Experts]:
        wanted = begin.params.experts is not None and position >= begin.params.experts
        return [Experts(begin.slot, position, self._experts(state))] if wanted else []

    def _sample(self, begin: Begin, state: int, scripted: Sequence[int]) -> Iterator[list[SlotLine]]:
        params = begin.params
        key = _sampler_key(params, len(begin.ids) - params.resume)
        index = params.resume
        output = list(begin.ids[len(begin.ids) - index :])
        bans = derived(params.banned, Bans)
        stopped = index > 0 and begin.ids[-1] in params.stop_ids
        lines: list[SlotLine] = []
        while not stopped and index < begin.max_new:
            if lines:
                yield lines
            distribution = Distribution(state, self._vocab)
            width = min(params.top_k or _DRAWN_FROM, _DRAWN_FROM) if params.temperature else 1
            masked = {*_held_back(params, index), *(token for ids in bans.after(output) for token in ids)}
            candidates = _unmasked(distribution, params, masked, width)
            if not candidates:
                yield [Error(begin.slot, "numeric", "every token is masked")]
                return
            token = candidates[int(len(candidates) * (mix(state, key) % 2**20 / 2**20) ** 2)]
            if index < len(scripted) and scripted[index] not in masked:
                token = scripted[index] if not params.allowed or scripted[index] in params.allowed else token
            output.append(token)
            routing = self._routing(begin, len(begin.ids) - params.resume + index - 1, state)
            lines = [*routing, *_token_lines(begin, index, token, distribution, masked)]
            state, index, stopped = mix(state, token), index + 1, token in params.stop_ids
        yield [*lines, Done(begin.slot, "stop" if stopped else "length", index - params.resume)]

    def _search(self, begin: Begin, state: int) -> Iterator[list[SlotLine]]:
        """The fake has no text, so `beam_stops` never match."""
        params = begin.params
        live, ended = [_Path(state, 0.0, ())], []
        for index in range(begin.max_new):
            longer = [
                child for at, path in enumerate(live) for child in self._extend(path, at, params, index)
            ]
            best = sorted(longer, key=lambda path: -path.cumulative)[: params.beams]
            ended += [path for path in best if path.steps[-1][0] in params.stop_ids]
            live = [path for path in best if path.steps[-1][0] not in params.stop_ids]
            if not live:
                break
            yield _live_lines(begin, index, live) if params.live and index + 1 < begin.max_new else []
        yield _beam_lines(begin, ended + live)

    def _extend(self, path: _Path, place: int, params: Params, index: int) -> Iterator[_Path]:
        distribution = Distribution(path.state, self._vocab)
        for token in _unmasked(distribution, params, _held_back(params, index), params.beams):
            cumulative = path.cumulative + distribution.scores(token, 0, ()).logprob
            yield _Path(mix(path.state, token), cumulative, (*path.steps, (token, distribution)), place)


def _held_back(params: Params, index: int) -> tuple[int, ...]:
    return params.stop_ids if index < params.min_tokens else ()


def _unmasked(distribution: Distribution, params: Params, masked: Collection[int], count: int) -> list[int]:
    return list(islice(distribution.best_first(params.allowed, masked), count))


def _token_lines(
    begin: Begin, index: int, token: int, distribution: Distribution, masked: Collection[int]
) -> list[SlotLine]:
    params = begin.params
    if params.logprobs is None:
        return [Token(begin.slot, index, token)]
    pool = []
    if params.mode == "processed" and (params.allowed or params.top_k or masked or index < params.min_tokens):
        top_k = 0 if params.beams else params.top_k
        pool = _unmasked(distribution, params, masked, top_k or _LARGEST_POOL)
        if token not in pool:  # a scripted one, which is then worse than all of these
            pool[-1] = token
    temperature = 1.0 if params.mode == "raw" else params.temperature
    scores = distribution.scores(token, params.logprobs, params.ids, temperature, pool)
    return [Token(begin.slot, index, token), Logprob(begin.slot, index, scores)]


def _live_lines(begin: Begin, index: int, paths: list[_Path]) -> list[SlotLine]:
    parents, ids = [path.parent for path in paths], [path.steps[-1][0] for path in paths]
    lines: list[SlotLine] = [Live(begin.slot, index, parents, ids, [float32(p.cumulative) for p in paths])]
    for place, path in enumerate(paths):
        lines += _token_lines(begin, place, *path.steps[-1], ())[1:]
    return lines


def _beam_lines(begin: Begin, paths: list[_Path]) -> list[SlotLine]:
    def score(path: _Path) -> float:
        return float32(path.cumulative / float(len(path.steps)) ** begin.params.length_penalty)

    if not paths:
        return [Error(begin.slot, "numeric", "every token is masked")]
    results = sorted(paths, key=score, reverse=True)[: begin.params.beams]
    reasons: list[Reason] = ["stop" if p.steps[-1][0] in begin.params.stop_ids else "length" for p in results]
    lines: list[SlotLine] = []
    for number, (path, reason) in enumerate(zip(results, reasons, strict=True)):
        lines.append(Beam(begin.slot, number, score(path), float32(path.cumulative), reason))
        for index, (token, distribution) in enumerate(path.steps):
            lines += _token_lines(begin, index, token, distribution, _held_back(begin.params, index))
    return [*lines, Done(begin.slot, reasons[0], sum(len(path.steps) for path in results))]
