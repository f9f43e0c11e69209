"""A field that holds one prompt or a batch, as text or as ids."""

from typing import cast

from logitline.errors import RequestError

Prompt = str | list[int]
Prompts = str | list[int | str | list[int]]


def is_batch(prompts: Prompts) -> bool:
    return isinstance(prompts, list) and bool(prompts) and not isinstance(prompts[0], int)


def as_batch(prompts: Prompts) -> list[Prompt]:
    if isinstance(prompts, str):
        return [prompts]
    kinds = set(map(type, prompts))
    if int in kinds and len(kinds) > 1:
        raise RequestError("Token ids cannot be mixed with texts or lists.", param="prompt")
    return cast(list[Prompt], prompts if is_batch(prompts) else [prompts])
