"""Rollouts from a logitline server for TRL's GRPOTrainer.

sync = WeightSync("http://localhost:8000")
GRPOTrainer(..., rollout_func=sync.rollout_func, callbacks=[sync]).train()
"""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate.utils import broadcast_object_list, is_peft_model
from transformers import TrainerCallback

from logitline.trainers.folders import new_version, remove_other_versions
from logitline.trainers.grpo_settings import rollout_seed, sampling_params
from logitline.trainers.server import Policy, RolloutServer

if TYPE_CHECKING:
    from trl import GRPOTrainer

Prompt = str | list[dict[str, Any]]


class WeightSync(TrainerCallback):
    """Keeps a server on the trainer's weights, or on its adapter if it trains a PEFT model.

    `key` is the server's admin key. `adapter_name` is what requests call the adapter. The weights go through
    `folder`, by default `logitline/` in the trainer's `output_dir`. Every replica must see it at that path.
    """

    def __init__(
        self,
        url: str,
        *,
        key: str | None = None,
        adapter_name: str = "policy",
        folder: str | Path | None = None,
    ) -> None:
        self._server = RolloutServer(url, key)
        self._adapter_name = adapter_name
        self._folder = folder
        self._trainer: GRPOTrainer | None = None  # callbacks are not told theirs
        # Weights are pushed when a rollout needs them, so steps that reuse a batch save nothing.
        self._served: Policy | None = None
        self._rows_in_step: Counter[str] = Counter()

    def rollout_func(self, prompts: list[Prompt], trainer: "GRPOTrainer") -> dict[str, Any]:
        """One completion for each prompt: the trainer has already repeated them for its groups."""
        self._check(trainer)
        self._trainer = trainer
        sampling = sampling_params(trainer.generation_kwargs)
        prompt_ids = [_tokenize(prompt, trainer) for prompt in prompts]
        self._served = self._served or self._push(trainer)
        rollouts = self._server.roll_out(
            self._served, prompt_ids, self._seeds(len(prompts), trainer), sampling
        )
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [rollout.ids for rollout in rollouts],
            "logprobs": [rollout.logprobs for rollout in rollouts],
        }

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._weights_changed()  # a checkpoint may have been loaded

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._weights_changed()

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        del self._rows_in_step["eval"]

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._weights_changed()  # the best checkpoint may have been loaded
        if self._trainer is not None:
            self._served = self._push(self._trainer)

    def _weights_changed(self) -> None:
        self._served = None
        self._rows_in_step.clear()

    def _check(self, trainer: "GRPOTrainer") -> None:
        if self not in trainer.callback_handler.callbacks:
            raise ValueError("Add the WeightSync to `callbacks`, or the server stays on the first weights.")
        unsupported = {
            "use_vllm": trainer.args.use_vllm,
            "vllm_structured_outputs_regex": trainer.args.vllm_structured_outputs_regex,
            # The trainer would generate the turns after the first by itself.
            "environment_factory": trainer.environment_factories,
            "tools": trainer.tools,
        }
        for name, value in unsupported.items():
            if value:
                raise ValueError(f"logitline's rollouts cannot be used with `{name}`.")

    def _seeds(self, count: int, trainer: "GRPOTrainer") -> list[int]:
        """Rows are numbered through all processes, and through all the batches of a step."""
        phase = "train" if trainer.model.training else "eval"
        first = self._rows_in_step[phase] + trainer.accelerator.process_index * count
        self._rows_in_step[phase] += trainer.accelerator.num_processes * count
        rows = range(first, first + count)
        return [rollout_seed(trainer.args.seed, phase, trainer.state.global_step, row) for row in rows]

    def _push(self, trainer: "GRPOTrainer") -> Policy:
        accelerator = trainer.accelerator
        # Every process takes part, since this gathers weights that are sharded.
        weights = accelerator.get_state_dict(trainer.model_wrapped)
        served = self._save_and_load(trainer, weights) if accelerator.is_main_process else None
        # The others wait here, so none of them rolls out before the server has the weights.
        policy: Policy = broadcast_object_list([served])[0]
        return policy

    def _save_and_load(self, trainer: "GRPOTrainer", weights: dict[str, Any]) -> Policy:
        model = trainer.accelerator.unwrap_model(trainer.model)
        root = Path(self._folder or Path(trainer.args.output_dir, "logitline")).resolve()
        version = new_version(trainer.state.global_step)
        if is_peft_model(model):
            folder = root / "adapters" / self._adapter_name / version
            # By default PEFT would save the reference adapter too, and ask the hub about the embeddings.
            model.save_pretrained(
                folder, state_dict=weights, selected_adapters=["default"], save_embedding_layers=False
            )
            policy = self._server.load_adapter(self._adapter_name, folder)
        else:
            folder = root / "weights" / version
            model.save_pretrained(folder, state_dict=weights)
            policy = self._server.load_weights(folder)
        remove_other_versions(folder)
        return policy


def _tokenize(prompt: Prompt, trainer: "GRPOTrainer") -> list[int]:
    """With the trainer's tokenizer, so that the ids are those of a run without a server."""
    if isinstance(prompt, str):
        return list(trainer.processing_class(text=[prompt])["input_ids"][0])
    parts = [
        part for message in prompt if isinstance(message.get("content"), list) for part in message["content"]
    ]
    if others := sorted({part["type"] for part in parts} - {"text"}):
        raise ValueError(f"logitline's rollouts cannot have prompts with `{others[0]}` parts.")
    batch = trainer.processing_class.apply_chat_template(
        [prompt], add_generation_prompt=True, tokenize=True, return_dict=True, **trainer.chat_template_kwargs
    )
    return list(batch["input_ids"][0])
