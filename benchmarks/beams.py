"""The milliseconds that a step of sixteen beams takes outside the model: scheduler, cache and search.

python -m benchmarks.beams
"""

import random
import statistics
import time

from logitline_protocol.lines import Begin, Params, Scores
from logitline_worker.backends.interface import Capacity
from logitline_worker.jobs.beam_search import BeamSearch
from logitline_worker.jobs.beams import Beams
from logitline_worker.sampling.pick import Picked
from logitline_worker.scheduling.memory import Memory
from logitline_worker.scheduling.plan import Budget
from logitline_worker.scheduling.scheduler import Scheduler

WIDTH, VOCABULARY = 16, 49_152
CACHES = {
    "attention": (Capacity(4096, 0, 0), 0),
    "a window of 1,024": (Capacity(4096, 4096, 0), 1024),
    "recurrences": (Capacity(4096, 0, 256), 0),
}


def random_row(rng, count):
    logprobs = sorted((-rng.expovariate(0.1) for _ in range(count)), reverse=True)
    scores = Scores(0.0, 1, rng.sample(range(VOCABULARY), count), logprobs)
    return Picked(0, scores, list(range(1, count + 1)))


def milliseconds(capacity, window, prompt, output):
    """The median of the search's last hundred steps."""
    rng, budget = random.Random(0), Budget(slots=64, step_tokens=512, cheap_rows=0)
    scheduler = Scheduler(Memory(capacity, window, budget.reach), budget)
    request = Begin(0, output, rng.choices(range(VOCABULARY), k=prompt), Params(beams=WIDTH))
    search = BeamSearch(request.params, output, None)
    job, rows, times = (
        Beams(request, scheduler, search),
        [random_row(rng, search.candidates) for _ in range(999)],
        [],
    )
    while not job.end:
        start = time.thread_time()
        for work in scheduler.schedule().work:
            job.accept(work, [rng.choice(rows) for _ in job.picks(work)])
        times.append(time.thread_time() - start)
    return 1000 * statistics.median(times[-100:])


if __name__ == "__main__":
    for name, (capacity, window) in CACHES.items():
        for prompt, output in (1000, 100), (16_000, 100), (14_000, 2000):
            taken = milliseconds(capacity, window, prompt, output)
            print(f"{name:18} prompt {prompt:6} output {output:5} {taken:7.2f} ms a step")
