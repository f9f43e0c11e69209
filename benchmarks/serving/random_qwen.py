"""Write random weights of a Qwen's shape, with SmolLM2's tokenizer, for any server to load.

python -m benchmarks.serving.random_qwen FOLDER [--hybrid]

The shape is Qwen2.5-1.5B's, or with --hybrid Qwen3.5-0.8B's.
"""

import math
import shutil
from pathlib import Path

import torch
import typer
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

from logitline.config import DEFAULT_MODEL
from tests.support.tiny_model import write_tiny_model

CONFIG = {
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
}
HYBRID = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def hybrid_weight(name, shape, generator):
    if name.endswith("A_log"):
        return torch.empty(shape).uniform_(1, 16, generator=generator).log()
    if name.endswith("dt_bias"):  # With those rates, heads remember from one position to a thousand.
        steps = torch.empty(shape).uniform_(math.log(1e-3), math.log(0.1), generator=generator).exp()
        return steps.expm1().log()
    values = torch.randn(shape, generator=generator)
    if len(shape) > 1:
        return values.mul_(shape[-1] ** -0.5)
    # All norms but the DeltaNet's add 1 to their weights.
    return values * 0.1 + name.endswith("linear_attn.norm.weight")


def write_hybrid(folder):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3_5TextConfig(**HYBRID), dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: hybrid_weight(name, weight.shape, generator).bfloat16()
        for name, weight in model.named_parameters()
    }
    model.save_pretrained(folder, state_dict=weights)


def main(folder: Path, hybrid: bool = False):
    if hybrid:
        write_hybrid(folder)
    else:
        write_tiny_model(folder, "qwen2", **CONFIG)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(hf_hub_download(DEFAULT_MODEL, name), folder / name)


if __name__ == "__main__":
    typer.run(main)
