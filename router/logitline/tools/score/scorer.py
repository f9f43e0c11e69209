"""From one row's task to its logprobs, under one model or several."""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from logitline.core.request import CONTEXT_EXCEEDED
from logitline.errors import REPLICA_FAILURE, RequestError, StartupError
from logitline.tools.client import describe
from logitline.tools.files.ordered import run_in_order
from logitline.tools.files.records import BadRow
from logitline.tools.files.tally import Tally
from logitline.tools.patience import Patience
from logitline.tools.score.backends import About, Backend, Meta
from logitline.tools.score.forms import Task, described, flag_for
from logitline.tools.score.options import Options
from logitline.tools.score.output import WITH_WINDOWS, Output, Provenance
from logitline.tools.score.rows import Failed, Result, Row, Scored, sides_of
from logitline.tools.score.sheet import Columns, Sheet
from logitline.tools.score.tokens import RowTokenizer, can_sanitize
from logitline.tools.score.windows import Passage, Window, window_size, windows

Reply = TypeVar("Reply")

_ROW_AT_FAULT = (400, 413)
_VALUES_AT_ONCE = 2**16  # in one reply, which takes about 200 bytes for each
_WINDOWS_AT_ONCE = 4


class Job(Protocol):
    """What a command keeps of the models' replies."""

    command: str
    shape: type[Scored]

    async def prepare(self, models: Sequence[Backend], about: About) -> None: ...

    def measure(self, replies: Sequence[Meta]) -> Columns:
        """The fields of `shape` that have an entry for each token, from each model's reply."""

    def count(self, row: Row, sides: dict[str, dict[str, Any]]) -> None:
        """Takes each result as the output has it, so that a resumed run sums up to the same."""


