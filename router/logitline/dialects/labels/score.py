"""POST /v1/score and Engine.score: the probabilities of labels after each item."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from logitline.core import Service
from logitline.core.labels import LabelSet, check_answered, softmax
from logitline.core.request import Delta, Fields
from logitline.core.serving import Serving
from logitline.core.stems import Stems
from logitline.core.validate import check_ids, check_limit
from logitline.dialects.bodies.idle import SCORE, Idle
from logitline.dialects.bodies.strict import Name, Strict
from logitline.dialects.call import Call
from logitline.dialects.fields.prompts import Prompt, Prompts, as_batch
from logitline.dialects.openai.reply import TokenUsage, token_usage
from logitline.dialects.replies.deferred import listed
from logitline.errors import RequestError
from logitline_protocol.shared import Ids, shared_ids

_Label = int | Annotated[list[int], Meta(min_length=1)]
_FIELDS = {"prompt": "items", "n": "items"} | dict.fromkeys(
    ("ids", "logprobs", "prompt_logprobs"), "label_token_ids"
)


class ScoreBody(Strict, kw_only=True):
    idle: ClassVar[Idle] = SCORE

    query: Prompt = ""
    items: Prompts
    label_token_ids: Annotated[list[_Label], Meta(min_length=1)]
    item_first: bool = False
    apply_softmax: bool = False
    cache_salt: Name = ""
    model: str | None = None
    lora_path: str | None = None
    # Two names for what /abort_request takes.
    request_id: Name = ""
    rid: Name = ""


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
        self._model, adapter = service.models.choose(body.model, body.lora_path)
        if body.rid and body.request_id:
            raise RequestError("This cannot be combined with `request_id`.", param="rid")
        limits = service.config.limits
        items = as_batch(body.items)
        labels = [(label,) if isinstance(label, int) else tuple(label) for label in body.label_token_ids]
        check_limit(len(items), limits, "max_prompts", "items")
        check_limit(len(labels), limits, "max_named_ids", "label_token_ids")
        for label in labels:
            check_ids(label, service.declared.vocab, "label_token_ids")
        self._labels = LabelSet(labels, body.cache_salt, adapter)
        check_limit(len(items) * self._labels.sequences, limits, "max_sequences", "items")
        self._shape = len(items), len(labels)
        self._softmax = body.apply_softmax
        prompts = _prompts(service, body.query, items, body.item_first)
        self.request = service.make_request(
            [item for ids in prompts for item in self._labels.items(ids)], _FIELDS
        )
        for item in self.request.items:
            item.name = body.rid or body.request_id

    @staticmethod
    def fields(body: ScoreBody) -> Fields:
        return _FIELDS

    def reply(self, deltas: list[Delta], serving: Serving) -> ScoreReply:
        check_answered(deltas)
        results = iter(deltas)

        def row() -> list[float]:
            logprobs = self._labels.logprobs(results)
            return softmax(logprobs) if self._softmax else [math.exp(value) for value in logprobs]

        scores = listed(*self._shape, lambda some: [row() for _ in some])
        return ScoreReply(
            scores, self._model, token_usage(serving), serving.fingerprint, serving.weight_version
        )


def _prompts(
    service: Service, query: Prompt, items: list[Prompt], item_first: bool
) -> Iterator[Sequence[int]]:
    """All of them hold the query's ids once."""
    tokenizer, vocab, stems = service.tokenizer, service.declared.vocab, Stems()
    encoder = tokenizer.encoder(marked=False, remember=True)
    query_ids: Sequence[int] = ()
    if not isinstance(query, str):
        check_ids(query, vocab, "query")
        query_ids = shared_ids(query)
    for item in items:
        if query and isinstance(query, str) != isinstance(item, str):
            raise RequestError("`query` and `items` must both be text, or both be token ids.", param="items")
        if isinstance(item, str):
            common = query if isinstance(query, str) else ""
            text = item + common if item_first else common + item
            ids = service.prompt_ids(tokenizer.with_special_tokens(service.encode_with(encoder, text)))
            service.check_tokens(ids)
            yield stems.share(ids)
        else:
            check_ids(item, vocab, "items")
            yield service.prompt_ids(Ids(item, query_ids) if item_first else Ids(query_ids, item))
