"""Policy gradient in one file: roll out with logitline, step with torch, save, update the weights, repeat.

    python examples/policy_gradient.py

The toy reward teaches the model to write numbers. Each step prints the mean reward, and the largest gap
between the trainer's logprob of a sampled token and the engine's.
"""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from logitline import Engine

PROMPTS = ["My favourite thing is", "The answer is"]
SAMPLES = 8
NEW_TOKENS = 6
TEMPERATURE = 0.9
LARGEST_GAP = 1e-3


@dataclass
class Group:
    """The samples of one prompt."""

    prompt: list[int]
    outputs: torch.Tensor  # [SAMPLES, NEW_TOKENS]
    logprobs: torch.Tensor  # [SAMPLES, NEW_TOKENS]
    rewards: torch.Tensor  # [SAMPLES]


def reward(tokens: list[str]) -> float:
    """The share of the tokens that are digits."""
    return sum(token.isdigit() for token in tokens) / len(tokens)


def roll_out(engine: Engine, prompt: list[int], seed: int) -> Group:
    sampling = {"n": SAMPLES, "temperature": TEMPERATURE, "sampling_seed": seed}
    # Samples of one length spare the trainer its padding.
    sampling |= {"max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    samples = engine.generate(
        input_ids=prompt, sampling_params=sampling, return_logprob=True, logprobs_mode="scaled"
    )
    entries = [sample["meta_info"]["output_token_logprobs"] for sample in samples]
    return Group(
        prompt,
        outputs=torch.tensor([sample["output_ids"] for sample in samples]),
        logprobs=torch.tensor([[logprob for logprob, _, _ in row] for row in entries]),
        rewards=torch.tensor([reward([text for _, _, text in row]) for row in entries]),
    )


def trainer_logprobs(policy: PreTrainedModel, group: Group) -> torch.Tensor:
    """What `scaled` means: the log-softmax of the logits over the temperature."""
    inputs = torch.cat([torch.tensor(group.prompt).expand(SAMPLES, -1), group.outputs[:, :-1]], dim=1)
    logits: torch.Tensor = policy(inputs, logits_to_keep=NEW_TOKENS, use_cache=False).logits
    return (logits / TEMPERATURE).log_softmax(-1).gather(-1, group.outputs[..., None])[..., 0]


def learn(policy: PreTrainedModel, optimizer: torch.optim.Optimizer, groups: list[Group]) -> float:
    """One REINFORCE step with each group's mean reward as its baseline. Returns the largest gap."""
    ours = torch.stack([trainer_logprobs(policy, group) for group in groups])
    advantages = torch.stack([group.rewards - group.rewards.mean() for group in groups])
    torch.autograd.backward(-(advantages * ours.sum(-1)).mean())
    optimizer.step()
    optimizer.zero_grad()
    return (ours - torch.stack([group.logprobs for group in groups])).abs().max().item()


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 6, learning_rate: float = 1e-4
) -> None:
    """Train a model to write numbers, and fail if trainer and engine disagree."""
    disable_progress_bar()
    # Where two threads make torch's first call into its vector maths, one can be off by 1.5e-4.
    torch.ones(1).cos()
    # It stays in evaluation mode, since dropout would make it another policy than the engine's.
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), lr=learning_rate, fused=True)
    with (
        tempfile.TemporaryDirectory() as checkpoints,
        Engine(model, dtype="float32", progress=False) as engine,
    ):
        prompts = [engine.tokenize(prompt) for prompt in PROMPTS]
        for step in range(steps):
            # One seed gives one sample, so every group gets its own.
            seeds = enumerate(prompts, start=step * len(prompts))
            groups = [roll_out(engine, prompt, seed) for seed, prompt in seeds]
            gap = learn(policy, optimizer, groups)
            mean_reward = torch.cat([group.rewards for group in groups]).mean()
            print(f"step {step}  reward {mean_reward:.2f}  largest gap {gap:.1e}", flush=True)
            if not gap < LARGEST_GAP:
                raise SystemExit("The trainer and the engine disagree: these samples are off-policy.")

            policy.save_pretrained(Path(checkpoints, str(step + 1)))
            engine.update_weights_from_disk(Path(checkpoints, str(step + 1)), weight_version=str(step + 1))
            # Only now: had the update failed, the engine would have gone back to this folder.
            if step:
                shutil.rmtree(Path(checkpoints, str(step)))


if __name__ == "__main__":
    typer.run(main)
