"""The tiny checkpoints that the pins were recorded on. What this writes must never change.

Weights are integer hashes and the tokenizer is spelled out, so no library's generator or trainer has a say.
"""

import json
import math
import zlib
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END_ID = 0
VOCABULARY = 301
WEIGHT_TYPES = ("BF16", "F16", "F32")

_LLAMA = {
    "model_type": "llama",
    "hidden_size": 80,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
}
_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GPT2 = {"model_type": "gpt2", "n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 512}
CONFIGS = {
    "llama-llama3-tied": _LLAMA | {"tie_word_embeddings": True, "rope_scaling": _LLAMA3_ROPE},
    "llama-linear-biased": _LLAMA
    | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama-tied-twice": _LLAMA
    | {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 500000}},
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 5},
    "qwen2": _LLAMA
    | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 130, "max_window_layers": 1},
    # As in Qwen's own checkpoints, the model has more ids than its tokenizer.
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 48, "rope_theta": 1e6, "vocab_size": 320},
    "gpt2": _GPT2,
    "gpt2-untied": _GPT2 | {"tie_word_embeddings": False, "n_inner": 80},
}

_MERGES = (
    "t h,th e,Ġ t,Ġ a,i n,e r,o n,r e,a n,e s,o r,e n,a t,i s,i t,o u,Ġ s,Ġ w,Ġ c,Ġ b,Ġ o,Ġ f,a l,a r,in g,"
    'Ġ the,y es,n o,Y es,N o,t r,u e,tr ue,s e,m e,n a,na me,{ "," :," },1 2,0 0,Ã ©'
)
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ opening }}{% endif %}"
)


def write_checkpoint(folder, name="llama-llama3-tied", weight_type="BF16"):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"vocab_size": VOCABULARY, "eos_token_id": END_ID, "bos_token_id": 1} | CONFIGS[name]
    (folder / "config.json").write_text(json.dumps(config))
    shapes = _gpt2_shapes(config) if config["model_type"] == "gpt2" else _llama_shapes(config)
    tensors = {tensor: _values(tensor, shape) for tensor, shape in shapes.items()}
    if name == "llama-tied-twice":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    _write_safetensors(folder / "model.safetensors", tensors, weight_type)
    _write_tokenizer(folder)
    return folder


def hashes(name, count):
    """So many 64-bit integers that depend only on the name."""
    mixed = np.arange(count, dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()) << 32)
    for _ in range(3):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return mixed


def _values(name, shape):
    # The sum of a hash's four quarters is bell-shaped, and scaling by a power of two is exact.
    quarters = hashes(name, math.prod(shape)).astype("<u8").view("<u2").reshape(*shape, 4)
    values = (quarters.sum(axis=-1, dtype=np.int64) - 2**17) / 2**18
    return (values + (len(shape) == 1 and name.endswith("weight"))).astype("<f4")


def _write_safetensors(path, tensors, weight_type):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        stored = {"F32": values, "F16": values.astype("<f2"), "BF16": values.view("<u2")[..., 1::2]}
        start, data = len(data), data + stored[weight_type].tobytes()
        header[name] = {"dtype": weight_type, "shape": values.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _llama_shapes(config):
    hidden, wide, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    inputs = {"self_attn.q": (queries, hidden), "self_attn.k": (keys, hidden), "self_attn.v": (keys, hidden)}
    matrices = inputs | {"self_attn.o": (hidden, queries), "mlp.down": (hidden, wide)}
    matrices |= {"mlp.gate": (wide, hidden), "mlp.up": (wide, hidden)}
    biased = matrices if config.get("mlp_bias") else inputs if config["model_type"] == "qwen2" else {}
    layer = {f"{name}_proj.weight": shape for name, shape in matrices.items()}
    layer |= {f"{name}_proj.bias": shape[:1] for name, shape in biased.items()}
    layer |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    numbers = range(config["num_hidden_layers"])
    return shapes | {f"model.layers.{n}.{name}": shape for n in numbers for name, shape in layer.items()}


def _gpt2_shapes(config):
    hidden = config["n_embd"]
    wide = config.get("n_inner", 4 * hidden)
    layer = {"ln_1": (hidden,), "attn.c_attn": (hidden, 3 * hidden), "attn.c_proj": (hidden, hidden)}
    layer |= {"ln_2": (hidden,), "mlp.c_fc": (hidden, wide), "mlp.c_proj": (wide, hidden)}
    biased = {f"h.{n}.{name}": shape for n in range(config["n_layer"]) for name, shape in layer.items()}
    shapes = {"wte.weight": (config["vocab_size"], hidden), "wpe.weight": (config["n_positions"], hidden)}
    for name, shape in (biased | {"ln_f": (hidden,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    shapes = {f"transformer.{name}": shape for name, shape in shapes.items()}
    if not config.get("tie_word_embeddings", True):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes


def _write_tokenizer(folder):
    specials = ["<|end|>", "<|start|>"]
    merges = [tuple(pair.split()) for pair in _MERGES.split(",")]
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    assert len(set(pieces)) == VOCABULARY
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": specials[END_ID]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": _CHAT_TEMPLATE}))
