"""A server on fake engines whose replies run long enough for a trainer to act on them, and their oracle."""

import base64
import contextlib
import io
from concurrent.futures import ThreadPoolExecutor

import numpy

from logitline_protocol.fake import FINGERPRINT, FakeModel, adapter_digest, loaded_fingerprint
from tests.support.api import running_api
from tests.support.server import fake_engines, wait_for

TOKENS = "/inference/v1/generate"
PROMPT = [5, 6, 7, 8]
LAYERS, K = 3, 2
ENDLESS = {"max_new_tokens": 8000, "ignore_eos": True, "sampling_seed": 1}


def moe_engines(**keys):
    return fake_engines("--routing", f"{LAYERS},{K}", "--step-delay", 0.004, **keys)


def write_adapter(folder, content):
    """The fake engine reads only the bytes. Gives the path."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_model.safetensors").write_text(content)
    return str(folder)


class Oracle:
    def __init__(self, weights=None, adapter=""):
        """`weights` is a folder that was loaded, and `adapter` what `write_adapter` wrote."""
        self._model = FakeModel(
            loaded_fingerprint(str(weights)) if weights else FINGERPRINT, routed=LAYERS * K
        )
        self._adapter = adapter and adapter_digest(adapter.encode())

    def logprobs(self, ids, start, end=None):
        """Of `ids[start:end]`."""
        places = range(start, len(ids) if end is None else end)
        return [self._model.scores(ids[:at], ids[at], adapter=self._adapter).logprob for at in places]

    def experts(self, ids, start=0):
        """Of all positions but the last."""
        rows = [self._model.experts(ids[: at + 1], self._adapter) for at in range(start, len(ids) - 1)]
        return numpy.array(rows, int).reshape(-1, LAYERS, K).tolist()


def from_int32(text):
    return numpy.frombuffer(base64.b64decode(text), "<i4").reshape(-1, LAYERS, K).tolist()


def from_npy(text):
    return numpy.load(io.BytesIO(base64.b64decode(text))).tolist()


def from_object(packed):
    return (
        numpy.frombuffer(base64.b64decode(packed["data"]), packed["dtype"]).reshape(packed["shape"]).tolist()
    )


def output_logprobs(generated):
    return [entry[0] for entry in generated["meta_info"]["output_token_logprobs"]]


def let_tokens_come(api):
    """Three steps, in which the other requests of the one engine make tokens too."""
    api.choices(prompt=[1], max_tokens=3, ignore_eos=True)


@contextlib.contextmanager
def running(api, call, *arguments):
    """The future of a request that has its first tokens. Whatever is open at the end is aborted."""
    with ThreadPoolExecutor(1) as pool:
        try:
            pending = pool.submit(call, *arguments)
            wait_for(lambda: pending.done() or api.in_flight())
            assert not pending.done(), pending.result()
            let_tokens_come(api)
            yield pending
        finally:
            api.ok("/abort_request", {"abort_all": True})
            api.ok("/continue_generation", {})


def training_api(**config):
    return running_api(moe_engines(), **config)
