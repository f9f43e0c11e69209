"""GPT-2: learned positions, layer norms, a plain MLP, and matrices that are saved transposed."""

import re

from msgspec import field

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.adapters import Layer
from logitline_worker.graph.ops import Activate, Activation, Embed, Linear
from logitline_worker.graph.values import Graph, Value, apply
from logitline_worker.models import blocks
from logitline_worker.models.decoder import Decoder
from logitline_worker.models.options import Count, Layers, activation_named


class Gpt2(Decoder, kw_only=True):
    model_types = ("gpt2",)
    architecture = "GPT2LMHeadModel"
    unused = r"\.attn\.(masked_)?bias$"

    vocab_size: Count = 50257
    max_position_embeddings: Count = field(default=1024, name="n_positions")
    hidden_size: Count = field(default=768, name="n_embd")
    num_hidden_layers: Layers = field(default=12, name="n_layer")
    num_attention_heads: Count = field(default=12, name="n_head")
    intermediate_size: Count | None = field(default=None, name="n_inner")  # type: ignore[assignment]
    hidden_act: str = field(default="gelu_new", name="activation_function")
    rms_norm_eps: float = field(default=1e-5, name="layer_norm_epsilon")
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        self.intermediate_size = self.intermediate_size or 4 * self.hidden_size
        self.num_key_value_heads = self.head_dim = None

    @property
    def activation(self) -> Activation:
        return activation_named("activation_function", self.hidden_act)

    def rope(self, layer: int) -> None:
        return None

    def tensor_name(self, saved: str) -> str:
        return re.sub(r"^transformer\.(?=transformer\.|lm_head\.)", "", saved)

    def build(self, graph: Graph, weights: Tensors) -> Value:
        root = "transformer." if "transformer.wpe.weight" in weights else ""
        table, head, head_bias = self.tables(weights, f"{root}wte")
        positions = weights.take(f"{root}wpe.weight", self.context, self.hidden_size)
        x = graph.add(Embed(table)) + graph.add(Embed(positions, "position"))
        for number in range(self.num_hidden_layers):
            x = self.layer(x, weights / f"{root}h.{number}", number)
        return apply(Linear(self.norm(x, weights / f"{root}ln_f"), head, head_bias))

    def layer(self, x: Value, weights: Tensors, number: int) -> Value:
        width = self.hidden_size
        projected = _linear(self.norm(x, weights / "ln_1"), weights / "attn.c_attn", 3 * width)
        queries, keys, values = projected.split(width, width, width)
        x = x + _linear(self.attend(queries, keys, values, weights, number), weights / "attn.c_proj", width)
        wide = _linear(self.norm(x, weights / "ln_2"), weights / "mlp.c_fc", self.intermediate_size or 0)
        return x + _linear(apply(Activate(wide, self.activation)), weights / "mlp.c_proj", width)

    def norm(self, x: Value, weights: Tensors, size: int = 0) -> Value:
        return blocks.layer_norm(x, weights, self.rms_norm_eps)


def _linear(x: Value, weights: Tensors, outputs: int) -> Value:
    if weights.is_gguf:
        weight = weights.take("weight", outputs, x.width)
    else:
        weight = weights.take("weight", x.width, outputs).changed(lambda saved: saved.T)
    layer = Layer(weights.full_name("").removesuffix("."), outputs)
    return apply(Linear(x, weight, weights.optional("bias", outputs), (layer,)))


FAMILY = Gpt2
