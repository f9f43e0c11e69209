"""A field that holds one prompt or a batch, as text or as ids."""

from collections.abc import Sequence
from typing import Literal, cast

from msgspec import Struct

from logitline.core import Service
from logitline.errors import RequestError
from logitline_protocol.shared import compact_ids

# In a large body, each list of ids is an array.
Prompt = str | list[int]
Prompts = str | list[int | str | list[int]]


def is_batch(prompts: Prompts) -> bool:
    return isinstance(prompts, list) and bool(prompts) and not isinstance(prompts[0], int)


def as_batch(prompts: Prompts) -> list[Prompt]:
    if not isinstance(prompts, list):
        return [prompts]
    kinds = set(map(type, prompts))
    if int in kinds and len(kinds) > 1:
        raise RequestError("Token ids cannot be mixed with texts or lists.", param="prompt")
    return cast("list[Prompt]", prompts if is_batch(prompts) else [prompts])


class Truncation(Struct, frozen=True):
    length: int
    side: Literal["left", "right"]  # the one that is cut off

    def apply(self, ids: Sequence[int]) -> Sequence[int]:
        if len(ids) <= self.length:
            return ids
        return ids[-self.length :] if self.side == "left" else ids[: self.length]


def ids_of(
    service: Service, prompt: Prompt, add_special_tokens: bool = True, truncation: Truncation | None = None
) -> Sequence[int]:
    """For one prompt of what may be a large batch."""
    ids = service.encode(prompt, add_special_tokens) if isinstance(prompt, str) else prompt
    kept = service.prompt_ids(truncation.apply(ids) if truncation else ids)
    if not isinstance(prompt, str):
        return kept
    service.check_tokens(kept)
    return compact_ids(kept)
