"""Groups of real processes under faults, and across network namespaces. `make test-groups` runs it."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time

import pytest

from logitline import Engine
from tests.e2e.test_deploy import free_port
from tests.e2e.test_tensor_parallel import (
    HEADS,
    assert_same_replies_after,
    manifests,
    replies,
    write_files,
)
from tests.support.adapters import write_adapter
from tests.support.api import Client
from tests.support.server import LOGITLINE, children_of, is_running, ranks_of, serve, wait_for
from tests.support.tiny_model import write_tiny_model
from tests.support.training import TOKENS, running

LEASE = 10
HOSTS = "192.0.2.1", "192.0.2.2"  # which exist only within the two namespaces


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("groups")


@pytest.fixture(scope="module")
def config(folder):
    return write_files(folder, max_position_embeddings=8192)


@pytest.fixture(scope="module")
def server(config):
    with serve(config | {"replicas": [{"tensor_parallel": 3}, {"tensor_parallel": 2}]}) as server:
        yield server


def both(server):
    return wait_for(lambda: len(found := server.serving()) == 2 and found, 300)


def seconds_until(condition):
    start = time.monotonic()
    wait_for(condition)
    return time.monotonic() - start


def test_an_update_keeps_requests_and_adapters_with_one_processs_bits(server, config, folder):
    api, prompt = Client(server.url), list(range(10, 80))
    updated = write_tiny_model(
        folder / "next", "qwen3_5_moe_text", seed=1, **HEADS, max_position_embeddings=8192
    )
    adapter = write_adapter(folder / "adapter", config["model"], base_model_name_or_path=None)
    api.ok("/load_lora_adapter", {"lora_name": "tuned", "lora_path": str(adapter)})
    sampling = {"logprobs": 0, "ignore_eos": True, "seed": 1}
    body = {"token_ids": prompt, "sampling_params": sampling, "model": "tuned"}
    with running(api, api.ok, TOKENS, body) as pending:
        update = {"model_path": str(updated), "weight_version": "next", "keep_requests": True}
        api.ok("/update_weights_from_disk", update)
        api.ok(TOKENS, body | {"sampling_params": sampling | {"max_tokens": 100}})
    [choice] = pending.result()["choices"]
    _, span = choice["weight_versions"]
    with Engine(updated, lora={"tuned": adapter}, threads=1) as alone:
        scored = alone.generate(
            input_ids=prompt + choice["token_ids"],
            sampling_params={"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=len(prompt) + span["start"] - 1,
            lora_path="tuned",
        )["meta_info"]
    kept = [entry["logprob"] for entry in choice["logprobs"]["content"]][span["start"] :]
    assert kept and kept == [entry[0] for entry in scored["input_token_logprobs"][1:]]
    assert span["system_fingerprint"] == scored["system_fingerprint"]


@pytest.mark.parametrize(
    ("replica", "rank", "number"), [(0, 2, signal.SIGSTOP), (1, 0, signal.SIGSTOP), (0, 0, signal.SIGKILL)]
)
def test_replies_go_on_in_a_group_of_another_size_and_no_rank_is_left(server, folder, replica, rank, number):
    ranks = ranks_of(both(server)[replica]["pid"])
    assert len(ranks) == 3 - replica
    assert_same_replies_after(server, folder, ranks[0], ranks[rank], number)
    wait_for(lambda: not any(map(is_running, ranks)))


def test_an_idle_group_notices_a_hung_rank_within_the_lease(server):
    ranks = ranks_of(both(server)[1]["pid"])
    os.kill(ranks[1], signal.SIGSTOP)
    assert seconds_until(lambda: not any(map(is_running, ranks))) < LEASE
    assert "error: rank 1 is lost: it has not answered for 8 s" in server.log


def test_ranks_die_with_a_router_that_is_killed(server):
    ranks = [rank for replica in both(server) for rank in ranks_of(replica["pid"])]
    assert "Traceback" not in server.log
    server.process.kill()
    wait_for(lambda: not any(map(is_running, ranks)))


def test_engine_takes_tp_size_and_ends_its_ranks(config):
    draw = {"max_new_tokens": 8, "sampling_seed": 1, "ignore_eos": True}
    found, others = [], set(children_of(os.getpid()))
    for size in 1, 2:
        with Engine(config["model"], tp_size=size) as engine:
            reply = engine.generate("the fox", draw, return_logprob=True)["meta_info"]
            [leader] = set(children_of(os.getpid())) - others
            ranks = ranks_of(leader)
        assert len(ranks) == size and not any(map(is_running, ranks))
        found.append((reply["system_fingerprint"], reply["output_token_logprobs"]))
    assert found[0] == found[1]


def test_more_ranks_than_heads_are_one_error_line(config):
    command = [*LOGITLINE, "serve", config["model"], "--port", "0", "--tensor-parallel", "4"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    *before, last = result.stderr.splitlines()
    assert result.returncode == 2 and re.match("error: .*--tensor-parallel 4 is more than .* are 3", last)
    assert not any("error" in line.lower() or "Traceback" in line for line in before)


@pytest.fixture
def namespaces():
    """How a command starts in each of two that only a cable joins. They end with their processes."""
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("network namespaces need root, and the program ip")
    holding = ["unshare", "--net", "sh", "-c", "echo; cat"]
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders = [stack.enter_context(subprocess.Popen(holding, **pipes)) for _ in HOSTS]
        assert all(holder.stdout.readline() for holder in holders)
        within = [["nsenter", f"--target={holder.pid}", "--net"] for holder in holders]
        cable = f"ip link add cable type veth peer name cable netns {holders[1].pid}"
        subprocess.run([*within[0], *cable.split()], check=True)
        for prefix, host in zip(within, HOSTS, strict=True):
            setup = f"ip link set lo up && ip address add {host}/24 dev cable && ip link set cable up"
            subprocess.run([*prefix, "sh", "-c", setup], check=True)
        yield within


def test_the_manifests_ranks_work_across_namespaces_and_end_when_the_cable_is_cut(namespaces, config, folder):
    """With three ranks, so that the second machine starts one. The router comes in through a file."""
    [container] = manifests()[0]["spec"]["template"]["spec"]["containers"]
    address, copy = f"ipc://{folder}/socket", shutil.copytree(config["model"], folder / "copy")
    with contextlib.ExitStack() as stack:
        nodes = [None, None]
        for index, model in (1, copy), (0, config["model"]):
            changes = {"logitline-group-0.logitline-group": HOSTS[0], "tcp://0.0.0.0:5555": address}
            changes |= {"parallel=2": "parallel=3", "$(MODEL)": model, "$(INDEX)": index, "$(CORES)": 1}
            text = " ".join([*container["args"], f"--processor=fuse={config['processors']['fuse']}"])
            for old, new in changes.items():
                text = text.replace(old, str(new))
            command = [*namespaces[index], *LOGITLINE, *text.split()]
            nodes[index] = stack.enter_context(subprocess.Popen(command))
            stack.callback(nodes[index].kill)
        server = stack.enter_context(serve(config | {"replicas": [{"address": address}, {"threads": 1}]}))
        assert len({replica["fingerprint"] for replica in both(server)}) == 1
        ranks = [ranks_of(node.pid) for node in nodes]
        assert [len(own) for own in ranks] == [1, 2]
        for within, host in zip(namespaces, HOSTS, strict=True):
            sockets = subprocess.check_output([*within, "ss", "-Hltn"], text=True).splitlines()
            assert {line.split()[3].rpartition(":")[0] for line in sockets} == {host}
        expected = replies(server)
        assert all(replica["served"] for replica in both(server))

        subprocess.run([*namespaces[1], "ip", "link", "set", "cable", "down"], check=True)
        cut = time.monotonic()
        assert replies(server) == expected
        assert [node.wait(60) for node in nodes] == [1, 1] and time.monotonic() - cut < LEASE
        assert not is_running(ranks[1][1])


def test_sigterm_to_rank_0_ends_the_other_machine_without_an_error(config, folder):
    address, rendezvous = f"ipc://{folder}/ended", f"127.0.0.1:{free_port()}"
    command = [*LOGITLINE, "worker", config["model"], f"--listen={address}", f"--rendezvous={rendezvous}"]
    command += ["--tensor-parallel=2", "--nodes=2"]
    with contextlib.ExitStack() as stack:
        nodes = []
        for index in range(2):
            nodes.append(stack.enter_context(subprocess.Popen([*command, f"--node-rank={index}"])))
            stack.callback(nodes[-1].kill)
        wait_for(lambda: subprocess.run([*LOGITLINE, "status", address]).returncode == 0, 300)
        nodes[0].terminate()
        assert [node.wait(60) for node in nodes] == [0, 0]
