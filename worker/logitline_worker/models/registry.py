"""Finds the family of a config.json, and builds its graph."""

import pkgutil
import re
from functools import partial
from importlib import import_module
from typing import Any

import msgspec

from logitline_protocol.engine import LoadError
from logitline_protocol.files import converted
from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.values import Graph, Origin
from logitline_worker.models import families
from logitline_worker.models.decoder import Decoder
from logitline_worker.models.fingerprint import fingerprint
from logitline_worker.models.options import refuse_options
from logitline_worker.progress import report

FAMILIES: list[type[Decoder]] = [
    import_module(f"{families.__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(families.__path__)
]
_BY_TYPE = {name: family for family in FAMILIES for name in family.model_types}
_TIED = "tie_word_embeddings"
# Beside the model, as a value head is, a tensor changes no logit. Within it, it was meant to.
_WITHIN_THE_MODEL = re.compile(
    r"(model\.|transformer\.|gpt_neox\.)?(layers|embed_tokens|norm|h|wte|wpe|ln_f|lm_head"
    r"|embed_in|embed_out|final_layer_norm|embed_tokens_per_layer|per_layer_\w+)\."
)


def read_family(config: dict[str, Any], context: int | None = None) -> Decoder:
    """`context` is the one asked for. Raises LoadError, naming what cannot be served."""
    kind = str(config.get("model_type"))
    family = _BY_TYPE.get(kind) or _BY_TYPE.get(f"{kind}_text")
    named = config.get("architectures") or [family.architecture if family else kind]
    if family is None or not _predicts_tokens(named, family, kind, own_code="auto_map" in config):
        raise LoadError(
            f"the architecture {named!a:.200} (model_type {kind!a:.100}) is not supported; "
            f"these are: {', '.join(each.architecture for each in FAMILIES)}"
        )
    try:
        if config.get("text_config") is not None:
            config = _text_config(config, family)
        refuse_options(config, implemented=family.__struct_encode_fields__)
        decoder = msgspec.convert(config, family)
        decoder.check()
        decoder.serve_up_to(context)
        decoder.describe()  # which reads the options that have a form of their own
    except (msgspec.ValidationError, UnicodeError) as error:
        raise LoadError(f"config.json cannot be used: {error}") from None
    if notice := decoder.notice:
        report(notice)
    return decoder


def build(decoder: Decoder, weights: Tensors) -> Graph:
    graph = Graph()
    covered = partial(fingerprint, decoder=decoder, weights=weights)
    graph.origin = Origin(weights.source, weights.revision, decoder.longest or None, covered)
    logits = decoder.build(graph, weights)
    assert logits == graph.nodes[-1].out
    for name in weights.untaken:
        if weights.is_gguf or (_WITHIN_THE_MODEL.match(name) and not re.search(decoder.unused, name)):
            raise LoadError(f"{weights.source} has a tensor that its architecture does not use: {name}")
    return graph


def _text_config(wrapper: dict[str, Any], family: type[Decoder]) -> dict[str, Any]:
    """A multimodal checkpoint serves its text model."""
    text = converted(wrapper["text_config"], dict[str, Any], "the text_config of config.json")
    if (kind := text.get("model_type")) and _BY_TYPE.get(str(kind)) is not family:
        raise LoadError(
            f"a text_config of the model_type {kind!a:.100} is not supported in this architecture"
        )
    # transformers heeds one level or the other, by the class. A head of its own is used even if tied.
    tied = any(level.get(_TIED, family.default(_TIED)) for level in (wrapper, text))
    quantization = wrapper.get("quantization_config") or text.get("quantization_config")
    return text | {_TIED: tied, "quantization_config": quantization}


def _predicts_tokens(classes: object, family: type[Decoder], kind: str, own_code: bool) -> bool:
    """transformers goes by model_type, so the class may be a trainer's wrapper, or the base model."""
    if own_code or not isinstance(classes, list):
        multimodal = family.architecture.replace("CausalLM", "ConditionalGeneration")
        return classes in ([family.architecture], [multimodal])
    pattern = f"CausalLM|LMHead|DoubleHeads|ConditionalGeneration|{kind.replace('_', '_?')}Model$"
    return any(isinstance(name, str) and re.search(pattern, name, re.IGNORECASE) for name in classes)
