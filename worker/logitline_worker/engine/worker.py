"""The engine: a step is schedule, run, and hand each slot its outcomes."""

import gc
import time
from dataclasses import dataclass, field

from logitline_protocol.engine import LoadError
from logitline_protocol.lines import Begin, Done, Error, Feature, Params, Ready, Reason, SlotLine, Status
from logitline_worker.backends.interface import Backend
from logitline_worker.backends.picks import MAX_TOP
from logitline_worker.checkpoint.checkpoint import Checkpoint
from logitline_worker.engine.draft_model import DraftModel
from logitline_worker.engine.drafting import Clock, Drafting
from logitline_worker.engine.runner import Adapter, Loaded, Runner
from logitline_worker.engine.trial import is_invariant
from logitline_worker.jobs.beam_search import BeamSearch
from logitline_worker.jobs.beam_stops import BeamStops
from logitline_worker.jobs.beams import Beams
from logitline_worker.jobs.generation import Generation
from logitline_worker.jobs.job import Job, ending, gather_picks
from logitline_worker.progress import report
from logitline_worker.sampling.grammars.pool import GrammarPool
from logitline_worker.sampling.grammars.tasks import Grammar
from logitline_worker.sampling.pick import SlotError
from logitline_worker.sampling.processors import BoundProcessor, ProcessorClass
from logitline_worker.sampling.sampler import Sampler
from logitline_worker.sampling.vocabulary import Vocabulary
from logitline_worker.scheduling.memory import Memory
from logitline_worker.scheduling.plan import Budget, Work
from logitline_worker.scheduling.scheduler import Scheduler

_FEATURES: frozenset[Feature] = frozenset(
    {"prompt", "ids", "beams", "flush", "load", "share", "banned", "live"}
)
# A step waits for masks as long as the last one computed, within these bounds, and then goes on without.
_LEAST_PATIENCE, _MOST_PATIENCE = 0.01, 0.2


@dataclass(frozen=True)
class Settings:
    """None of these changes a bit of any reply."""

    slots: int | None = None
    context: int | None = None
    kv_tokens: int | None = None
    step_tokens: int | None = None
    speculation: bool = True
    weight_version: str = "default"
    processors: dict[str, ProcessorClass] = field(default_factory=dict)
    draft_model: Checkpoint | None = None
    clock: Clock = time.perf_counter


