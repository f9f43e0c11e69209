"""Small random checkpoints of every supported family, written without transformers so that it is quick.

A family needs no entry here. tiny_options/<family>.json may give it a "config", which is laid over the usual
sizes, and "optional": patterns for the names of tensors that it uses only if a checkpoint has them.
"""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.models.registry import FAMILIES, build, read_family

FAMILY_NAMES = [family.model_types[0] for family in FAMILIES]
END_ID = 0
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_CORPUS = (
    'the quick brown fox jumps over a lazy dog, then {"name": "yes", "answer": 1234} or no; true and false.'
)
# No size is a whole number of panels or vectors where it need not be.
VOCABULARY = 301
_LLAMA = {
    "hidden_size": 80,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# The families of the first release.
CONFIGS = {
    "llama": _LLAMA | {"hidden_size": 96, "tie_word_embeddings": True, "rope_scaling": _LLAMA3_ROPE},
    "mistral": _LLAMA | {"sliding_window": 5},
    "qwen2": _LLAMA | {"use_sliding_window": True, "sliding_window": 140, "max_window_layers": 1},
    "qwen3": _LLAMA | {"head_dim": 48},
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 512},
}
_USUAL = {key: value for key, value in _LLAMA.items() if key != "rope_theta"} | {
    "hidden_size": 96,
    "num_hidden_layers": 4,
    "pad_token_id": None,
    "sliding_window": 40,
    "num_experts": 5,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 80,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
}
_BIASES = {"attention_bias": r"self_attn\.[qkvo]_proj\.bias$", "mlp_bias": r"mlp\.\w+_proj\.bias$"}
# Values are drawn in this order, whatever that of the graph, so that a seed keeps its model.
_ORDER = (
    *("embed_tokens", "model.norm", "lm_head", "input_layernorm", "post_attention_layernorm", "q_proj"),
    *("k_proj", "v_proj", "q_norm", "k_norm", "o_proj", "down_proj", "gate_proj", "up_proj"),
    *("wte", "wpe", "ln_f", "ln_1", "ln_2", "c_attn", "attn.c_proj", "c_fc", "mlp.c_proj"),
)


def tiny_config(family, **overrides):
    common = {"model_type": family, "vocab_size": VOCABULARY, "eos_token_id": END_ID, "bos_token_id": 1}
    return common | CONFIGS.get(family, _USUAL) | _options(family).get("config", {}) | overrides


def write_tiny_model(
    folder, family="llama", *, seed=0, dtype=torch.bfloat16, shards=1, optional=None, **overrides
):
    """`overrides` go into config.json, and decide the shapes. `optional` replaces the family's patterns."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = tiny_config(family, **overrides)
    (folder / "config.json").write_text(json.dumps(config))
    generator = torch.Generator().manual_seed(seed)
    optional = _options(family).get("optional", []) if optional is None else optional
    wanted = _Wanted([*optional, *(pattern for key, pattern in _BIASES.items() if config.get(key))])
    build(read_family(config), wanted)
    tensors = {
        name: _random_bytes(name, wanted.taken[name], generator)
        if name in wanted.bytes
        else _random(name, wanted.taken[name], generator).to(dtype)
        for name in sorted(wanted.taken, key=_drawing_order)
    }
    files = ["model.safetensors"] if shards == 1 else [f"model-{n}.safetensors" for n in range(shards)]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file(
            {name: tensors[name] for name in tensors if places[name] == file}, folder / file, {"format": "pt"}
        )
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": places})
        )
    _write_tokenizer(folder)
    return folder


class _Wanted(Tensors):
    """Has the optional tensors that match a pattern, and notes which tensors must be bytes."""

    def __init__(self, optional):
        super().__init__()
        self._optional, self.bytes = optional, set()

    def __contains__(self, name):
        return any(re.search(pattern, self._prefix + name) for pattern in self._optional)

    def take(self, name, *shape, **options):
        if options.get("dtypes") == (torch.uint8,):
            self.bytes.add(self._prefix + name)
        return super().take(name, *shape, **options)


def _options(family):
    path = Path(__file__).with_name("tiny_options") / f"{family}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _drawing_order(name):
    layer = re.search(r"\.(\d+)\.", name)
    place = next((place for place, part in enumerate(_ORDER) if f"{part}." in name), len(_ORDER))
    return int(layer[1]) if layer else -1, place, name.endswith("bias"), name


def _random_bytes(name, shape, generator):
    low, high = (120, 124) if name.endswith("scales") else (0, 256)
    return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8)


def _random(name, shape, generator):
    values = torch.randn(shape, generator=generator)
    if len(shape) > 1:
        return values.mul_(1.5 / shape[-1] ** 0.5)
    if name.endswith("A_log"):  # some heads remember for long
        return values * 1.5 - 3
    return values * 0.1 + name.endswith(("weight", "scale", "scalar"))


def _write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
