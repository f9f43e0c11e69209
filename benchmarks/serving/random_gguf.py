"""Write random weights of Qwen3-8B's shape as a Q4_K_M file, with SmolLM2's tokenizer.

python -m benchmarks.serving.random_gguf FILE.gguf [--layers 36]
"""

import math
from pathlib import Path

import gguf
import numpy as np
import typer
from huggingface_hub import hf_hub_download

from logitline.config import DEFAULT_MODEL
from tests.support.gguf_files import Type, random_blocks, start_writer, tokenizer_keys

VOCABULARY, HIDDEN, WIDE, HEADS, KV_HEADS, HEAD_SIZE = 151936, 4096, 12288, 32, 8, 128
KEYS = {
    "context_length": 40960,
    "embedding_length": HIDDEN,
    "feed_forward_length": WIDE,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD_SIZE,
    "attention.value_length": HEAD_SIZE,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e6,
}


def tensors(layers):
    """The name, type and shape of each."""
    yield "token_embd", "Q4_K", (VOCABULARY, HIDDEN)
    yield "output", "Q6_K", (VOCABULARY, HIDDEN)
    yield "output_norm", "F32", (HIDDEN,)
    for layer in range(layers):
        # Q4_K_M spends more bits on the first and last eighth of the layers, and on every third between.
        is_finer = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        finer = "Q6_K" if is_finer else "Q4_K"
        own = {
            "attn_q": ("Q4_K", (HEADS * HEAD_SIZE, HIDDEN)),
            "attn_k": ("Q4_K", (KV_HEADS * HEAD_SIZE, HIDDEN)),
            "attn_v": (finer, (KV_HEADS * HEAD_SIZE, HIDDEN)),
            "attn_output": ("Q4_K", (HIDDEN, HEADS * HEAD_SIZE)),
            "ffn_down": (finer, (HIDDEN, WIDE)),
            **dict.fromkeys(("ffn_gate", "ffn_up"), ("Q4_K", (WIDE, HIDDEN))),
            **dict.fromkeys(("attn_norm", "ffn_norm"), ("F32", (HIDDEN,))),
            **dict.fromkeys(("attn_q_norm", "attn_k_norm"), ("F32", (HEAD_SIZE,))),
        }
        yield from ((f"blk.{layer}.{name}", *own[name]) for name in own)


def main(file: Path, layers: int = 36):
    words = tokenizer_keys(
        Path(hf_hub_download(DEFAULT_MODEL, "tokenizer.json")).parent, VOCABULARY, "smollm"
    )
    keys = {f"qwen3.{key}": value for key, value in (KEYS | {"block_count": layers}).items()}
    writer = start_writer(file, {"general.architecture": "qwen3"} | keys | words)
    for name, kind, shape in tensors(layers):
        inputs, size = gguf.GGML_QUANT_SIZES[Type[kind]]
        writer.add_tensor_info(
            f"{name}.weight", shape, np.float32, math.prod(shape) // inputs * size, Type[kind]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    generator = np.random.default_rng(0)
    for _, kind, shape in tensors(layers):
        writer.write_tensor_data(
            np.ones(shape, np.float32) if kind == "F32" else random_blocks(kind, shape, generator)
        )
    writer.close()


if __name__ == "__main__":
    typer.run(main)
