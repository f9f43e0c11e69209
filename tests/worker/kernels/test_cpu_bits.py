import hashlib

from tests.support.worker import ask, make_worker

# Recorded on AVX2. If the bits have to change, raise CpuBackend.identity and record both anew.
FINGERPRINT, DIGEST = "6a22e3e44cd2ddb8", "ac38b7d0551d77e4"


def test_a_fingerprint_means_the_same_bits_on_every_machine_and_in_every_release():
    worker = make_worker("HuggingFaceTB/SmolLM2-135M-Instruct")
    sampling = {
        "seed": 7,
        "temperature": 0.9,
        "top_k": 500,
        "top_p": 0.95,
        "min_p": 1e-4,
        "repetition_penalty": 1.1,
    }
    reply = ask(worker, range(500, 650), 16, logprobs=5, mode="processed", prompt_logprobs=5, **sampling)
    values = [(s.logprob, s.rank, s.top_ids, s.top_logprobs) for s in reply.prompt_scores + reply.scores]
    digest = hashlib.sha256(repr((reply.tokens, values)).encode()).hexdigest()[:16]
    assert (worker.ready.fingerprint, digest) == (FINGERPRINT, DIGEST)
