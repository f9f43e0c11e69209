"""Mistral: Llama with a sliding window."""

from logitline_worker.models.decoder import Sliding
from logitline_worker.models.options import Count


class Mistral(Sliding, kw_only=True):
    model_types = ("mistral", "ministral")  # transformers renames one that has layer_types
    architecture = "MistralForCausalLM"

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072


FAMILY = Mistral
