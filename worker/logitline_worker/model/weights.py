"""Map each family's tensors onto the same layers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from logitline_protocol.engine import LoadError
from logitline_worker.kernels.interface import Backend, Matrix, Norm
from logitline_worker.model.checkpoint import Checkpoint

# Buffers that some checkpoints store though they are not weights.
_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
_WITHIN_THE_MODEL = re.compile(r"(model\.|transformer\.)?(layers|embed_tokens|norm|h|wte|wpe|ln_f|lm_head)\.")


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    query_norm: Norm | None
    key_norm: Norm | None
    output: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix


@dataclass(frozen=True)
class ModelWeights:
    embedding: Matrix
    positions: Matrix | None
    layers: list[Layer]
    final_norm: Norm
    head: Matrix


def load_weights(checkpoint: Checkpoint, backend: Backend, layer_numbers: Iterable[int]) -> ModelWeights:
    """`layer_numbers` counts the layers from 0, and may show progress as it does."""
    architecture, reader = checkpoint.architecture, _Reader(checkpoint, backend)
    hidden, positions = architecture.hidden_size, None
    if architecture.family == "gpt2":
        root = "transformer." if "transformer.wpe.weight" in checkpoint else ""
        embedding, head = reader.embedding_and_head(f"{root}wte")
        positions = reader.linear(hidden, {f"{root}wpe": architecture.context})
        layers = [reader.gpt2_layer(f"{root}h.{number}") for number in layer_numbers]
        final_norm = reader.norm(f"{root}ln_f", hidden)
    else:
        embedding, head = reader.embedding_and_head("model.embed_tokens")
        layers = [reader.llama_layer(f"model.layers.{number}") for number in layer_numbers]
        final_norm = reader.norm("model.norm", hidden)
    # Beside the model, as a value head is, a tensor changes no logit. Within it, it was meant to.
    unread = (name for name in checkpoint.close() if not name.endswith(_BUFFERS))
    if unused := next(filter(_WITHIN_THE_MODEL.match, unread), None):
        raise LoadError(f"{checkpoint.name} has a tensor that its architecture does not use: {unused}")
    return ModelWeights(embedding, positions, layers, final_norm, head)


class _Reader:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self._checkpoint, self._backend = checkpoint, backend
        self._architecture = checkpoint.architecture

    def embedding_and_head(self, name: str) -> tuple[Matrix, Matrix]:
        checkpoint, sizes = self._checkpoint, self._architecture
        # Of two tied tensors, a checkpoint may keep either.
        if sizes.tied and f"{name}.weight" not in checkpoint and "lm_head.weight" in checkpoint:
            name = "lm_head"
        table = checkpoint.take(f"{name}.weight", sizes.vocabulary, sizes.hidden_size)
        embedding = self._backend.matrix(table)
        if not sizes.tied:
            return embedding, self.linear(sizes.hidden_size, {"lm_head": sizes.vocabulary})
        if "lm_head.weight" in checkpoint:
            # As in transformers, a head that was trained apart from the embedding wins over the config.
            head = checkpoint.take("lm_head.weight", *table.shape)
            if not head.equal(table):
                return embedding, self._backend.matrix(head)
        return embedding, embedding

    def llama_layer(self, layer: str) -> Layer:
        sizes = self._architecture
        hidden, wide, head = sizes.hidden_size, sizes.intermediate_size, sizes.head_size
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        heads = {"q": sizes.heads, "k": sizes.kv_heads, "v": sizes.kv_heads}
        normed = sizes.family == "qwen3"
        return Layer(
            attention_norm=self.norm(f"{layer}.input_layernorm", hidden),
            qkv=self.linear(
                hidden, {f"{attention}.{part}_proj": count * head for part, count in heads.items()}
            ),
            query_norm=self.norm(f"{attention}.q_norm", head) if normed else None,
            key_norm=self.norm(f"{attention}.k_norm", head) if normed else None,
            output=self.linear(sizes.heads * head, {f"{attention}.o_proj": hidden}),
            mlp_norm=self.norm(f"{layer}.post_attention_layernorm", hidden),
            up=self.linear(hidden, {f"{mlp}.gate_proj": wide, f"{mlp}.up_proj": wide}, activated=True),
            down=self.linear(wide, {f"{mlp}.down_proj": hidden}),
        )

    def gpt2_layer(self, layer: str) -> Layer:
        hidden, wide = self._architecture.hidden_size, self._architecture.intermediate_size
        return Layer(
            attention_norm=self.norm(f"{layer}.ln_1", hidden),
            qkv=self.linear(hidden, {f"{layer}.attn.c_attn": 3 * hidden}, transposed=True),
            query_norm=None,
            key_norm=None,
            output=self.linear(hidden, {f"{layer}.attn.c_proj": hidden}, transposed=True),
            mlp_norm=self.norm(f"{layer}.ln_2", hidden),
            up=self.linear(hidden, {f"{layer}.mlp.c_fc": wide}, transposed=True, activated=True),
            down=self.linear(wide, {f"{layer}.mlp.c_proj": hidden}, transposed=True),
        )

    def norm(self, name: str, width: int) -> Norm:
        def constant(part: str) -> torch.Tensor:
            return self._backend.constant(self._checkpoint.take(f"{name}.{part}", width))

        centred = self._architecture.family == "gpt2"
        return Norm(constant("weight"), constant("bias") if centred else None, self._architecture.epsilon)

    def linear(
        self, inputs: int, parts: dict[str, int], *, transposed: bool = False, activated: bool = False
    ) -> Matrix:
        """One matrix from `parts`, stacked, each with its outputs. Two activated parts are a gate."""
        take = self._checkpoint.take
        weights = [
            take(f"{name}.weight", inputs, outputs).T
            if transposed
            else take(f"{name}.weight", outputs, inputs)
            for name, outputs in parts.items()
        ]
        biased = any(f"{name}.bias" in self._checkpoint for name in parts)
        return self._backend.matrix(
            torch.cat(weights) if len(weights) > 1 else weights[0],
            torch.cat([take(f"{name}.bias", outputs) for name, outputs in parts.items()]) if biased else None,
            activation=self._architecture.activation if activated else None,
            gated=activated and len(parts) == 2,
        )
