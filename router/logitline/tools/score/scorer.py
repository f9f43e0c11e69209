"""From one row's task to its logprobs."""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from logitline.errors import REPLICA_FAILURE, RequestError, StartupError
from logitline.tools.client import describe
from logitline.tools.files.records import BadRow
from logitline.tools.patience import Patience
from logitline.tools.score.backends import Backend, Meta
from logitline.tools.score.output import Options, Output, Provenance
from logitline.tools.score.rows import Failed, Row, Scored, perplexity
from logitline.tools.score.tokens import can_sanitize, tokenize

Result = TypeVar("Result")

_ROW_AT_FAULT = (400, 413)


class Scorer:
    """Only what is wrong with a row itself goes into the output. So a retry never changes a byte."""

    def __init__(
        self, backend: Backend, options: Options, patience: float, say: Callable[[str], None]
    ) -> None:
        self.fingerprint = ""
        self._backend = backend
        self._options = options
        self._patience = Patience(patience, say)
        self._say = say
        self._with_options = True
        self._sanitize: bool | None = None

    async def start(self, output: Output) -> Provenance:
        """Learn the fingerprint. Options that the model cannot serve fail here, and not on every row."""
        self.fingerprint = await self._probe()
        is_able = await self._insist(lambda: can_sanitize(self._backend))
        provenance = output.provenance(self.fingerprint, is_able)
        self._with_options = provenance.format > 1
        self._sanitize = provenance.sanitize_control_tokens if is_able else None
        # The fingerprint covers neither the tokenizer nor the template.
        for row, result in output.samples.values():
            if not await self._insist(partial(self._has_the_same_tokens, row, result)):
                raise output.refusal(
                    f"has other tokens for line {row.number} than the model's tokenizer now gives: "
                    "resume with what it was begun with"
                )
        if is_able and not self._sanitize:
            self._say("the output was begun with sanitize_control_tokens off, and goes on that way")
        return provenance

    async def score(self, row: Row) -> Scored | Failed | None:
        """None if replicas died under it, which may be another row's doing: see `score_alone`."""
        try:
            return await self._patience.for_row(partial(self._score, row))
        except BadRow as error:
            return Failed(str(error))
        except RequestError as error:
            if error.status in _ROW_AT_FAULT:
                return Failed(error.message)
            if error.code == REPLICA_FAILURE:
                return None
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
        return (await self._insist(lambda: self._generate([0, 0], 1))).system_fingerprint

    async def _has_the_same_tokens(self, row: Row, result: dict[str, Any]) -> bool:
        try:
            ids, start = await self._tokenize(row)
        except BadRow:
            return False
        except RequestError as error:
            if error.status in _ROW_AT_FAULT:
                return False
            raise
        return (start, ids[start:]) == (result.get("start"), result["token_ids"])

    async def _insist(self, call: Callable[[], Awaitable[Result]]) -> Result:
        return await self._patience.at_start("score", call)

    async def _score(self, row: Row) -> Scored:
        ids, start = await self._tokenize(row)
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
        if not self._with_options and (ignored := row.options()):
            self._say(f"line {row.number}: `{ignored[0]}` is ignored, as it was when the output was begun")
        return scored

    async def _tokenize(self, row: Row) -> tuple[list[int], int]:
        return await tokenize(self._backend, row.task(self._with_options), self._sanitize)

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
