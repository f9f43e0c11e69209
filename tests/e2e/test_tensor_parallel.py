"""A replica of two ranks beside one of a single process, behind the real router. real_groups.py has more."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kubernetes_validate
import psutil
import yaml

from tests.support.server import is_running, ranks_of, serve, wait_for
from tests.support.tiny_model import write_tiny_model

FUSE = '''\
import os
from pathlib import Path

from logitline import CustomLogitProcessor


class Fuse(CustomLogitProcessor):
    """Ten tokens into a reply, it sends the signal that a file with its worker's pid asks for."""

    def __call__(self, logits, custom_param_list):
        fuse = Path(__file__).with_name(str(os.getpid()))
        if len(custom_param_list[0]["__req__"].output_ids) == 10 and fuse.exists():
            pid, number = map(int, fuse.read_text().split())
            fuse.unlink()
            os.kill(pid, number)
        return logits
'''
HEADS = {"num_key_value_heads": 3, "linear_num_key_heads": 3, "linear_num_value_heads": 6}
BODIES = [
    {"prompt": [seed + 3] * 40, "seed": seed, "max_tokens": 24, "logprobs": 2, "ignore_eos": True}
    | {"custom_logit_processor": "fuse"}
    for seed in range(8)
]


def write_files(folder, **options):
    """Gives the top level of a config."""
    (folder / "fuse.py").write_text(FUSE)
    model = write_tiny_model(folder / "model", "qwen3_5_moe_text", **HEADS, **options)
    return {"model": str(model), "processors": {"fuse": f"{folder}/fuse.py:Fuse"}}


def replies(server):
    def choices(body):
        status, reply = server.call("/v1/completions", body)
        assert status == 200, reply
        return reply["choices"]

    with ThreadPoolExecutor(len(BODIES)) as pool:
        return list(pool.map(choices, BODIES))


def assert_same_replies_after(server, folder, leader, victim, number):
    """The `victim` gets that signal in the middle of a reply from this `leader`."""
    expected, fuse = replies(server), folder / str(leader)
    fuse.write_text(f"{victim} {number:d}")

    def is_blown():
        assert server.call("/flush_cache", {})[0] == 200 and replies(server) == expected
        return not fuse.exists()

    wait_for(is_blown)


def listening(pids):
    """The hosts at which these processes take TCP connections."""
    sockets = [each for pid in pids for each in psutil.Process(pid).net_connections("tcp")]
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def manifests():
    file = Path(__file__).parents[2] / "deploy/kubernetes-group/group.yaml"
    return list(yaml.safe_load_all(file.read_text()))


def test_the_manifests_fit_the_kubernetes_schemas():
    for manifest in manifests():
        kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_a_killed_rank_ends_its_group_and_the_replies_go_on_in_one_process(tmp_path):
    with serve(write_files(tmp_path) | {"replicas": [{"tensor_parallel": 2}, {}]}) as server:
        split, whole = wait_for(lambda: len(found := server.serving()) == 2 and found)
        assert split["fingerprint"] == whole["fingerprint"]
        assert server.call("/server_info")[1]["tp_size"] == 2
        leader, follower = ranks = ranks_of(split["pid"])
        assert listening(ranks) == {"127.0.0.1"}

        assert_same_replies_after(server, tmp_path, leader, follower, signal.SIGKILL)
        wait_for(lambda: not any(map(is_running, ranks)))
        server.wait_for_log("error: rank 1 (is lost|was ended by signal 9)")
        assert "Traceback" not in server.log
