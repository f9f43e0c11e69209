"""The keys of a GGUF file that decide the maths, and what most architectures mean by them."""

import math
from typing import Annotated, Any

from msgspec import Meta

from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.gguf.container import Container

Config = dict[str, Any]  # as in config.json
Count = Annotated[int, Meta(gt=0, lt=2**31)]
Size = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[float, Meta(gt=0, lt=1e38)]

# A key that no architecture has read is refused, unless it changes nothing in text, or has this value.
_HARMLESS = ("vocab_size", "rope.dimension_sections", "rope.scaling.finetuned", "deepstack_mapping")
_NEUTRAL: dict[str, object] = {
    "attention.causal": True,
    "expert_gating_func": 1,  # softmax
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_ROTATED_WEIGHTS = "prism."
_YARN = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attention_factor": "attn_factor"}
_NEVER_TURNS = 1e29  # the converter's way to write a divisor that is infinite


class Metadata:
    """Keys are given without the architecture in front."""

    def __init__(self, container: Container) -> None:
        self._container, self._header = container, container.header
        self._prefix, self._read = f"{self._header.architecture}.", set(_HARMLESS)
        self.tensors_read: set[str] = set()
        # The last layers may only predict further tokens.
        self.all_layers: int = self.get("block_count", Annotated[int, Meta(gt=0, le=10_000)])
        self.layers: int = self.all_layers - self.get("nextn_predict_layers", Size, 0)

    def get(self, key: str, shape: Any = Count, default: Any = ...) -> Any:
        self._read.add(key)
        return self._header.get(self._prefix + key, shape, default)

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def by_layer(self, key: str, shape: Any = Count, default: Any = ...) -> list[Any]:
        """It may be given once for all."""
        found = self.get(key, shape | list[shape], default)
        if isinstance(found, list) and len(found) != self.all_layers:
            raise self.refusal(key, "does not have one value for each layer")
        return found[: self.layers] if isinstance(found, list) else [found] * self.layers

    def in_all_layers(self, key: str, default: Any = ...) -> Any:
        if len(values := set(self.by_layer(key, Count, default))) != 1:
            raise self.refusal(key, "differs by layer, and that is not implemented")
        return values.pop()

    def shape(self, tensor: str) -> tuple[int, ...]:
        """Empty if there is no such tensor."""
        return entry.shape if (entry := self._container.entries.get(tensor)) else ()

    def refusal(self, key: str, problem: str) -> LoadError:
        return LoadError(f"{self._header.path} has a {self._prefix}{key} that {problem}")

    def refuse_the_rest(self) -> None:
        for key, value in self._header.metadata.items():
            own = key.removeprefix(self._prefix)
            unread = own != key and own not in self._read and value != _NEUTRAL.get(own, 0)
            if unread or key.startswith(_ROTATED_WEIGHTS):
                raise LoadError(f"{self._header.path} sets {key} to {value!a:.100}, which is not implemented")

    # What most architectures have.

    def sizes(self) -> Config:
        return {
            "num_hidden_layers": self.layers,
            "max_position_embeddings": self.get("context_length"),
            "hidden_size": self.get("embedding_length"),
            "num_attention_heads": self.in_all_layers("attention.head_count"),
            "tie_word_embeddings": not self.shape("output.weight"),
        }

    def decoder(self, model_type: str) -> Config:
        config = self.sizes() | {"model_type": model_type, "head_dim": self.head_size()}
        if width := self.in_all_layers("feed_forward_length", None):
            config["intermediate_size"] = width
        return config | {
            "num_key_value_heads": self.in_all_layers(
                "attention.head_count_kv", config["num_attention_heads"]
            ),
            "rms_norm_eps": self.get("attention.layer_norm_rms_epsilon", Positive),
            "rope_parameters": self.rope(),
        }

    def head_size(self, suffix: str = "") -> int:
        usual = self.get("embedding_length") // self.in_all_layers("attention.head_count")
        size: int = self.get(f"attention.key_length{suffix}", Count, max(usual, 1))
        if self.get(key := f"attention.value_length{suffix}", Count, size) != size:
            raise self.refusal(key, "is not that of the keys, and that is not implemented")
        return size

    def experts(self) -> Config:
        return {
            "num_local_experts": self.get("expert_count"),
            "num_experts_per_tok": self.get("expert_used_count"),
        }

    def windows(self, period: int, default: int = 0) -> Config:
        """Unless the file lists the layers that slide, all do but the last of each period."""
        window, key = self.get("attention.sliding_window", Size, default), "attention.sliding_window_pattern"
        if isinstance(given := self.get(key, Count | list[bool], period), list):
            slides = self.by_layer(key, bool)
        else:
            slides = [(layer + 1) % given != 0 for layer in range(self.layers)]
        types = ["sliding_attention" if window and each else "full_attention" for each in slides]
        return {"sliding_window": window, "layer_types": types}

    def rope(self) -> Config:
        rope = self._unscaled_rope("", 1e4)
        factor = self.get("rope.scaling.factor", float, 0) or self.get("rope.scale_linear", float, 0) or 1
        original = self.get("rope.scaling.original_context_length", Count, self.get("context_length"))
        kind = self.get("rope.scaling.type", str, "linear")
        if short := self._values("rope_factors_short.weight"):
            rope |= {"short_factor": short, "long_factor": self._values("rope_factors_long.weight")}
            rope["attention_factor"] = self.get("rope.scaling.attn_factor", Positive, 1.0)
            return rope | {"rope_type": "longrope", "original_max_position_embeddings": original}
        if divisors := self._values("rope_freqs.weight"):
            rope["divisors"] = [each if each < _NEVER_TURNS else math.inf for each in divisors]
        if kind == "yarn":
            rope |= {
                name: self.get(f"rope.scaling.yarn_{key}", Positive, None) for name, key in _YARN.items()
            }
            rope["truncate"] = self.get("rope.scaling.yarn_truncate", bool, None)
            return rope | {
                "rope_type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": original,
            }
        if kind not in ("none", "linear"):
            raise self.refusal("rope.scaling.type", f"is not implemented, {kind!a:.100}")
        return rope | {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else rope

    def ropes_by_type(self, sliding_base: float) -> Config:
        ropes = {
            "full_attention": self.rope(),
            "sliding_attention": self._unscaled_rope("_swa", sliding_base),
        }
        return {"rope_parameters": ropes}

    def _unscaled_rope(self, suffix: str, base: float) -> Config:
        size = self.head_size(suffix if self.get(f"attention.key_length{suffix}", Count, None) else "")
        turned = self.get(f"rope.dimension_count{suffix}", Count, size)
        # The family rounds its product with the size down.
        share = turned / size if int(turned / size * size) == turned else math.nextafter(turned / size, 1)
        return {
            "rope_theta": self.get(f"rope.freq_base{suffix}", Positive, base),
            "partial_rotary_factor": share,
        }

    def _values(self, tensor: str) -> list[float]:
        if not (shape := self.shape(tensor)):
            return []
        self.tensors_read.add(tensor)
        return self._container.weight(tensor, shape).read().flatten().tolist()
