"""From one row's task to its logprobs."""

import asyncio
import math
import time
from collections.abc import Callable

from logitline.errors import REPLICA_FAILURE, RequestError, StartupError
from logitline.tools.client import UNREACHABLE, describe
from logitline.tools.score.backends import Backend, Meta
from logitline.tools.score.output import Options
from logitline.tools.score.rows import BadRow, Chat, Continuation, Failed, Row, Scored, Task, Text, perplexity

_ROW_AT_FAULT = (400, 413)
_PASSING = (429, 502, 503, 504)


class Scorer:
    """Only what is wrong with a row itself goes into the output. So a retry never changes a byte."""

    def __init__(
        self, backend: Backend, options: Options, patience: float, say: Callable[[str], None]
    ) -> None:
        self.fingerprint = ""
        self._backend = backend
        self._options = options
        self._patience = patience
        self._say = say
        self._waiting = False

    async def start(self) -> None:
        """Learn the fingerprint. Options that the model cannot serve fail here, and not on every row."""
        self.fingerprint = await self._probe()

    async def score(self, row: Row) -> Scored | Failed | None:
        """None if replicas died under it, which may be another row's doing: see `score_alone`."""
        deadline = None
        while True:
            try:
                return await self._score(row.task())
            except BadRow as error:
                return Failed(str(error))
            except RequestError as error:
                if error.status in _ROW_AT_FAULT:
                    return Failed(error.message)
                if error.code == REPLICA_FAILURE:
                    return None
                deadline = deadline or time.monotonic() + self._patience
                if not await self._wait(error, deadline):
                    raise StartupError(
                        f"stopped at line {row.number}: {describe(error)}. Run the same command to resume."
                    ) from None

    async def score_alone(self, row: Row) -> Scored | Failed:
        """Call it when no other row is open."""
        if (result := await self.score(row)) is not None:
            return result
        await self._probe()  # a fleet that fails on everything stops the run
        return Failed("replicas died each time that they were given this row")

    async def _probe(self) -> str:
        """Score two tokens, and give the fingerprint."""
        deadline = time.monotonic() + self._patience
        while True:
            try:
                return (await self._generate([0, 0], 1)).system_fingerprint
            except RequestError as error:
                if error.code == UNREACHABLE or not await self._wait(error, deadline):
                    raise StartupError(f"cannot score: {describe(error)}") from None

    async def _wait(self, error: RequestError, deadline: float) -> bool:
        """Whether to try again."""
        left = deadline - time.monotonic()
        if error.status not in _PASSING or left <= 0:
            return False
        if not self._waiting:
            self._waiting = True
            self._say(f"retrying for up to {self._patience:g} s: {describe(error)}")
        # Each pause is as long as all before it.
        await asyncio.sleep(min(max(self._patience - left, 0.1), 5.0, left))
        return True

    async def _score(self, task: Task) -> Scored:
        ids, start = await self._tokenize(task)
        meta = await self._generate(ids, start)
        if meta.system_fingerprint != self.fingerprint:
            raise StartupError(
                f"the fingerprint changed from {self.fingerprint} to {meta.system_fingerprint}. "
                "The rows so far are kept: resume on the first model."
            )
        entries = meta.input_token_logprobs[1:]
        logprobs = [logprob for logprob, _, _ in entries if logprob is not None]
        if len(logprobs) != len(ids) - start:
            raise RequestError("the request was aborted", status=503)
        tokens = [text for _, _, text in entries]
        scored = Scored(start, ids[start:], tokens, logprobs, math.fsum(logprobs), perplexity(logprobs))
        if self._options.top_k:
            tops = [top or [] for top in meta.input_top_logprobs[1:]]
            scored.top_ids = [[token for _, token, _ in top] for top in tops]
            scored.top_logprobs = [[logprob for logprob, _, _ in top] for top in tops]
        return scored

    async def _tokenize(self, task: Task) -> tuple[list[int], int]:
        """The ids of the whole row, and the position of the first one to score."""
        tokenize = self._backend.tokenize
        given: list[int] | None = None
        match task:
            case Text(text):
                ids = await tokenize(prompt=text)
            case Continuation(prompt, continuation):
                ids, given = await tokenize(prompt=prompt + continuation), await tokenize(prompt=prompt)
            case Chat(messages):
                ids = await tokenize(messages=messages, add_generation_prompt=False)
                if len(messages) > 1 and messages[-1].get("role") == "assistant":
                    given = await tokenize(messages=messages[:-1], add_generation_prompt=True)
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

    async def _generate(self, ids: list[int], start: int) -> Meta:
        temperature = self._options.temperature
        return await self._backend.generate(
            input_ids=ids,
            sampling_params={"max_new_tokens": 0, "temperature": temperature},
            logprobs_mode="raw" if temperature == 1 else "scaled",
            return_logprob=True,
            return_text_in_logprobs=True,
            logprob_start_len=start - 1,  # the entry at this position is null
            top_logprobs_num=self._options.top_k,
        )
