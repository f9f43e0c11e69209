"""Tiny GGUF files, converted from the tiny checkpoints as llama.cpp's converter would."""

import json
import math
import random
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from logitline_protocol.files import Files
from logitline_protocol.tokenizer_files import read_tokenizer
from logitline_worker.models.registry import read_family
from tests.support.tiny_model import CHAT_TEMPLATE, END_ID, write_tiny_model

Type = gguf.GGMLQuantizationType
ARCHITECTURE_OF = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), "gemma4"),
    **dict.fromkeys(("granite", "granitemoehybrid"), "granite"),
    **dict.fromkeys(("olmo2", "olmo3"), "olmo2"),
    **{name: name for name in ("qwen2", "qwen3", "gemma2", "phi3", "smollm3", "granitemoe", "gpt2")},
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gpt_neox": "gptneox",
    "gpt_oss": "gpt-oss",
}
# Every row is whole blocks of 32, and the options are those that GGUF can state.
_SIZES = {"intermediate_size": 128, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 32}
_OPTIONS = {
    "qwen2": {"use_sliding_window": False},
    "qwen3_moe": {"mlp_only_layers": []},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": {"query_pre_attn_scalar": 16},
    "gemma4_text": {"hidden_size_per_layer_input": 32},
    "granitemoehybrid": {"shared_intermediate_size": 160},
    "gpt2": {"n_embd": 64, "n_head": 4},
    "gpt_oss": {"swiglu_limit": 7.0},
}
# Of random codes under a scale of 1: their deviation, and the second float16 that centres them.
_SPREADS = {"Q8_0": (74, 0), "Q4_0": (5, 0), "Q5_0": (9, 0), "Q4_1": (5, -7.5), "Q5_1": (9, -15.5)}
_SPREADS |= {"Q4_K": (260, 7.5), "Q5_K": (530, 15.5), "Q6_K": (1370, 0)}
_AWKWARD = (
    *("1", "2024", "3.14159", "\u0663\u00bd", " ", "  ", " " * 27, "\t", "\n", "\r\n\r\n", "\u00a0", "\x00"),
    *(
        "word",
        " camelCase",
        "DON'T",
        "it's",
        "cafe\u0301",
        "naïve",
        "日本語",
        "नमस्ते",
        "🦙",
        "👩\u200d🚀",
        "?!",
        "/",
        "<|",
    ),
)
_BARE = {  # transformers' tensors that are no layer's weight or bias
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "sinks": "attn_sinks.weight",
    "dt_bias": "ssm_dt.bias",
    "down_proj": "ffn_down_exps.weight",
    "down_proj_bias": "ffn_down_exps.bias",
    "moe.output_linear.weight": "ffn_down_exps.weight",
    "mlp.output_linear.weight": "ffn_down.weight",
}


def write_source(folder, family, **options):
    """A checkpoint whose matrices Q8_0 holds exactly, so that its conversion is the same model."""
    sizes = {"hidden_size": 96} | _SIZES | _OPTIONS.get(family, {})
    write_tiny_model(folder, family, dtype=torch.float32, **sizes | options)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.dim() > 1 and tensor.is_floating_point():
            step = 2.0 ** (tensor.abs().max() / 127).log2().ceil()
            tensors[name] = (tensor / step).round() * step
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def convert(folder):
    """The metadata and the float32 tensors of its GGUF file."""
    config = json.loads((folder / "config.json").read_text())
    decoder = read_family(config)
    architecture = ARCHITECTURE_OF[decoder.model_types[0]]
    keys, rope_tensors = _keys(decoder, architecture)
    metadata = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    tensors = dict(_tensors(load_file(folder / "model.safetensors"), decoder, architecture)) | rope_tensors
    tensors = {name: tensor.float().contiguous().numpy() for name, tensor in tensors.items()}
    return {"general.architecture": architecture} | metadata | tokenizer_keys(
        folder, decoder.vocab_size
    ), tensors


def write_gguf(path, metadata, tensors, kind="F32", **options):
    """Matrices get that type, where their rows are whole blocks. A tensor may be a type and bytes."""
    writer = start_writer(path, metadata, **options)
    for name, tensor in tensors.items():
        own, data = tensor if isinstance(tensor, tuple) else _stored(name, tensor, kind)
        writer.add_tensor(name, data, raw_dtype=Type[own])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def start_writer(path, metadata, **options):
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    return writer


def random_blocks(kind, shape, generator):
    """The bytes of a matrix of that type, whose values are about 1 / sqrt(inputs)."""
    inputs, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    count = math.prod(shape) // inputs
    blocks = np.frombuffer(bytearray(generator.bytes(count * size)), np.uint8).reshape(count, size)
    if kind == "MXFP4":
        blocks[:, 0] = 125 - round(math.log2(shape[-1]) / 2)
    else:
        deviation, offset = _SPREADS[kind]
        scales = np.array([1, offset] if offset else [1]) / deviation / math.sqrt(shape[-1])
        blocks.view(np.float16)[:, slice(-1, None) if kind == "Q6_K" else slice(len(scales))] = scales
    return blocks.reshape(*shape[:-1], -1)


