"""From a row's task to its ids, by the rules that its output was begun with."""

from typing import Any

from msgspec.structs import asdict

from logitline.errors import RequestError
from logitline.tools.files.records import BadRow
from logitline.tools.score.backends import Backend
from logitline.tools.score.rows import Chat, Continuation, Task, Text

SANITIZE = "sanitize_control_tokens"


async def can_sanitize(backend: Backend) -> bool:
    """An older server never does, and refuses the field."""
    try:
        await backend.tokenize(prompt="a", **{SANITIZE: False})
    except RequestError as error:
        if error.status == 400 and SANITIZE in error.message:
            return False
        raise
    return True


async def tokenize(backend: Backend, task: Task, sanitize: bool | None) -> tuple[list[int], int]:
    """The ids of the whole row, and the position of the first one to score.

    `sanitize` holds for a chat that does not say, and is None for a server that does not know it.
    """
    given: list[int] | None = None
    options: dict[str, Any] = {key: value for key, value in asdict(task).items() if value is not None}
    match task:
        case Text():
            ids = await backend.tokenize(prompt=options.pop("text"), **options)
        case Continuation():
            prompt, continuation = options.pop("prompt"), options.pop("continuation")
            ids = await backend.tokenize(prompt=prompt + continuation, **options)
            given = await backend.tokenize(prompt=prompt, **options)
        case Chat(messages):
            if sanitize is not None:
                options.setdefault(SANITIZE, sanitize)
            elif options.get(SANITIZE) is False:
                del options[SANITIZE]
            ids = await backend.tokenize(**{"add_generation_prompt": False} | options)
            if len(messages) > 1 and messages[-1].get("role") == "assistant":
                options |= {"add_generation_prompt": True, "continue_final_message": False}
                given = await backend.tokenize(**options | {"messages": messages[:-1]})
    if given is None:
        if len(ids) < 2:
            raise BadRow("the text has fewer than two tokens, and a first token has no logprob")
        return ids, 1
    # A token that spans the joint belongs to the continuation.
    unequal = (at for at, (a, b) in enumerate(zip(ids, given, strict=False)) if a != b)
    start = next(unequal, len(given))
    if start >= len(ids):
        raise BadRow("the continuation has no tokens")
    if start == 0:
        raise BadRow("the prompt has no token of its own, and a first token has no logprob")
    return ids, start
