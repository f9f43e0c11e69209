"""Write random weights of Qwen2.5-1.5B's shape, with SmolLM2's tokenizer, for any server to load.

python -m benchmarks.serving.random_qwen FOLDER
"""

import shutil
from pathlib import Path

import typer
from huggingface_hub import hf_hub_download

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


def main(folder: Path):
    write_tiny_model(folder, "qwen2", **CONFIG)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(hf_hub_download(DEFAULT_MODEL, name), folder / name)


if __name__ == "__main__":
    typer.run(main)
