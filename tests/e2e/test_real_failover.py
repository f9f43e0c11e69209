"""Two real workers with a tiny model behind the real router."""

import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import LOGITLINE, children_of, is_running, serve, wait_for
from tests.support.tiny_model import write_tiny_model

FUSE = '''\
import os
import signal

from logitline import CustomLogitProcessor


class Fuse(CustomLogitProcessor):
    """Bans the last token, and kills its worker 20 tokens into the reply if the file `fuse` is there."""

    def __call__(self, logits, custom_param_list):
        [params] = custom_param_list
        output = params["__req__"].output_ids
        if len(output) == 20 and os.path.exists(params["fuse"]):
            os.remove(params["fuse"])
            os.kill(os.getpid(), signal.SIGKILL)
        logits[0, output[-1:]] = -1e9
        return logits
'''
KINDS = [
    {"frequency_penalty": 1.5, "repetition_penalty": 1.3},
    {"min_tokens": 30, "ignore_eos": False, "stop_token_ids": list(range(40, 140))},
    {"response_format": {"type": "regex", "regex": "([a-f][0-9]){90}"}, "ignore_eos": False},
    {"n": 3, "top_p": 0.9, "logprobs_mode": "processed"},
    {"echo": True, "prompt_logprobs": 2},
]
BEAMS = {"use_beam_search": True, "n": 2, "max_tokens": 24}
# It has all that a resumed reply must rebuild: attention's pages and a recurrent state, beside experts.
FAMILY = "qwen3_5_moe_text"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    write_tiny_model(folder / "model", FAMILY)
    (folder / "fuse.py").write_text(FUSE)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = folder / "model", "--replicas", 2, "--processor", f"fuse={folder}/fuse.py:Fuse"
    with serve({}, *flags) as server:
        yield server


def choices(server, body):
    status, reply = server.call("/v1/completions", body)
    assert status == 200, reply
    return reply["choices"]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="this system pins no process to cores")
def test_local_workers_have_cores_of_their_own(server):
    one, two = (os.sched_getaffinity(replica["pid"]) for replica in server.serving())
    assert len(os.sched_getaffinity(0)) == 1 or not one & two


def test_five_kills_under_200_requests_change_no_bit(server, folder):
    rng, fuse = random.Random(0), folder / "fuse"

    def body(kind):
        prompt = [rng.randrange(3, 200) for _ in range(rng.randint(2, 60))]
        common = {"max_tokens": 40, "logprobs": 2, "ignore_eos": True, "return_token_ids": True}
        return {"prompt": prompt, "seed": rng.randrange(1000), **common, **kind}

    lit = {"custom_logit_processor": "fuse", "custom_params": {"fuse": str(fuse)}}
    rounds = [[body(kind | lit), *(body(rng.choice([*KINDS, BEAMS])) for _ in range(39))] for kind in KINDS]
    with ThreadPoolExecutor(40) as pool:
        undisturbed = [list(pool.map(lambda body: choices(server, body), bodies)) for bodies in rounds]
        for bodies, expected in zip(rounds, undisturbed, strict=True):
            fuse.touch()
            assert list(pool.map(lambda body: choices(server, body), bodies)) == expected
    assert sum(replica["restarts"] for replica in server.status()["replicas"]) == 5


def test_a_restarted_worker_serves_the_updated_weights_and_a_bad_checkpoint_changes_nothing(server, folder):
    body = {"prompt": [5, 6, 7], "max_tokens": 4, "logprobs": 0, "seed": 0}
    old = choices(server, body)
    write_tiny_model(folder / "next", FAMILY, seed=1)
    update = {"model_path": str(folder / "next"), "weight_version": "v1"}
    assert server.call("/update_weights_from_disk", update)[0] == 200
    new = choices(server, body)
    assert new != old

    write_tiny_model(folder / "cut", FAMILY)
    for weights in (folder / "cut").glob("*.safetensors"):
        os.truncate(weights, weights.stat().st_size // 2)
    assert server.call("/update_weights_from_disk", {"model_path": str(folder / "cut")})[0] == 400
    for replica in server.serving():
        os.kill(replica["pid"], signal.SIGKILL)
    assert choices(server, body) == new
    assert server.call("/model_info")[1]["weight_version"] == "v1"

    write_tiny_model(folder / "next", FAMILY)  # the first weights again, over those that are being served
    assert choices(server, body) == new
    assert server.call("/update_weights_from_disk", update | {"weight_version": "v2"})[0] == 200
    assert choices(server, body) == old


def test_workers_die_with_a_router_that_is_killed(server):
    workers = wait_for(lambda: len(children := children_of(server.process.pid)) == 2 and children)
    server.process.kill()
    wait_for(lambda: not any(map(is_running, workers)))


def test_a_model_that_cannot_be_had_is_one_error_line():
    command = [*LOGITLINE, "serve", "no-such/model", "--port", "0", "--replicas", "2"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, env=offline, capture_output=True, text=True, timeout=120)
    *before, last = result.stderr.splitlines()
    assert result.returncode == 2 and last.startswith("error: ") and "no-such/model" in last
    assert not any("error" in line.lower() or "Traceback" in line for line in before)
