"""The router without HTTP: what the dialects need to know, and the way to the fleet."""

import random
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from logitline.config import Config
from logitline.core import validate
from logitline.core.control import MARK, MarkedEncoder
from logitline.core.models import Models
from logitline.core.request import Fields, Item, Request, in_dialect
from logitline.core.sampling_defaults import NEUTRAL, SamplingDefaults, read_sampling_defaults
from logitline.core.serving import Serving
from logitline.core.stops import stops_of
from logitline.core.tokenizer import load_tokenizer
from logitline.core.windows import TooManyTokens, Windows
from logitline.errors import RequestError, StartupError
from logitline.fleet import Fleet
from logitline_protocol.lines import Ready

# A text up to this many characters is always tokenized, so that an overflow can state its length.
_ALWAYS_TOKENIZED = 1_000_000


class Service:
    """Whatever changes the fleet belongs to its event loop. The rest only reads, from any thread."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.models = Models(fleet)
        config = fleet.config
        self.tokenizer = load_tokenizer(
            config.model, config.revision, config.tokenizer, config.response_template, config.template_date
        )
        self._running: set[Serving] = set()
        self.seeds: random.Random = random.SystemRandom()
        self._checkpoint_defaults: SamplingDefaults | None = None
        if config.sampling_defaults == "model":
            self._checkpoint_defaults = read_sampling_defaults(config.model, config.revision)

    async def introduce_tokenizer(self) -> None:
        """From now on the fleet refuses replicas with another vocabulary."""
        ours = self.tokenizer
        await self.fleet.expect_vocab(ours.model_vocab, tokenizer=ours.digest, end_ids=ours.end_ids)

    @property
    def config(self) -> Config:
        return self.fleet.config

    @property
    def model_name(self) -> str:
        return self.config.model_names[0]

    @property
    def sampling_defaults(self) -> SamplingDefaults:
        config = self.config
        if config.sampling_defaults != "model":
            return NEUTRAL
        if self._checkpoint_defaults is None:  # an edit of the config has asked for them
            try:
                self._checkpoint_defaults = read_sampling_defaults(config.model, config.revision)
            except StartupError as error:
                raise RequestError(f"{error}.", status=503, code="unavailable") from None
        return self._checkpoint_defaults

    @property
    def declared(self) -> Ready:
        declared = self.fleet.declared
        if declared is None:
            raise RequestError("The model is still loading.", status=503, code="starting", retry_after=1)
        return declared

    def new_seed(self) -> int:
        """Below 2^53, so that JavaScript can send it back."""
        return self.seeds.getrandbits(53)

    def end_ids(self) -> tuple[int, ...]:
        """A config may keep a default end-of-sequence id that its own vocabulary does not reach."""
        return _within(self.tokenizer.end_ids, self.declared.vocab)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._bounded(len(text), partial(self.tokenizer.encode, text, add_special_tokens))

    def encode_with(self, encoder: MarkedEncoder | Windows, text: str) -> list[int]:
        return self._bounded(len(text) - text.count(MARK), partial(encoder.encode, text))

    def check_characters(self, characters: int) -> None:
        context = self.declared.ctx
        if characters > max(_ALWAYS_TOKENIZED, context * self.tokenizer.vocabulary.longest):
            raise validate.context_exceeded(context, f"the text has {characters} characters")

    def check_tokens(self, ids: Sequence[int]) -> None:
        """For the ids of a text. A tokenizer may have been given tokens that its model never got."""
        vocabulary, vocab = self.tokenizer.vocabulary, self.declared.vocab
        if vocabulary.size > vocab and (token := max(ids, default=0)) >= vocab:
            raise RequestError(
                f"The tokenizer reads `{vocabulary.labels[token]}` as id {token}, "
                f"but the model has only {vocab} ids.",
                param="prompt",
            )

    def _bounded(self, characters: int, encode: Callable[[int | None], list[int]]) -> list[int]:
        self.check_characters(characters)
        most = max(_ALWAYS_TOKENIZED, self.declared.ctx)
        try:
            return encode(most if characters > _ALWAYS_TOKENIZED else None)
        except TooManyTokens:
            raise validate.context_exceeded(self.declared.ctx, f"the text has over {most} tokens") from None

    def decode(self, ids: list[int]) -> str:
        most = max(_ALWAYS_TOKENIZED, self.declared.ctx)
        if len(ids) > most:
            raise RequestError(f"{len(ids)} is above the limit of {most}.", param="tokens")
        validate.check_ids(ids, self.declared.vocab, "tokens")
        return self.tokenizer.decode(ids)

    def prompt_ids(self, ids: Sequence[int]) -> Sequence[int]:
        """Refuses a prompt that cannot fit before the next one of a batch is tokenized."""
        validate.check_prompt_length(len(ids), self.declared.ctx)
        return ids

    def processor_named(self, name: str) -> str:
        """The registered name of a processor, given that name or the name of its class."""
        specs = self.config.processors
        registered = self.declared.processors.union(specs)
        if name in registered:
            return name
        for known, spec in specs.items():
            if name == (Path(spec).stem if spec.endswith(".pickle") else spec.rpartition(":")[2]):
                return known
        if name.lstrip().startswith("{"):
            problem = "This server runs no pickled code from a request: send a processor's name."
        elif registered:
            problem = f"No such processor is registered, only {', '.join(sorted(registered))}."
        else:
            problem = "No processor is registered, so this feature is off."
        raise RequestError(
            f"{problem} Register the class with `--processor NAME=module:Class`, under [processors] in the "
            "config, or with Engine(processors=...).",
            param="processor",
        )

    def make_request(self, items: list[Item], fields: Fields) -> Request:
        request = validate.make_request(items, fields, self.config.limits, self.declared)
        for item in items:
            stops_of(item.text, self.tokenizer.vocabulary)  # here, and not on the event loop
        return request

    def start(self, request: Request) -> Serving:
        try:
            ticket = self.fleet.submit(request.begins, open_ended=request.open_ended)
        except RequestError as error:
            raise in_dialect(error, request.fields) from None
        return Serving(request, ticket, self.tokenizer.vocabulary, self._running)

    def abort(self, name: str) -> bool:
        """Returns whether a running request had that name."""
        return sum(serving.abort(name) for serving in tuple(self._running)) > 0


@cache
def _within(ids: tuple[int, ...], vocab: int) -> tuple[int, ...]:
    return tuple(token for token in ids if 0 <= token < vocab)
