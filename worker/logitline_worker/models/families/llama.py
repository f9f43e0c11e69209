"""Llama, and the many models of its form, such as SmolLM2."""

from logitline_worker.models.decoder import Decoder


class Llama(Decoder):
    model_types = ("llama",)
    architecture = "LlamaForCausalLM"


FAMILY = Llama
