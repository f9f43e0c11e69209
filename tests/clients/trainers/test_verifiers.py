"""verifiers' training client, which renders a chat to ids itself and calls /inference/v1/generate."""

import asyncio
from pathlib import Path

from verifiers.v1.agent import Agent, AgentConfig
from verifiers.v1.task import Task, TaskData

from tests.clients.trainers.runs import SMOL

QUESTIONS = ["What is the capital of France?", "And of Italy?", "And of Japan?"]


async def converse(url):
    config = AgentConfig(
        model=SMOL,
        client={"type": "train", "base_url": f"{url}/v1", "api_key_var": "LOGITLINE_API_KEY"},
        sampling={"temperature": 1.0, "max_tokens": 48, "seed": 1},
        harness={"id": "chat_harness"},
        runtime={"type": "subprocess"},
    )
    async with Agent(config) as agent, agent.interaction(Task(TaskData(idx=0))) as interaction:
        for question in QUESTIONS:
            await interaction.turn(question)
    return interaction.trace


def samples(trace):
    return [(branch.token_ids, branch.sampled_mask, branch.logprobs) for branch in trace.branches]


def test_a_rollout_of_three_turns_has_the_ids_and_logprobs_of_its_rescoring(smol, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)  # verifiers imports a harness as a top-level module
    trace = asyncio.run(converse(smol.url))
    assert trace.ok, trace.errors
    assert trace.num_turns == len(QUESTIONS)

    assert sum(sum(mask) for _, mask, _ in samples(trace)) > len(QUESTIONS)
    for ids, mask, logprobs in samples(trace):
        scoring = {"prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 0}
        rescored = smol.call("/v1/completions", scoring)[1]["choices"][0]["logprobs"]["token_logprobs"]
        assert logprobs == [
            logprob if sampled else 0 for logprob, sampled in zip(rescored, mask, strict=True)
        ]
    assert samples(asyncio.run(converse(smol.url))) == samples(trace)
