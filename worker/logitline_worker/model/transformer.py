"""The forward pass, as two programs over the kernel interface.

`extend` fills the cache for new positions, and stops short of the last layer's attention: what comes
after it matters only to logits. `read` finishes the pass for any cached positions, so sampled tokens,
fresh prompts and cached prompts all get their logits from the same code.
"""

from collections.abc import Sequence

from torch import Tensor

from logitline_worker.kernels.interface import Attention, Backend, Cache, Program, Span
from logitline_worker.model.config import Architecture
from logitline_worker.model.rope import rotary_table
from logitline_worker.model.weights import Layer, ModelWeights


class Transformer:
    def __init__(
        self, architecture: Architecture, weights: ModelWeights, backend: Backend, cache: Cache, rows: int
    ) -> None:
        self.read_rows = backend.logit_rows(architecture.vocabulary)
        rows = max(rows, self.read_rows)
        queries = architecture.heads * architecture.head_size
        self._residual = backend.buffer(rows, architecture.hidden_size, precise=True)
        self._normed = backend.buffer(rows, architecture.hidden_size)
        self._qkv = backend.buffer(rows, queries + 2 * architecture.kv_heads * architecture.head_size)
        self._attended = backend.buffer(rows, queries)
        self._wide = backend.buffer(rows, architecture.intermediate_size)
        # The second half is for what custom processors make of the first.
        self._logits = backend.buffer(2 * self.read_rows, architecture.vocabulary, precise=True)

        rotary = None
        if architecture.rope:
            rotary = backend.constant(
                rotary_table(architecture.rope, architecture.head_size, architecture.context)
            )
        *inner, last = [
            (layer, Attention(number, architecture.windows[number], rotary, layer.query_norm, layer.key_norm))
            for number, layer in enumerate(weights.layers)
        ]

        self._extend = program = backend.program(cache, rows)
        program.embed(weights.embedding, self._residual)
        if weights.positions is not None:
            program.add_positions(weights.positions, self._residual)
        for layer, attention in inner:
            self._project(program, layer, attention)
            self._mix(program, layer, attention)
        self._project(program, *last)
        program.stash(self._residual, self._qkv)

        self._read = program = backend.program(cache, self.read_rows)
        program.unstash(self._residual, self._qkv)
        self._mix(program, *last)
        program.norm(self._residual, weights.final_norm, self._normed)
        program.matmul(self._normed, weights.head, self._logits)

    def extend(self, spans: Sequence[Span]) -> None:
        self._extend.run(spans)

    def read(self, spans: Sequence[Span]) -> Tensor:
        """Logits for up to `read_rows` positions, at the top of a buffer that the next call reuses."""
        self._read.run(spans)
        return self._logits

    def _project(self, program: Program, layer: Layer, attention: Attention) -> None:
        program.norm(self._residual, layer.attention_norm, self._normed)
        program.matmul(self._normed, layer.qkv, self._qkv)
        program.store_kv(self._qkv, attention)

    def _mix(self, program: Program, layer: Layer, attention: Attention) -> None:
        program.attend(self._qkv, attention, self._attended)
        program.matmul(self._attended, layer.output, self._residual, add=True)
        program.norm(self._residual, layer.mlp_norm, self._normed)
        program.matmul(self._normed, layer.up, self._wide)
        program.matmul(self._wide, layer.down, self._residual, add=True)
