"""POST /v1/score and Engine.score: the probabilities of labels after each item."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from logitline.core import Service
from logitline.core.generation import Generation
from logitline.core.labels import label_items, label_logprobs, sequences_needed, softmax
from logitline.core.request import Delta, Fields
from logitline.core.validate import check_ids, check_limit
from logitline.dialects.call import Call
from logitline.dialects.openai import TokenUsage, token_usage
from logitline.dialects.prompts import Prompt, Prompts, as_batch
from logitline.dialects.sampling import Name, Strict
from logitline.errors import RequestError

_Label = int | Annotated[list[int], Meta(min_length=1)]
_FIELDS = {"prompt": "items", "n": "items"} | dict.fromkeys(
    ("ids", "logprobs", "prompt_logprobs"), "label_token_ids"
)


class ScoreBody(Strict, kw_only=True):
    query: Prompt = ""
    items: Prompts
    label_token_ids: Annotated[list[_Label], Meta(min_length=1)]
    item_first: bool = False
    apply_softmax: bool = False
    cache_salt: Name = ""
    model: str | None = None


class ScoreReply(Struct):
    scores: list[list[float]]
    model: str
    usage: TokenUsage
    system_fingerprint: str
    weight_version: str
    object: str = "scoring"


class ScoreCall(Call):
    schema = ScoreBody
    reply_schema = ScoreReply
    multiplies_body = True

    def __init__(self, service: Service, body: ScoreBody) -> None:
        service.check_model(body.model)
        limits = service.config.limits
        items = as_batch(body.items)
        self._labels = [
            (label,) if isinstance(label, int) else tuple(label) for label in body.label_token_ids
        ]
        check_limit(len(items), limits, "max_prompts", "items")
        check_limit(len(self._labels), limits, "max_named_ids", "label_token_ids")
        check_limit(len(items) * sequences_needed(self._labels), limits, "max_sequences", "items")
        for label in self._labels:
            check_ids(label, service.declared.vocab, "label_token_ids")
        if isinstance(body.query, list):
            check_ids(body.query, service.declared.vocab, "query")
        self._prompts = [service.prompt_ids(_joined(body.query, item, body.item_first)) for item in items]
        self._softmax = body.apply_softmax
        self._model = service.model_name
        self.request = service.plan(
            [item for prompt in self._prompts for item in label_items(prompt, self._labels, body.cache_salt)],
            _FIELDS,
        )

    @staticmethod
    def fields(body: ScoreBody) -> Fields:
        return _FIELDS

    def reply(self, deltas: list[Delta], generation: Generation) -> ScoreReply:
        results = iter(deltas)
        rows = (label_logprobs(self._labels, results) for _ in self._prompts)
        scores = [softmax(row) if self._softmax else [math.exp(value) for value in row] for row in rows]
        return ScoreReply(
            scores, self._model, token_usage(generation), generation.fingerprint, generation.weight_version
        )


def _joined(query: Prompt, item: Prompt, item_first: bool) -> Prompt:
    first, second = (item, query) if item_first else (query, item)
    if not query:
        return item
    if isinstance(first, str) and isinstance(second, str):
        return first + second
    if isinstance(first, list) and isinstance(second, list):
        return first + second
    raise RequestError("`query` and `items` must both be text, or both be token ids.", param="items")
