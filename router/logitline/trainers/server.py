"""The calls that a training loop makes to a server. They block, so they also work in a notebook."""

import json
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitline.errors import RequestError

PROMPTS_PER_REQUEST = 512  # well within the server's default limits


@dataclass(frozen=True)
class Policy:
    """What a server was given. A rollout from anything else is off-policy."""

    folder: Path
    weight_version: str
    adapter: str | None = None


@dataclass(frozen=True)
class Rollout:
    ids: list[int]
    logprobs: list[float]


class RolloutServer:
    def __init__(self, url: str, key: str | None = None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"

    def load_weights(self, folder: Path) -> Policy:
        self._call("/update_weights_from_disk", {"model_path": str(folder), "weight_version": folder.name})
        return Policy(folder, folder.name)

    def load_adapter(self, name: str, folder: Path) -> Policy:
        self._call(
            "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
        )
        return Policy(folder, self._call("/model_info")["weight_version"], name)

    def roll_out(
        self, policy: Policy, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Mapping[str, Any]
    ) -> list[Rollout]:
        """One sample of each prompt. Its logprobs are at the temperature, and before any filter."""
        replies = []
        for start in range(0, len(prompts), PROMPTS_PER_REQUEST):
            rows = slice(start, start + PROMPTS_PER_REQUEST)
            body = {
                "input_ids": prompts[rows],
                "sampling_params": [{**sampling, "sampling_seed": seed} for seed in seeds[rows]],
                "lora_path": policy.adapter,
                "return_logprob": True,
                "logprobs_mode": "scaled",
            }
            replies += self._call("/generate", body)
        self._check_adapter(policy)
        return [_rollout_of(reply, policy) for reply in replies]

    def _check_adapter(self, policy: Policy) -> None:
        """A reply does not name the folder of its adapter, and two trainers may have chosen one name."""
        if policy.adapter is None:
            return
        paths = {card["id"]: card["root"] for card in self._call("/v1/models")["data"]}
        if paths.get(policy.adapter) != str(policy.folder):
            raise RequestError(f"Someone else has replaced the adapter {policy.adapter!r}.", status=409)

    def _call(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, self._headers)
        while True:
            try:
                with urllib.request.urlopen(request) as response:
                    return json.load(response)
            except urllib.error.HTTPError as error:
                with error:
                    if error.code != 429:
                        text = error.read().decode(errors="replace")
                        raise RequestError(f"{path}: {text}", status=error.code) from None
                time.sleep(float(error.headers.get("Retry-After", 1)))
            except OSError as error:
                raise RequestError(f"cannot reach {self._url}: {error}", status=503) from None


def _rollout_of(reply: Mapping[str, Any], policy: Policy) -> Rollout:
    about = reply["meta_info"]
    if about["finish_reason"]["type"] == "abort":
        raise RequestError("The server has aborted a rollout.", status=409)
    if about["weight_version"] != policy.weight_version:
        raise RequestError(
            f"A rollout came from the weights {about['weight_version']!r}, not {policy.weight_version!r}. "
            "The server was restarted, or someone else has updated it.",
            status=409,
        )
    return Rollout(reply["output_ids"], [logprob for logprob, _, _ in about["output_token_logprobs"]])
