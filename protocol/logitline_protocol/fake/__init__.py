"""An engine without a model: its tokens and logprobs are a hash of its inputs, so every reply has an oracle.

FakeModel().generate([504, 3575], 4, Params(seed=1))   # the ids that the engine will send
FakeModel().scores([504, 3575], 282, top=5)            # the logprobs of 282 after that prompt
FakeModel().lines(begin)                               # every line that answers a BGEN
"""

from logitline_protocol.fake.model import FINGERPRINT, VOCAB, FakeModel, adapter_digest, loaded_fingerprint

__all__ = ["FINGERPRINT", "VOCAB", "FakeModel", "adapter_digest", "loaded_fingerprint"]
