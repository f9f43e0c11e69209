"""Small random checkpoints of every supported family, written without transformers so that it is quick."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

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
CONFIGS = {
    "llama": _LLAMA | {"hidden_size": 96, "tie_word_embeddings": True, "rope_scaling": _LLAMA3_ROPE},
    "mistral": _LLAMA | {"sliding_window": 5},
    "qwen2": _LLAMA | {"use_sliding_window": True, "sliding_window": 140, "max_window_layers": 1},
    "qwen3": _LLAMA | {"head_dim": 48},
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 512},
}


def write_tiny_model(folder, family="llama", *, seed=0, dtype=torch.bfloat16, shards=1, **overrides):
    """`overrides` go into config.json, and decide the shapes. Returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    common = {"model_type": family, "vocab_size": VOCABULARY, "eos_token_id": END_ID, "bos_token_id": 1}
    config = common | CONFIGS[family] | overrides
    (folder / "config.json").write_text(json.dumps(config))
    generator = torch.Generator().manual_seed(seed)
    shapes = _gpt2_shapes(config) if family == "gpt2" else _llama_shapes(config)
    tensors = {name: _random(name, shape, generator).to(dtype) for name, shape in shapes.items()}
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


def _random(name, shape, generator):
    values = torch.randn(shape, generator=generator)
    if len(shape) == 2:
        return values.mul_(1.5 / shape[1] ** 0.5)
    return values * 0.1 + name.endswith("weight")


def _llama_shapes(config):
    hidden, wide, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for part, outputs in {"q": queries, "k": keys, "v": keys}.items():
        layer[f"self_attn.{part}_proj.weight"] = (outputs, hidden)
        if config["model_type"] == "qwen2":
            layer[f"self_attn.{part}_proj.bias"] = (outputs,)
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    layer |= {"self_attn.o_proj.weight": (hidden, queries), "mlp.down_proj.weight": (hidden, wide)}
    layer |= {"mlp.gate_proj.weight": (wide, hidden), "mlp.up_proj.weight": (wide, hidden)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    numbers = range(config["num_hidden_layers"])
    return shapes | {f"model.layers.{n}.{name}": shape for n in numbers for name, shape in layer.items()}


def _gpt2_shapes(config):
    hidden = config["n_embd"]
    layer = {
        "ln_1": (hidden,),
        "ln_2": (hidden,),
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
    }
    layer |= {"mlp.c_fc": (hidden, 4 * hidden), "mlp.c_proj": (4 * hidden, hidden)}
    biased = {"ln_f": (hidden,)} | {
        f"h.{n}.{name}": s for n in range(config["n_layer"]) for name, s in layer.items()
    }
    shapes = {"wte.weight": (config["vocab_size"], hidden), "wpe.weight": (config["n_positions"], hidden)}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {f"transformer.{name}": shape for name, shape in shapes.items()}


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