def write_tiny_gguf(folder, family="llama", kind="Q8_0", **options):
    return write_gguf(folder / f"tiny-{kind}.gguf", *convert(write_source(folder, family, **options)), kind)


def tokenizer_keys(folder, size=0, pre="gpt-2"):
    whole = json.loads((folder / "tokenizer.json").read_text())
    added = {token["id"]: token for token in whole["added_tokens"]}
    texts = {n: text for text, n in whole["model"]["vocab"].items()} | {n: added[n]["content"] for n in added}
    ids = range(max(size, len(texts)))
    types = {n: 3 if token["special"] else 4 for n, token in added.items()}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [texts.get(n, f"[PAD{n}]") for n in ids],
        "tokenizer.ggml.token_type": [types.get(n, 1 if n in texts else 5) for n in ids],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in whole["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": END_ID,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def assert_same_tokenizer(model, pre, folder):
    """`pre` is the name that llama.cpp gives that model's split."""
    source = Files(model)
    keys = tokenizer_keys(source.find("tokenizer.json").parent, source.config()["vocab_size"], pre)
    del keys["tokenizer.ggml.eos_token_id"]
    converted = Files(str(write_gguf(folder / "words.gguf", {"general.architecture": "llama"} | keys, {})))
    saved = [read_tokenizer(files, files.config()) for files in (source, converted)]
    assert saved[0].digest == saved[1].digest
    original, ours = (Tokenizer.from_buffer(each.json) for each in saved)
    added = [token.content for token in original.get_added_tokens_decoder().values()]
    generator = random.Random(0)
    for _ in range(500):
        text = "".join(generator.choices([*_AWKWARD, *generator.choices(added, k=4)], k=12))
        ids = original.encode(text).ids
        assert ours.encode(text).ids == ids, text
        assert ours.decode(ids) == original.decode(ids)


def _stored(name, tensor, kind):
    if tensor.ndim < 2 or not name.endswith("weight") or tensor.shape[-1] % 32 or "gate_inp" in name:
        return "F32", tensor
    if kind != "Q8_0":
        return kind, gguf.quantize(tensor, Type[kind])
    # With a power of two for a scale, the values of `write_source` stay as they are.
    blocks = tensor.reshape(*tensor.shape[:-1], -1, 32)
    scales = 2 ** np.ceil(np.log2(np.abs(blocks).max(-1, keepdims=True).clip(1e-3) / 127))
    parts = scales.astype(np.float16), (blocks / scales).round().astype(np.int8)
    return kind, np.concatenate([part.view(np.uint8) for part in parts], -1).reshape(*tensor.shape[:-1], -1)


def _keys(decoder, architecture):
    layers, field = range(decoder.num_hidden_layers), lambda name: getattr(decoder, name, None)
    epsilon = "epsilon" if architecture in ("gpt2", "gptneox") else "rms_epsilon"
    keys = {
        "block_count": len(layers),
        "context_length": decoder.max_position_embeddings,
        "embedding_length": decoder.hidden_size,
        "feed_forward_length": decoder.intermediate_size,
        "attention.head_count": decoder.num_attention_heads,
        f"attention.layer_norm_{epsilon}": decoder.rms_norm_eps,
        "use_parallel_residual": field("use_parallel_residual"),
        "attn_logit_softcapping": field("attn_logit_softcapping"),
        "final_logit_softcapping": field("final_logit_softcapping"),
        "attention.scale": field("attention_multiplier"),
        "embedding_scale": field("embedding_multiplier"),
        "residual_scale": field("residual_multiplier"),
        "logit_scale": field("logits_scaling"),
    }
    if epsilon != "epsilon":
        keys |= {"attention.head_count_kv": decoder.kv_heads, "attention.key_length": decoder.head_size}
    if window := max(map(decoder.window, layers)):
        keys["attention.sliding_window"] = window
        if architecture in ("gemma3", "gemma4", "olmo2"):
            keys["attention.sliding_window_pattern"] = list(map(decoder.is_sliding, layers))
            keys["rope.freq_base_swa"] = decoder.rope(0).rope_theta
    if (count := field("num_experts") or field("num_local_experts")) and field(
        "enable_moe_block"
    ) is not False:
        keys |= {
            "expert_count": count,
            "expert_used_count": field("top_k_experts") or decoder.num_experts_per_tok,
        }
        if architecture not in ("llama", "granitemoe"):
            keys["expert_feed_forward_length"] = field("moe_intermediate_size") or decoder.intermediate_size
    keys["expert_shared_feed_forward_length"] = field("shared_expert_intermediate_size")
    if width := field("shared_intermediate_size"):
        keys |= {"expert_shared_feed_forward_length": width, "ssm.state_size": 256}
    if architecture.startswith("qwen35"):
        keys |= {
            "attention.recurrent_layers": list(map(decoder.is_recurrent, layers)),
            "ssm.conv_kernel": decoder.linear_conv_kernel_dim,
            "ssm.state_size": decoder.linear_key_head_dim,
            "ssm.group_count": decoder.linear_num_key_heads,
            "ssm.time_step_rank": decoder.linear_num_value_heads,
            "ssm.inner_size": decoder.linear_num_value_heads * decoder.linear_value_head_dim,
        }
    if architecture == "gemma4":
        doubled = [decoder.use_double_wide_mlp and decoder.lender(n) != n for n in layers]
        keys |= {
            "feed_forward_length": [decoder.intermediate_size * (1 + each) for each in doubled],
            "attention.head_count_kv": [decoder.heads(n)[0] for n in layers],
            "attention.key_length": decoder.global_head_dim,
            "attention.key_length_swa": decoder.head_size,
            "attention.shared_kv_layers": decoder.num_kv_shared_layers,
            "embedding_length_per_layer_input": decoder.hidden_size_per_layer_input,
        }
    rope_keys, tensors = _rope(decoder, keys.get("attention.key_length", decoder.head_size))
    return keys | {f"rope.{key}": value for key, value in rope_keys.items()}, tensors


def _rope(decoder, size):
    ropes = {n: rope for n in range(decoder.num_hidden_layers) if (rope := decoder.rope(n))}
    if not ropes:
        return {}, {}
    rope = ropes[min(ropes, key=decoder.window)]
    keys, original = {"freq_base": rope.rope_theta}, rope.original_max_position_embeddings
    if rope.rope_type in ("llama3", "proportional"):
        plain = rope.rope_theta ** -(torch.arange(0, size, 2) / size)
        return keys, {
            "rope_freqs.weight": (plain / torch.tensor(rope.rotary(size).frequencies)).clamp(max=1e30)
        }
    keys["dimension_count"] = int(size * rope.partial_rotary_factor)
    if rope.rope_type == "longrope":
        keys |= {
            "scaling.original_context_length": original,
            "scaling.attn_factor": rope.rotary(size).magnitude,
        }
        lists = {each: decoder.rope_scaling[f"{each}_factor"] for each in ("short", "long")}
        return keys, {f"rope_factors_{each}.weight": torch.tensor(lists[each]) for each in lists}
    if rope.rope_type != "default":
        keys |= {"scaling.type": rope.rope_type, "scaling.factor": rope.factor}
        keys["scaling.original_context_length"] = original
    return keys, {}


def _tensors(saved, decoder, architecture):
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, decoder.num_hidden_layers)
    for name, tensor in saved.items():
        layer = "blk" + found[0] if (found := re.search(r"\.\d+\.", name)) else ""
        tensor = _changed(name, tensor, decoder, architecture)
        if found := re.search(r"experts\.(\d+)\.(\w+)\.weight", name):
            if found[1] == "0":
                part = {"w1": "gate", "w2": "down", "w3": "up"}.get(found[2], found[2].removesuffix("_proj"))
                each = (name.replace("experts.0.", f"experts.{n}.") for n in range(len(saved)))
                yield f"{layer}ffn_{part}_exps.weight", torch.stack([saved[n] for n in each if n in saved])
        elif name.endswith("gate_up_proj") and architecture == "gemma4":
            yield f"{layer}ffn_gate_up_exps.weight", tensor
        elif re.search(r"experts\.gate_up_proj|input_linear", name):
            place, suffix = int("shared_mlp" not in name), "bias" if name.endswith("bias") else "weight"
            halves = (
                (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, place)
            )
            for part, half in zip(("gate", "up"), halves, strict=True):
                yield f"{layer}ffn_{part}{'_exps' * place}.{suffix}", half
        elif bare := next((own for ending, own in _BARE.items() if name.endswith(ending)), None):
            yield layer + bare, tensor
        else:
            yield names.get_name(name, (".weight", ".bias")), tensor.squeeze()