class Worker:
    def __init__(self, checkpoint: Checkpoint, backend: Backend, settings: Settings) -> None:
        self._checkpoint, self._backend, self._settings = checkpoint, backend, settings
        cheap_rows = backend.cheap_rows if settings.speculation else 0
        self._slots = settings.slots or backend.slots
        step_tokens = settings.step_tokens or backend.step_tokens
        budget = Budget(self._slots, step_tokens, cheap_rows, backend.attended, backend.share_beside_streams)
        draft = None
        if settings.draft_model:
            if not settings.speculation:
                raise LoadError("--draft-model cannot go with --no-speculation")
            draft = DraftModel(settings.draft_model, checkpoint, backend, budget, settings.kv_tokens)
        share = draft.leave if draft else lambda room: room
        self._runner = Runner(checkpoint, backend, budget, settings.context, settings.kv_tokens, share)
        self._is_exact = not backend.trial_tokens or is_invariant(self._runner, backend.trial_tokens)
        if not self._is_exact:
            report("this replica is not exact: in a trial, its device gave other bits in another batch")
        self._memory = Memory(self._runner.capacity, self._runner.layout.window, budget.reach)
        self._drafting = draft and Drafting(draft, self._runner, self._memory, budget, settings.clock)
        if (states := self._memory.states) and states.most_running < budget.slots:
            report(
                f"the cache has states for {states.most_running} sequences at once: --kv-tokens gives more"
            )
        self._scheduler = Scheduler(self._memory, budget)
        self._read_vocabulary()
        self._grammars: dict[int, Grammar] = {}
        self._patience = _LEAST_PATIENCE
        self._awaiting_grammar: dict[int, Begin] = {}
        self._jobs: dict[int, Job] = {}
        self._compilations_at_begin: dict[int, int] = {}
        self._lines: list[SlotLine] = []
        self._steps = 0
        self.ready = self._declare(checkpoint.name, settings.weight_version)

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._lines or self._awaiting_grammar)

    def begin(self, request: Begin) -> None:
        if request.params.grammar_kind:
            assert self._pool
            self._grammars[request.slot] = self._pool.open(request.params)
            self._awaiting_grammar[request.slot] = request
        else:
            self._open(request, None)

    def stop(self, slot: int) -> None:
        if slot in self._jobs:
            self._end(slot, "cancel")
        elif self._awaiting_grammar.pop(slot, None):
            self._close(Done(slot, "cancel"))

    def step(self) -> list[SlotLine]:
        self._open_compiled()
        plan = self._scheduler.schedule()
        if self._drafting:
            self._drafting.propose(plan)
        for work in plan.work if self._grammars else ():
            self._jobs[work.sequence.slot].prepare(work)
        idle = not self._lines and all(map(self._awaits_mask, plan.work))
        answered = self._pool is not None and self._pool.advance(self._patience, idle=idle)
        works, all_picks, ends, failures = gather_picks(self._jobs, plan.work)
        computes = bool(all_picks) or any(work.end > work.sequence.computed for work in works)
        started = self._settings.clock()
        outcomes = self._runner.run(plan, works, all_picks)
        if computes:
            seconds = self._settings.clock() - started
            self._patience = min(max(seconds, _LEAST_PATIENCE), _MOST_PATIENCE)
            if self._drafting:
                self._drafting.note(works, seconds)
        start = 0
        for work, end in zip(works, ends, strict=True):
            # A beam's slot may have failed earlier in this step.
            if job := self._jobs.get(work.sequence.slot):
                self._lines += job.accept(work, outcomes[start:end])
                if job.end:
                    self._end(work.sequence.slot, job.end)
            start = end
        for slot, error in failures.items():
            self._lines += self._jobs[slot].last_lines()
            self._end(slot, error)
        # A step without progress does not count, so that a router can tell when the worker is stuck.
        self._steps += bool(computes or answered or self._lines)
        lines, self._lines = self._lines, []
        return lines

    def status(self) -> Status:
        scheduler, pool = self._scheduler, self._memory.pool
        return Status(
            steps=self._steps,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._awaiting_grammar),
            pages_used=pool.total - pool.available,
            pages_total=pool.total,
            preemptions=scheduler.preemptions,
        )

    def flush(self) -> None:
        self._runner.flush(self._memory)
        if self._drafting:
            self._drafting.flush()

    def load(self, model: str, weight_version: str) -> None:
        checkpoint = self._checkpoint.successor(model)
        self.flush()  # which makes room for the new weights
        self.switch(self._read_weights(checkpoint), weight_version)

    def stage(self, model: str) -> tuple[Checkpoint, Loaded]:
        return self._read_weights(self._checkpoint.successor(model))

    def switch(self, staged: tuple[Checkpoint, Loaded], weight_version: str) -> None:
        before, (self._checkpoint, loaded) = self._checkpoint, staged
        self._runner.switch(loaded)
        after = self._checkpoint
        if (after.tokenizer_digest, after.end_ids) != (before.tokenizer_digest, before.end_ids):
            self._read_vocabulary()
        self.flush()
        self.ready = self._declare(after.name, weight_version)

    def read_adapter(self, path: str) -> Adapter:
        return self._runner.read_adapter(path, self._checkpoint.name)

    def attach(self, adapter: Adapter) -> None:
        self._runner.adapters[adapter.digest] = adapter.held

    def detach(self, digest: str) -> None:
        """What is cached under the digest stays true, should the same adapter come back."""
        del self._runner.adapters[digest]

    def _read_weights(self, checkpoint: Checkpoint) -> tuple[Checkpoint, Loaded]:
        try:
            return checkpoint, self._runner.stage(checkpoint)
        finally:
            gc.collect()  # a graph refers to itself, and may keep its checkpoint's files mapped

    def _read_vocabulary(self) -> None:
        text, size = self._checkpoint.tokenizer_json, self._runner.decoder.vocab_size
        ends = [end for end in self._checkpoint.end_ids if end < size]  # a config may leave its size out
        self._vocabulary = Vocabulary(text, size) if text else None
        self._pool = GrammarPool(text, size, ends) if text else None

    def _declare(self, model: str, weight_version: str) -> Ready:
        features = set(_FEATURES)
        if self._is_exact:
            features.add("exact")
        if self._vocabulary:
            features |= {"grammar", "lark"}
        if self._backend.compiles_aside:
            features.add("stage")
        if self._backend.takes_adapters:
            features.add("adapters")
        if self._runner.routing:
            features.add("experts")
        return Ready(
            slots=self._slots,
            ctx=self._runner.context,
            vocab=self._runner.decoder.vocab_size,
            logprobs="all",
            max_top=MAX_TOP,
            features=frozenset(features),
            processors=frozenset(self._settings.processors),
            fingerprint=self._runner.fingerprint,
            model=model,
            weight_version=weight_version,
            tokenizer=self._checkpoint.tokenizer_digest,
            end_ids=tuple(self._checkpoint.end_ids),
            routing=self._runner.routing,
        )

    def _open_compiled(self) -> None:
        for slot, request in list(self._awaiting_grammar.items()):
            grammar = self._grammars[slot]
            if failure := grammar.compilation.failure:
                del self._awaiting_grammar[slot]
                self._close(Error(slot, failure.code, failure.text))
            elif grammar.compilation.compiled:
                del self._awaiting_grammar[slot]
                self._open(request, grammar)

    def _awaits_mask(self, work: Work) -> bool:
        """Whether the model has nothing to do for it until its grammar answers."""
        grammar = self._grammars.get(work.sequence.slot)
        at_its_end = work.samples and not work.scored and work.end - work.sequence.computed <= 1
        return grammar is not None and at_its_end and not grammar.ready

    def _open(self, request: Begin, grammar: Grammar | None) -> None:
        try:
            self._jobs[request.slot] = self._job_for(request, grammar)
            self._compilations_at_begin[request.slot] = self._backend.compilations
        except SlotError as error:
            self._close(Error(request.slot, error.code, error.text))

    def _job_for(self, request: Begin, grammar: Grammar | None) -> Job:
        params = request.params
        if ending(request, len(request.ids), request.ids[-1]):
            return Job(request, self._scheduler)
        if params.beams:
            stops = self._beam_stops(params) if params.beam_stops else None
            return Beams(request, self._scheduler, BeamSearch(params, request.max_new, stops))
        processor = None
        if name := params.processor:
            processor = BoundProcessor(name, self._settings.processors[name], params.processor_params)
        prompt = list(request.ids[: len(request.ids) - params.resume])
        sampler = Sampler(params, prompt, self.ready.vocab, grammar, processor)
        if self._drafting:
            self._drafting.open(request, sampler)
        return Generation(request, self._scheduler, sampler)

    def _beam_stops(self, params: Params) -> BeamStops:
        if self._vocabulary is None:
            raise SlotError("invalid", "beams with stop strings need the model's tokenizer.json")
        spelled = self._vocabulary.spelled[params.beam_specials]
        return BeamStops(params.beam_stops, spelled, self._vocabulary.specials)

    def _end(self, slot: int, how: Reason | SlotError) -> None:
        job = self._jobs.pop(slot)
        job.release()
        if self._drafting:
            self._drafting.close(slot)
        compiled = self._backend.compilations - self._compilations_at_begin.pop(slot)
        self._close(
            Error(slot, how.code, how.text) if isinstance(how, SlotError) else job.done(how, compiled)
        )

    def _close(self, last: Done | Error) -> None:
        self._lines.append(last)
        if self._pool and (grammar := self._grammars.pop(last.slot, None)):
            self._pool.close(grammar)
