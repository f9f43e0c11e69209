"""TRL's stock GRPOTrainer trains a LoRA adapter on rollouts from a logitline server.

    logitline serve HuggingFaceTB/SmolLM2-135M-Instruct
    python examples/grpo.py

The model learns to answer a sum correctly and in few words. This needs trl and peft.
"""

import re
from typing import Any

import torch
import typer
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from logitline.trainers.trl import WeightSync

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
URL = "http://localhost:8000"
STEPS = 8


def sums() -> Dataset:
    system = {"role": "system", "content": "Be brief."}  # the template's own is longer than the question
    return Dataset.from_list(
        [
            {"prompt": [system, {"role": "user", "content": f"What is {a} + {b}?"}], "total": a + b}
            for a in range(1, 6)
            for b in range(1, 6)
        ]
    )


def right_and_brief(completions: list[list[dict[str, str]]], total: list[int], **_: Any) -> list[float]:
    """Half for a last number that is right, and up to half for using few words."""

    def score(text: str, total: int) -> float:
        if not (numbers := re.findall(r"\d+", text)):
            return 0.0
        return 0.5 * (int(numbers[-1]) == total) + 0.5 / len(text.split())

    return [score(reply["content"], right) for [reply], right in zip(completions, total, strict=True)]


def make_trainer(url: str, output_dir: str, steps: int = STEPS, seed: int = 0) -> GRPOTrainer:
    # Where two threads make torch's first call into its vector maths, one can be off by 1.5e-4.
    torch.ones(1).cos()
    config = GRPOConfig(
        output_dir,
        seed=seed,
        max_steps=steps,
        learning_rate=1e-3,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=12,
        logging_steps=1,
        # TRL's defaults for these suit a GPU. Under bf16 the trainer would be another policy than the server.
        bf16=False,
        activation_checkpointing=False,
        pad_to_multiple_of=None,
    )
    sync = WeightSync(url)
    return GRPOTrainer(
        MODEL,
        right_and_brief,
        config,
        train_dataset=sums(),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        rollout_func=sync.rollout_func,
        callbacks=[sync],
    )


def main(url: str = URL, output_dir: str = "trainer_output", steps: int = STEPS, seed: int = 0) -> None:
    """Train an adapter, and leave it on the server under the name `policy`."""
    trainer = make_trainer(url, output_dir, steps, seed)
    trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    print("Mean reward of each step:", *(f"{reward:.2f}" for reward in rewards))


if __name__ == "__main__":
    typer.run(main)
