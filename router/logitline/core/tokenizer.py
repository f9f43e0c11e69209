"""A checkpoint's tokenizer, chat template and end-of-sequence ids, loaded without torch."""

import itertools
import os
import re
from datetime import date
from typing import Any

import tokenizers

from logitline.core.control import ControlTokens, MarkedEncoder
from logitline.core.formats import find_format
from logitline.core.regions import Regions
from logitline.core.template import Template, on_date, read_templates
from logitline.core.tool_history import Message, Tools
from logitline.core.vocabulary import Vocabulary
from logitline.core.windows import Windows
from logitline.errors import RequestError, StartupError
from logitline_protocol.files import Files, one_line
from logitline_protocol.tokenizer_files import end_ids, read_tokenizer, tokenizer_files, vocabulary_size

# The first release served these, and programs rely on what it gave: see docs/chat.md.
_WITH_REASONING_IN_CONTENT = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
_SWITCH = re.compile(r"enable_thinking|(?<=if )thinking(?= *-?%\}| is defined)")


class Tokenizer:
    """Safe to call from several threads."""

    def __init__(self, model: Files, files: Files, response_template: str | None, today: date | None) -> None:
        config = model.config()
        saved = read_tokenizer(files, config)
        if saved is None:
            raise files.lacks("has no tokenizer.json, nor a vocab.json with merges.txt: give --tokenizer")
        self.path, self.revision, self.digest = files.name, model.commit, saved.digest
        self.end_ids = end_ids(model, config, saved)
        self.model_vocab = vocabulary_size(config)
        self._backend = tokenizers.Tokenizer.from_buffer(saved.json)
        self._before, self._after = _added_around(self._backend)
        self._missing_bos: list[int] = []
        bos = self._backend.token_to_id(saved.named.get("bos_token", ""))
        if saved.settings.get("add_bos_token") is True and not self._before and bos is not None:
            self._before = self._missing_bos = [bos]
        self._backend.encode_special_tokens = saved.settings.get("split_special_tokens") is True
        self.vocabulary = Vocabulary(self._backend)
        sources = read_templates(files, saved.settings)
        if today:
            sources = {name: on_date(source, today) for name, source in sources.items()}
        self.chat_template, self.named_tokens = sources.get("default", ""), saved.named
        self.has_chat_template = bool(sources)
        every_source = "\n".join(sources.values())
        self.control = ControlTokens(self._backend, every_source)
        self._switches = set(_SWITCH.findall(self.chat_template))
        own = saved.settings.get("response_template")
        form = find_format(every_source, own, response_template, self.control.ids)
        self._template = Template(sources, saved.named, self.control, form) if sources else None
        self.regions = Regions(form) if form else None
        self.separates_reasoning = config.get("model_type") not in _WITH_REASONING_IN_CONTENT

    def encode(self, text: str, add_special_tokens: bool, most: int | None = None) -> list[int]:
        """Past `most` tokens, it may raise TooManyTokens."""
        ids = Windows(self._backend).encode(text, most)
        return self.with_special_tokens(ids) if add_special_tokens else ids

    def encoder(self, *, marked: bool, remember: bool = False) -> MarkedEncoder | Windows:
        return (
            MarkedEncoder(self.control, remember=remember)
            if marked
            else Windows(self._backend, remember=remember)
        )

    def with_special_tokens(self, ids: list[int]) -> list[int]:
        return [*self._before, *ids, *self._after]

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where in the text each token starts, its leading space included."""
        spans = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].offsets
        if add_special_tokens and self._missing_bos:
            spans.insert(0, (0, 0))
        previous_ends = [0, *(end for _, end in spans)]
        starts = (min(start, end) for (start, _), end in zip(spans, previous_ends, strict=False))
        return list(itertools.accumulate(starts, max))

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode_batch([ids], skip_special_tokens=False)[0]
        return text

    def thinking_switch(self, on: bool) -> dict[str, bool]:
        """The template's variables that turn reasoning on or off, if it has any."""
        return dict.fromkeys(self._switches, on)

    def takes_effort(self, effort: str) -> bool:
        if self._switches:
            return True
        if effort == "none":
            return not (self.regions and self.regions.format.reasoning_field)
        return "reasoning_effort" in self.chat_template

    def render_chat(
        self,
        messages: list[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: dict[str, Any] | None = None,
        tools: Tools = (),
        marked: bool = False,
    ) -> str:
        """A text that is `marked` is for `encoder(marked=True)` alone."""
        if self._template is None:
            raise RequestError("This model has no chat template: use /v1/completions.", param="messages")
        return self._template.render(
            messages,
            variables or {},
            tools,
            marked=marked,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )


def load_tokenizer(
    model: str,
    revision: str | None = None,
    tokenizer: str | None = None,
    response_template: str | None = None,
    today: date | None = None,
) -> Tokenizer:
    """Load from a folder or a hub name, or raise StartupError."""
    # The cores belong to the workers.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        files = Files(model, revision)
        return Tokenizer(files, tokenizer_files(files, tokenizer), response_template, today)
    except Exception as error:  # tokenizers raises plain Exceptions for a broken file.
        raise StartupError(f"cannot load the tokenizer of {model}: {one_line(error)}") from None


def _added_around(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    sample = backend.encode("a 1 .")
    own = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])
