"""What a GRPOTrainer rolled out and learnt, and a tiny model on which that is quick."""

from dataclasses import dataclass, field

import torch
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer

from logitline.trainers.trl import WeightSync

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "key-of-the-admin"
TEXTS = ["One", "Two and  2", "Three is a longer prompt", "Four"]


@dataclass
class Run:
    rollouts: list = field(default_factory=list)  # what each call of the rollout_func gave
    gaps: list = field(default_factory=list)  # the largest between the server's logprobs and the trainer's
    rewards: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)  # the bytes of those that were trained


def train(trainer, **options):
    run = Run()
    roll_out, score = trainer.rollout_func, trainer._get_per_token_logps_and_entropies
    compute_loss = trainer.compute_loss

    def recorded_rollout(*arguments):
        run.rollouts.append(roll_out(*arguments))
        return run.rollouts[-1]

    scored = []

    def recorded_score(*arguments, **keywords):
        scored.append(score(*arguments, **keywords))
        return scored[-1]

    def compared_loss(model, inputs, **keywords):
        loss = compute_loss(model, inputs, **keywords)
        gaps = (scored.pop()[0] - inputs["sampling_per_token_logps"]) * inputs["completion_mask"]
        run.gaps.append(gaps.abs().max().item())
        return loss

    trainer.rollout_func, trainer.compute_loss = recorded_rollout, compared_loss
    trainer._get_per_token_logps_and_entropies = recorded_score
    trainer.train(**options)
    run.rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    trained = ((name, value) for name, value in trainer.model.named_parameters() if value.requires_grad)
    run.weights = {name: value.detach().cpu().numpy().tobytes() for name, value in trained}
    return run


def write_tiny_model(folder):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.1, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    # Published checkpoints are in bfloat16, and what a trainer pushes is not.
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def share_of_even_ids(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def tiny_trainer(url, model, output_dir, prompts=TEXTS, settings=None, **options):
    defaults = {"max_steps": 4, "learning_rate": 1e-2, "max_completion_length": 6, "num_generations": 4}
    defaults |= {"per_device_train_batch_size": 8, "use_cpu": True, "bf16": False, "pad_to_multiple_of": None}
    sync = WeightSync(url, key=KEY)
    return GRPOTrainer(
        model,
        share_of_even_ids,
        GRPOConfig(str(output_dir), **defaults | (settings or {})),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        **{"rollout_func": sync.rollout_func, "callbacks": [sync]} | options,
    )