def _changed(name, tensor, decoder, architecture):
    if architecture in ("llama", "smollm3", "granite", "granitemoe") and re.search(r"\.[qk]_proj\.", name):
        return tensor.unflatten(0, (-1, 2, decoder.head_size // 2)).transpose(1, 2).flatten(0, 2)
    if "query_key_value" in name:
        return tensor.unflatten(0, (decoder.num_attention_heads, 3, -1)).transpose(0, 1).flatten(0, 2)
    if re.search(r"\.c_\w+\.weight", name) or (architecture == "gpt-oss" and tensor.dim() == 3):
        return tensor.mT
    if "linear_attn" in name and "norm" not in name:
        keys, place = decoder.linear_num_key_heads, int("out_proj" in name)
        start = 2 * keys * decoder.linear_key_head_dim if re.search("qkv|conv1d", name) else 0
        own = torch.arange(start, tensor.shape[place]).view(keys, decoder.linear_num_value_heads // keys, -1)
        tensor = tensor.index_select(place, torch.cat([torch.arange(start), own.transpose(0, 1).flatten()]))
        return -tensor.exp() if "A_log" in name else tensor
    is_shifted = architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe") and "linear_attn" not in name
    return tensor + 1 if is_shifted and name.endswith("norm.weight") else tensor
