"""From a row's task to its ids, by the rules that its output was begun with."""

from collections.abc import AsyncIterator, Sequence
from itertools import compress, groupby
from typing import Any

from msgspec import Struct

from logitline.errors import RequestError, StartupError
from logitline.tools.files.records import BadRow
from logitline.tools.score.backends import Backend
from logitline.tools.score.forms import (
    Chat,
    Completion,
    Continuation,
    Ids,
    Messages,
    Preference,
    Task,
    Templating,
    Text,
)
from logitline.tools.score.long_text import Tokenize, tokenize_long
from logitline.tools.score.rows import SIDES
from logitline.tools.score.windows import Passage

SANITIZE = "sanitize_control_tokens"

_IGNORED_LABEL = -100


async def can_sanitize(backend: Backend) -> bool:
    """An older server never does, and refuses the field."""
    try:
        await backend.tokenize(prompt="a", **{SANITIZE: False})
    except RequestError as error:
        if error.status == 400 and SANITIZE in error.message:
            return False
        raise
    return True


class RowTokenizer(Struct, kw_only=True):
    tokenize: Tokenize
    sanitize: bool | None  # for a chat that does not say; None for a server that does not know it
    end_token: str | None  # None for a server that does not say
    all_turns: bool
    any_length: bool

    async def passages(self, task: Task) -> AsyncIterator[Passage]:
        match task:
            case Text():
                yield _whole(await self._text(task.text, task.add_special_tokens))
            case Continuation():
                ids = await self._text(task.prompt + task.continuation, task.add_special_tokens)
                yield _after(await self._text(task.prompt, task.add_special_tokens), ids)
            case Chat(messages=messages) if self.all_turns:
                turns = [
                    at for at, message in enumerate(messages) if at and message.get("role") == "assistant"
                ]
                if not turns:
                    raise BadRow("no turn of the assistant follows another message")
                for at in turns:
                    yield (await self._turn(task, at))._replace(message=at)
            case Chat(messages=messages) if len(messages) > 1 and messages[-1].get("role") == "assistant":
                yield await self._turn(task, len(messages) - 1)
            case Chat():
                yield _whole(await self._chat(task, task.messages, **_ending(task)))
            case Completion():
                yield (await self._answers(task, task.prompt, {"": task.completion}))[0]
            case Preference():
                prompt, *answers = _with_prompt(task)
                for passage in await self._answers(task, prompt, dict(zip(SIDES, answers, strict=True))):
                    yield passage
            case Ids():
                for passage in _masked(task):
                    yield passage

    async def _turn(self, task: Chat, at: int) -> Passage:
        """As if the chat ended there: a template may rewrite earlier turns, or drop their reasoning."""
        ending = _ending(task) if at == len(task.messages) - 1 else {"add_generation_prompt": False}
        ids = await self._chat(task, task.messages[: at + 1], **ending)
        return _after(await self._chat(task, task.messages[:at], add_generation_prompt=True), ids)

    async def _answers(
        self, task: Completion | Preference, prompt: Any, answers: dict[str, Any]
    ) -> list[Passage]:
        """As in TRL: plain answers end with the end token, and both sides start at one position."""
        if any(isinstance(answer, str) != isinstance(prompt, str) for answer in answers.values()):
            raise BadRow("the prompt and its answers must be all text, or all messages")
        if isinstance(prompt, str):
            if (end := self.end_token) is None:
                raise StartupError(
                    "this server does not name its end token, which TRL's rows need: upgrade it"
                )
            given = await self._text(prompt, task.add_special_tokens)
            texts = [prompt + answer.removesuffix(end) + end for answer in answers.values()]
            whole = [await self._text(text, task.add_special_tokens) for text in texts]
        else:
            given = await self._chat(task, prompt, add_generation_prompt=True)
            whole = [
                await self._chat(task, prompt + each, add_generation_prompt=False)
                for each in answers.values()
            ]
        start = max(min(_shared(given, ids) for ids in whole), 1)
        if any(start >= len(ids) for ids in whole):
            raise BadRow("an answer has no tokens")
        return [Passage(ids, start, side) for side, ids in zip(answers, whole, strict=True)]

    async def _text(self, text: str, add_special_tokens: bool | None) -> list[int]:
        options = {} if add_special_tokens is None else {"add_special_tokens": add_special_tokens}
        if self.any_length:
            return await tokenize_long(self.tokenize, text, options)
        return await self.tokenize(prompt=text, **options)

    async def _chat(self, task: Templating, messages: Messages, **ending: bool) -> list[int]:
        options = {
            key: value for key in Templating.__struct_fields__ if (value := getattr(task, key)) is not None
        }
        if self.sanitize is not None:
            options.setdefault(SANITIZE, self.sanitize)
        elif options.get(SANITIZE) is False:
            del options[SANITIZE]
        return await self.tokenize(messages=messages, **options, **ending)


def _ending(task: Chat) -> dict[str, bool]:
    continued = {"continue_final_message": True} if task.continue_final_message else {}
    return {"add_generation_prompt": bool(task.add_generation_prompt), **continued}


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    unequal = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unequal, min(len(first), len(second)))


def _whole(ids: list[int]) -> Passage:
    if len(ids) < 2:
        raise BadRow("the text has fewer than two tokens, and a first token has no logprob")
    return Passage(ids, 1)


def _after(given: list[int], ids: list[int]) -> Passage:
    """A token that spans the joint belongs to the continuation."""
    start = _shared(given, ids)
    if start >= len(ids):
        raise BadRow("the continuation has no tokens")
    if start == 0:
        raise BadRow("the prompt has no token of its own, and a first token has no logprob")
    return Passage(ids, start)


def _with_prompt(task: Preference) -> tuple[Any, Any, Any]:
    """Without a prompt of their own kind, the sides hold it: it is what they begin with."""
    chosen, rejected = task.chosen, task.rejected
    if task.prompt is not None and not (isinstance(task.prompt, str) and isinstance(chosen, list)):
        return task.prompt, chosen, rejected
    shortest = min(len(chosen), len(rejected))
    length = _shared(chosen, rejected)
    if length == shortest or chosen[length - 1 : length] == " ":
        length = max(length - 1, 0)  # each side keeps something, and a word keeps its space
    if isinstance(chosen, list) and not length:
        raise BadRow(
            "`chosen` and `rejected` begin with no common message, so they need `prompt` as messages"
        )
    return chosen[:length], chosen[length:], rejected[length:]


def _masked(task: Ids) -> list[Passage]:
    """One for each run of tokens that count."""
    ids = task.input_ids
    for key in Ids.__struct_fields__:
        if (values := getattr(task, key)) is not None and len(values) != len(ids):
            raise BadRow(f"`{key}` has {len(values)} entries for {len(ids)} ids")
    if task.labels is None:
        masks = [mask for mask in (task.completion_mask, task.assistant_masks) if mask is not None]
        counted = [all(mask[at] for mask in masks) for at in range(len(ids))]
    elif all(label in (token, _IGNORED_LABEL) for token, label in zip(ids, task.labels, strict=True)):
        counted = [label != _IGNORED_LABEL for label in task.labels]
    else:
        raise BadRow(f"each of `labels` must be the id at its position, or {_IGNORED_LABEL}")
    if task.attention_mask is not None:
        ids, counted = list(compress(ids, task.attention_mask)), list(compress(counted, task.attention_mask))
    runs = [list(run) for counts, run in groupby(range(1, len(ids)), counted.__getitem__) if counts]
    if not runs:
        raise BadRow("no id after the first is to be scored, and a first token has no logprob")
    return [Passage(ids[: run[-1] + 1], run[0]) for run in runs]
