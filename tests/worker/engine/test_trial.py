"""The trial before READY, on the CPU, whose kernels pass it, and with faults that it must find."""

import copy

import numpy as np
import pytest

from logitline_worker.graph.state import PAGE_SIZE
from tests.support.tiny_model import write_tiny_model
from tests.support.worker import alone, cpu_backend, make_worker, request


def tried_backend(is_faulty=lambda spans: False):
    """A faulty step moves the numbers in the page where its last span starts by one last bit."""
    backend = copy.copy(cpu_backend())
    backend.trial_tokens, backend.steps = 200, []

    def compile_with_fault(passes, cache, rows, *rest):
        model = cpu_backend().compile(passes, cache, rows, *rest)
        extend = model.extend

        def faulty_extend(spans):
            assert sum(len(span.tokens) for span in spans) <= rows
            backend.steps.append(spans)
            extend(spans)
            if is_faulty(spans):
                page = cache.units["pages"][spans[-1].pages[spans[-1].start // PAGE_SIZE]]
                np.nextafter(page, np.inf, out=page)

        model.extend = faulty_extend
        return model

    backend.compile = compile_with_fault
    return backend


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5_text"])
@pytest.mark.parametrize("settings", [{}, {"kv_tokens": 32}, {"slots": 1, "step_tokens": 1, "kv_tokens": 99}])
def test_an_invariant_device_is_exact_and_its_replies_are_untouched(tmp_path, family, settings):
    model, begin = write_tiny_model(tmp_path, family), request(range(9), 3, logprobs=2)
    backend = tried_backend()
    worker = make_worker(model, backend, **settings)
    assert "exact" in worker.ready.features and len(backend.steps) > 12
    assert alone(worker, begin) == alone(make_worker(model), begin)


FAULTS = {
    "in company": lambda spans: len(spans) > 1,
    "in a step of one row": lambda spans: spans[0].start > 0 and [len(span.tokens) for span in spans] == [1],
    "in a long chunk": lambda spans: len(spans[-1].tokens) == 100,
}


@pytest.mark.parametrize("when", FAULTS)
def test_a_device_that_is_one_bit_off_is_not_exact_but_serves(tiny, when, capfd):
    worker = make_worker(tiny, tried_backend(FAULTS[when]))
    assert "exact" not in worker.ready.features and "not exact" in capfd.readouterr().err
    assert alone(worker, request(range(9), 3)).reason == "length"
    worker.load(str(tiny), "2")
    assert "exact" not in worker.ready.features
