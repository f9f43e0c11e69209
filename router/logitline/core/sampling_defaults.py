"""The values of the sampling fields that a request leaves out."""

from typing import Annotated

from msgspec import Meta, Struct

from logitline.errors import StartupError
from logitline_protocol.engine import LoadError
from logitline_protocol.files import Files, converted

Temperature = Annotated[float, Meta(ge=0, le=1e6)]
TopK = Annotated[int, Meta(ge=-1, lt=2**31)]
Share = Annotated[float, Meta(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Meta(ge=1e-3, le=1e3)]

_FILE = "generation_config.json"


class SamplingDefaults(Struct, frozen=True):
    temperature: Temperature = 1.0
    top_k: TopK = 0
    top_p: Share = 1.0
    min_p: Share = 0.0
    repetition_penalty: RepetitionPenalty = 1.0


NEUTRAL = SamplingDefaults()


def read_sampling_defaults(model: str, revision: str | None) -> SamplingDefaults:
    """The checkpoint's own. Like vLLM and SGLang, this pays no heed to `do_sample`."""
    try:
        saved = Files(model, revision).json(_FILE, dict[str, object]) or {}
        given = {key: value for key, value in saved.items() if value is not None}
        return converted(given, SamplingDefaults, _FILE)
    except LoadError as error:
        raise StartupError(f'`sampling_defaults` cannot be "model": {error}') from None
