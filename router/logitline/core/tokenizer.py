"""A checkpoint's tokenizer, chat template and end-of-sequence ids, loaded without torch."""

import inspect
import itertools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError, RepositoryNotFoundError

from logitline.core.vocabulary import Vocabulary
from logitline.errors import RequestError, StartupError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class Tokenizer:
    """Safe to call from several threads."""

    def __init__(
        self, pretrained: "PreTrainedTokenizerFast", end_ids: tuple[int, ...], model_vocab: int | None
    ) -> None:
        self._pretrained = pretrained
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.end_ids = end_ids
        self.model_vocab = model_vocab  # a model may have more ids than its tokenizer has tokens
        self.vocabulary = Vocabulary(self._backend)
        self.has_chat_template = bool(pretrained.chat_template)
        self._knows_developer = "developer" in str(pretrained.chat_template)
        # Through these a request could replace the template with code of its own, or change what comes back.
        parameters = inspect.signature(pretrained.apply_chat_template).parameters
        self._reserved = {*parameters, "self", "conversations", "messages"} - {"documents"}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch calls let go of the interpreter lock.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where in the text each token starts, its leading space included."""
        spans = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].offsets
        previous_ends = [0, *(end for _, end in spans)]
        starts = (min(start, end) for (start, _), end in zip(spans, previous_ends, strict=False))
        return list(itertools.accumulate(starts, max))

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode_batch([ids], skip_special_tokens=False)[0]
        return text

    def render_chat(
        self,
        messages: list[dict[str, str]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: dict[str, Any] | None = None,
    ) -> str:
        if not self.has_chat_template:
            raise RequestError("This model has no chat template: use /v1/completions.", param="messages")
        variables = variables or {}
        if reserved := self._reserved.intersection(variables):
            raise RequestError(
                f"`chat_template_kwargs` cannot set `{min(reserved)}`.", param="chat_template_kwargs"
            )
        if not self._knows_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            text = self._pretrained.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )
        except Exception as error:  # A template is a program, and raises what it likes.
            raise RequestError(
                f"The chat template refused `messages`: {_first_line(error)}", param="messages"
            ) from None
        return str(text)


def load_tokenizer(model: str) -> Tokenizer:
    """Load from a folder or a hub name, or raise StartupError."""
    # This takes seconds, in which the workers can already start.
    from transformers import PreTrainedTokenizerFast
    from transformers.utils.hub import cached_file

    # The cores belong to the workers.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        model_config = json.loads(_model_config_path(model).read_bytes())
        pretrained = PreTrainedTokenizerFast.from_pretrained(model)
        generation_path = cached_file(
            model, "generation_config.json", _raise_exceptions_for_missing_entries=False
        )
        generation_config = json.loads(Path(generation_path).read_bytes()) if generation_path else {}
        declared = [config.get("eos_token_id") for config in (generation_config, model_config)]
        end_ids = _distinct_ids([*declared, pretrained.eos_token_id])
        return Tokenizer(pretrained, end_ids, model_config.get("vocab_size"))
    except (RepositoryNotFoundError, RemoteEntryNotFoundError):
        raise StartupError(
            f"{model} is neither a folder nor a model on the hub that you have access to"
        ) from None
    except LocalEntryNotFoundError:
        raise StartupError(
            f"cannot download {model}: check its name, and the connection to the hub"
        ) from None
    except Exception as error:  # tokenizers raises plain Exceptions for a broken file.
        raise StartupError(f"cannot load the tokenizer of {model}: {_first_line(error)}") from None


def _model_config_path(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model) / "config.json"
    if model.startswith((".", "/", "~")):
        raise NotADirectoryError("there is no such folder")
    return Path(hf_hub_download(model, "config.json"))


def _distinct_ids(declared: list[int | list[int] | None]) -> tuple[int, ...]:
    ids = (token for entry in declared for token in (entry if isinstance(entry, list) else [entry]))
    return tuple(dict.fromkeys(token for token in ids if token is not None))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