class Scorer:
    """Only what is wrong with a row itself goes into the output. So a retry never changes a byte.

    The first model's tokenizer makes the ids for all.
    """

    def __init__(
        self, models: Sequence[Backend], job: Job, options: Options, patience: float, tally: Tally
    ) -> None:
        self._models = models
        self._job = job
        self._options = options
        self._patience = Patience(patience, tally.say)
        self._tally = tally
        self._noted: set[type[Task]] = set()

    async def start(self, output: Output, way_on: str | None = None) -> Provenance:
        """Learn the fingerprints. Options that a model cannot serve fail here, and not on every row."""
        first, options = self._models[0], self._options
        self._way_on = way_on or "Run the same command to resume."
        self._fingerprints = await self._probe()
        is_able = await self._insist(partial(can_sanitize, first))
        abouts = [await self._insist(model.about) for model in self._models]
        await self._insist(partial(self._job.prepare, self._models, abouts[0]))
        self._context = min(about.model_max_length for about in abouts)
        self._window = window_size(options, self._context)
        provenance = output.provenance(" and ".join(self._fingerprints), is_able, self._window)
        self._format = provenance.format
        self._tokenizer = RowTokenizer(
            tokenize=lambda **fields: self._patience.for_row(partial(first.tokenize, **fields)),
            sanitize=provenance.sanitize_control_tokens if is_able else None,
            end_token=abouts[0].eos_token or ("" if self._context else None),
            all_turns=options.turns == "all",
            any_length=bool(options.stride),
        )
        # The fingerprint covers neither the tokenizer nor the template.
        for row, result in output.samples.values():
            if not await self._insist(partial(self._has_the_same_tokens, row, result)):
                raise output.refusal(
                    f"has other tokens for line {row.number} than the model's tokenizer now gives: "
                    "resume with what it was begun with"
                )
        if provenance.format < WITH_WINDOWS:
            self._tally.say("the output was begun by an older logitline, and goes on without TRL's rows")
        if is_able and not provenance.sanitize_control_tokens:
            self._tally.say("the output was begun with sanitize_control_tokens off, and goes on that way")
        return provenance

    async def score(self, row: Row) -> Result | None:
        """None if replicas died under it, which may be another row's doing: see `score_alone`."""
        try:
            return await self._score(row)
        except BadRow as error:
            return Failed(str(error))
        except RequestError as error:
            if error.status in _ROW_AT_FAULT:
                has_windows = (
                    error.code == CONTEXT_EXCEEDED and self._format >= WITH_WINDOWS and not self._window
                )
                return Failed(error.message + " --stride scores it in windows." * has_windows)
            if error.code == REPLICA_FAILURE:
                return None
            raise StartupError(f"stopped at line {row.number}: {describe(error)}. {self._way_on}") from None

    async def score_alone(self, row: Row) -> Result:
        """Call it when no other row is open."""
        if (result := await self.score(row)) is not None:
            return result
        await self._probe()  # a fleet that fails on everything stops the run
        return Failed("replicas died each time that they were given this row")

    async def _probe(self) -> list[str]:
        """Score two tokens, and give the fingerprints."""
        replies = [await self._insist(partial(self._generate, model, [0, 0], 1)) for model in self._models]
        return [reply.system_fingerprint for reply in replies]

    async def _insist(self, call: Callable[[], Awaitable[Reply]]) -> Reply:
        return await self._patience.at_start("score", call)

    async def _has_the_same_tokens(self, row: Row, result: dict[str, Any]) -> bool:
        found: dict[str, tuple[int, list[int]]] = {}
        try:
            async for passage in self._passages(row):
                for window in self._windows(passage):
                    found.setdefault(passage.side, (window.start, []))[1].extend(
                        passage.ids[window.start : window.end]
                    )
        except BadRow:
            return False
        except RequestError as error:
            if error.status in _ROW_AT_FAULT:
                return False
            raise
        return found == {
            side: (each.get("start"), each["token_ids"]) for side, each in sides_of(result).items()
        }

    async def _score(self, row: Row) -> Result:
        sheets: dict[str, Sheet] = defaultdict(Sheet)
        async for passage in self._passages(row):
            await self._score_passage(passage, sheets[passage.side])
        self._note_what_is_ignored(row)
        sides = {side: sheet.scored(self._job.shape) for side, sheet in sheets.items()}
        return sides.get("", sides)

    async def _score_passage(self, passage: Passage, sheet: Sheet) -> None:
        async def measure(window: Window) -> Columns:
            ids, start = passage.ids[window.begin : window.end], window.start - window.begin
            replies = [
                await self._patience.for_row(partial(self._checked, model, fingerprint, ids, start))
                for model, fingerprint in zip(self._models, self._fingerprints, strict=True)
            ]
            self._tally.advance(len(ids) - start)
            return self._job.measure(replies)

        await run_in_order(
            self._windows(passage),
            measure,
            partial(sheet.add, passage),
            alone=measure,
            concurrency=_WINDOWS_AT_ONCE,
            window=_WINDOWS_AT_ONCE,
        )

    def _passages(self, row: Row) -> AsyncIterator[Passage]:
        return self._tokenizer.passages(row.task(with_options=self._format > 1))

    def _windows(self, passage: Passage) -> Iterator[Window]:
        # In one request, a row that is too long is refused at once and by its own length.
        is_split = self._format >= WITH_WINDOWS and (self._window or len(passage.ids) <= self._context)
        most = max(_VALUES_AT_ONCE // (1 + self._options.top_k), 1) if is_split else len(passage.ids)
        return windows(passage, self._window, self._options.stride, most)

    def _note_what_is_ignored(self, row: Row) -> None:
        if self._format == 1 and (ignored := row.options()):
            self._tally.say(
                f"line {row.number}: `{ignored[0]}` is ignored, as it was when the output was begun"
            )
        for form in set(row.other_forms()) - self._noted:
            self._noted.add(form)
            self._tally.say(
                f"line {row.number} is scored as {described(row.form())}, "
                f"though it has {described(form)} too: for that, give {flag_for(form)}"
            )

    async def _checked(self, model: Backend, fingerprint: str, ids: list[int], start: int) -> Meta:
        meta = await self._generate(model, ids, start)
        if meta.system_fingerprint != fingerprint:
            raise StartupError(
                f"the fingerprint changed from {fingerprint} to {meta.system_fingerprint}. "
                "The rows so far are kept: resume on the first model."
            )
        del meta.input_token_logprobs[:1], meta.input_top_logprobs[:1]
        if sum(logprob is not None for logprob, _, _ in meta.input_token_logprobs) != len(ids) - start:
            raise RequestError("the request was aborted", status=503)
        return meta

    async def _generate(self, model: Backend, ids: list[int], start: int) -> Meta:
        temperature = self._options.temperature
        return await model.generate(
            input_ids=ids,
            sampling_params={"max_new_tokens": 0, "temperature": temperature},
            logprobs_mode="raw" if temperature == 1 else "scaled",
            return_logprob=True,
            return_text_in_logprobs=True,
            logprob_start_len=start - 1,  # the entry at this position is null
            top_logprobs_num=self._options.top_k,
        )
