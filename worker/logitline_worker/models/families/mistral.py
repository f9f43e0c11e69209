"""Mistral: Llama with a sliding window."""

from typing import ClassVar

from logitline_worker.models.decoder import Sliding
from logitline_worker.models.options import Count


class Mistral(Sliding, kw_only=True):
    # transformers renames one that has layer_types.
    model_types: ClassVar[tuple[str, ...]] = ("mistral", "ministral")
    architecture = "MistralForCausalLM"

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072


FAMILY = Mistral
