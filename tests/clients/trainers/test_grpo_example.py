"""examples/grpo.py on SmolLM2-135M-Instruct: once undisturbed, and once with its worker killed."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import pytest

from examples import grpo
from tests.clients.common import metric
from tests.clients.trainers.runs import train
from tests.support.server import wait_for


@pytest.fixture(scope="module")
def undisturbed(smol, tmp_path_factory):
    return train(grpo.make_trainer(smol.url, str(tmp_path_factory.mktemp("run"))))


def kill_in_mid_rollout(trainer, server, step):
    """The only worker dies when the rollout of that step has its first tokens."""
    roll_out = trainer.rollout_func

    def kill_after(tokens):
        wait_for(lambda: metric(server, "generated_tokens_total") > tokens)
        [worker] = server.serving()
        os.kill(worker["pid"], signal.SIGKILL)

    def disturbed(*arguments):
        if trainer.state.global_step != step:
            return roll_out(*arguments)
        with ThreadPoolExecutor(1) as pool:
            killed = pool.submit(kill_after, metric(server, "generated_tokens_total"))
            rollouts = roll_out(*arguments)
            killed.result()
        return rollouts

    trainer.rollout_func = disturbed


def test_the_reward_rises(undisturbed):
    print("rewards:", *(f"{reward:.2f}" for reward in undisturbed.rewards))
    assert mean(undisturbed.rewards[-3:]) > mean(undisturbed.rewards[:2]) + 0.2


def test_the_servers_logprobs_are_the_trainers(undisturbed):
    print(f"largest gap: {max(undisturbed.gaps):.1e}")
    assert len(undisturbed.gaps) == grpo.STEPS
    assert max(undisturbed.gaps) < 5e-4


def test_a_run_whose_worker_is_killed_gives_the_same_rollouts_and_weights(smol, undisturbed, tmp_path):
    trainer = grpo.make_trainer(smol.url, str(tmp_path))
    kill_in_mid_rollout(trainer, smol, step=2)
    disturbed = train(trainer)
    assert metric(smol, "failovers_total") > 0
    assert disturbed.rollouts == undisturbed.rollouts
    assert disturbed.weights == undisturbed.weights
