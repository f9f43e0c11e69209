"""A GGUF file's tensors under transformers' names, and in its order of rows."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

import gguf
import torch

from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.gguf.container import Container
from logitline_worker.checkpoint.tensors import FLOATS, Tensors
from logitline_worker.graph.quantized import Quantized
from logitline_worker.graph.weight import Weight, joined

_ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
# By their endings, the tensors of a layer that the library's maps do not name.
_RENAMED = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "block_sparse_moe.input_linear.weight": "ffn_gate_up_exps.weight",
    "shared_mlp.input_linear.weight": "ffn_gate_up.weight",
    "shared_mlp.output_linear.weight": "ffn_down.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "sinks": "attn_sinks.weight",
    "dt_bias": "ssm_dt.bias",
}
# A file may have these as rows of another: its first, or so many times their own number before its end.
_FUSED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", 2),
    "attn_v": ("attn_qkv", 1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", 1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", 1),
}


class GgufTensors(Tensors):
    is_gguf = True

    def __init__(
        self, source: str, container: Container, restored: Callable[[str, Weight], Weight], idle: set[str]
    ) -> None:
        """`idle` are the file's tensors that need not be taken."""
        super().__init__(source)
        self._container, self._entries = container, container.entries
        self._restored, self._idle = restored, idle
        self._names = gguf.get_tensor_name_map(_ARCHITECTURES[container.header.architecture], 1)
        self._rows_left: dict[str, int] = {}  # of each of the file's tensors of which any were taken

    def __contains__(self, name: str) -> bool:
        own = self._own_name(self._prefix + name)
        return any(each in self._entries for each in (own, _halves(own)[0], _fused(own)[0]))

    @property
    def untaken(self) -> list[str]:
        return [name for name in self._entries if self._rows_left.get(name, name not in self._idle)]

    def take(self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = FLOATS) -> Weight:
        name = self._prefix + name
        self.taken[name] = shape
        return self._restored(name, self._weight(self._own_name(name), shape))

    def _digest(self, names: Iterable[str]) -> str:
        """Covers the file's own tensors that were taken, however they are ordered and split."""
        return self._container.digest(sorted(self._rows_left))

    def _own_name(self, name: str) -> str:
        if (layer := re.search(r"\.(\d+)\.", name)) is None:
            own = self._names.get_name(name, (".weight", ".bias"))
            return own or re.sub(r"^lm_head\.", "output.", name)
        ending = next((own for usual, own in _RENAMED.items() if name.endswith(f".{usual}")), None)
        in_first = self._names.get_name(name.replace(layer[0], ".0.", 1), (".weight", ".bias"))
        return f"blk.{layer[1]}.{ending}" if ending else (in_first or name).replace(".0.", layer[0], 1)

    def _weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        if entry := self._entries.get(name):
            # The converter drops dimensions of 1.
            if [size for size in entry.shape if size != 1] != [size for size in shape if size != 1]:
                raise self._misshapen(name, shape)
            self._rows_left[name] = 0
            return self._container.weight(name, shape)
        if (halves := _halves(name))[0] in self._entries:
            outputs = int("_exps" in name)
            half = tuple(size // 2 if place == outputs else size for place, size in enumerate(shape))
            gates, ups = (self._weight(each, half) for each in halves)
            return _for_each_expert(gates, ups, shape) if outputs else joined([gates, ups])
        whole, from_end = _fused(name)
        if (entry := self._entries.get(whole)) is None:
            raise LoadError(f"{self.source} has no tensor {name}")
        left = self._rows_left[whole] = self._rows_left.get(whole, entry.shape[0]) - shape[0]
        if entry.shape[1:] != shape[1:] or left < 0 or from_end * shape[0] > entry.shape[0]:
            raise self._misshapen(whole, shape)
        return self._container.weight(whole, shape, from_end and entry.shape[0] - from_end * shape[0])

    def _misshapen(self, name: str, shape: tuple[int, ...]) -> LoadError:
        found = list(self._entries[name].shape)
        return LoadError(f"{self.source} has {name} as {found}; its metadata needs {list(shape)}")


def _halves(name: str) -> tuple[str, str]:
    return name.replace("_gate_up", "_gate"), name.replace("_gate_up", "_up")


def _fused(name: str) -> tuple[str, int]:
    own = name.split(".")[-2]
    whole, from_end = _FUSED.get(own, (own, 0))
    return name.replace(own, whole), from_end


def _for_each_expert(gates: Weight, ups: Weight, shape: tuple[int, ...]) -> Weight:
    if (gates.kind, gates.bits, gates.is_bfloat16) != (ups.kind, ups.bits, ups.is_bfloat16):
        return Weight(shape, 32, lambda: torch.cat([gates.read().float(), ups.read().float()], 1))

    def stored() -> torch.Tensor | Quantized:
        if not gates.is_quantized:
            return torch.cat([gates.read(), ups.read()], 1)
        return Quantized(gates.kind, torch.cat([half.quantized()[0].data for half in (gates, ups)], 1))

    return replace(gates, shape=shape, stored=stored)
