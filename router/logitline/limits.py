"""How much one request may ask for. The defaults lie above what evaluation and RL clients send."""

from typing import Annotated

from msgspec import Meta, Struct

Positive = Annotated[int, Meta(ge=1)]


class Limits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_body_bytes: Positive = 32 * 2**20
    max_json_depth: Annotated[int, Meta(ge=8, le=200)] = 64
    max_json_items: Positive = 500_000  # strings, arrays and objects in a body
    max_json_numbers: Positive = 1_000_000  # apart from the token ids of prompts
    max_prompts: Positive = 2048
    max_n: Positive = 256
    max_sequences: Positive = 8192  # prompts times n
    max_stop_strings: Positive = 64
    max_stop_length: Positive = 1024  # characters of one stop string
    max_bad_words: Positive = 256
    max_bad_words_length: Positive = 16_384  # characters of all of them
    max_named_ids: Positive = 1024
    max_logprob_values: Positive = 10_000_000  # chosen, top and named values at all positions of a reply
    max_expert_ids: Positive = 2**27  # routed experts at all positions and layers of a reply
    client_timeout: Annotated[float, Meta(gt=0)] = 60.0  # seconds that a client may stop sending or reading
