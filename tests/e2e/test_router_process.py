"""The router as a process: hang-ups, reloads, signals, and what it shows of itself."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import (
    LOGITLINE,
    children_of,
    fake_engines,
    is_running,
    libraries_of,
    serve,
    wait_for,
)

KEY = "a-key-for-tests"
ENGINE = fake_engines("--slots", 4, "--step-delay", 0.005, "--step-tokens", 1)
CONFIG = {"api_key": KEY, "fleet": {"max_queued_requests": 60}, "replicas": [ENGINE]}
ENDLESS = {"prompt": [1], "max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server():
    with serve(CONFIG) as server:
        yield server


def post(server, body):
    """Send a request, and leave its reply unread."""
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=60)
    data = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
    connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
    return connection


def load(server):
    status = server.status()
    busy = sum(each["in_flight"] + each["running"] + each["waiting"] for each in status["replicas"])
    return status["open_requests"], busy


def test_hanging_up_on_four_choices_frees_them_in_decode_in_prefill_and_in_both_queues(server):
    connections = []
    for prompt in [1], [2] * 4000, [3], [4]:
        connections.append(post(server, ENDLESS | {"prompt": prompt, "max_tokens": 4000, "n": 4}))
        wait_for(lambda: load(server)[0] == len(connections))
    assert server.status()["queued_requests"] == 2
    connections[0].close()  # which lets the long prompt start
    wait_for(lambda: server.status()["queued_requests"] == 1)
    for connection in connections:
        connection.close()
    wait_for(lambda: load(server) == (0, 0), seconds=15)  # undisturbed, each would take over 20 s


def test_a_full_queue_answers_429_and_streams_abandoned_before_their_first_byte_leave_nothing(server):
    connections = [
        post(server, ENDLESS | {"prompt": [100 + index] * 4000, "max_tokens": 9, "stream": True})
        for index in range(68)
    ]
    wait_for(lambda: load(server)[0] == 68)
    with post(server, ENDLESS) as refused:
        head = refused.recv(4096)
    assert head.startswith(b"HTTP/1.1 429") and b"Retry-After: 1\r\n" in head
    for connection in connections:
        connection.close()
    wait_for(lambda: load(server) == (0, 0), seconds=15)


def test_a_broken_edit_is_reported_and_a_good_one_then_scales(server):
    [replica] = server.serving()
    server.write_config(CONFIG | {"replicas": [ENGINE | {"cuont": 2}]})
    assert "nearest valid key is `count`" in wait_for(lambda: server.status()["config_problem"])
    assert "Keeping the old config" in server.log
    assert [each["pid"] for each in server.serving()] == [replica["pid"]]
    for count in 2, 1:
        server.write_config(CONFIG | {"replicas": [ENGINE | {"count": count}]})
        wait_for(lambda count=count: len(children_of(server.process.pid)) == len(server.serving()) == count)
    assert server.status()["config_problem"] is None


def test_sighup_reads_the_config_again(server):
    reloads = server.log.count("Reloaded")
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: server.log.count("Reloaded") > reloads)


def test_metrics_and_status_tell_what_happened_and_the_log_tells_no_secret(server):
    for _ in range(2):
        assert server.call("/v1/completions", {"prompt": "confidential " * 20, "max_tokens": 3})[0] == 200
    families = text_string_to_metric_families(server.call("/metrics")[1])
    values = {
        sample.name.removeprefix("logitline_"): sample.value for each in families for sample in each.samples
    }
    for name in "time_to_first_token_seconds", "inter_token_latency_seconds", "queue_seconds":
        assert values[f"{name}_count"] >= 2
    assert values["cached_tokens_total"] >= 16
    assert values["failovers_total"] == values["queued_requests"] == values["replica_preemptions_total"] == 0

    shown = subprocess.run(
        [*LOGITLINE, "status", server.url, "--api-key", KEY], capture_output=True, text=True
    )
    assert shown.returncode == 0 and "command-0" in shown.stdout and "serving" in shown.stdout
    refused = subprocess.run([*LOGITLINE, "status", server.url], capture_output=True, text=True)
    assert refused.returncode == 2 and "--api-key" in refused.stderr
    assert KEY not in server.log and "confidential" not in server.log


def test_the_router_loads_neither_torch_nor_numba(server):
    libraries = libraries_of(server.process.pid)
    assert "tokenizers" in libraries
    assert not any(name in libraries for name in ("/torch/", "/numba/", "/llvmlite/"))


@pytest.mark.parametrize("blow", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_open_requests_a_second_does_not_wait_and_no_process_stays(blow):
    with serve(CONFIG) as server, ThreadPoolExecutor() as pool:
        children = children_of(server.process.pid)
        reply = pool.submit(server.call, "/v1/completions", ENDLESS | {"max_tokens": 400})
        endless = post(server, ENDLESS) if blow == signal.SIGINT else None
        wait_for(lambda: load(server)[0] == 1 + bool(endless))
        os.killpg(server.process.pid, blow)  # as a terminal does
        assert reply.result()[1]["usage"]["completion_tokens"] == 400
        if endless:
            os.killpg(server.process.pid, blow)
        assert server.process.wait(20) == 0
        assert children and not any(map(is_running, children))
        assert "Traceback" not in server.log


def test_requests_that_outlast_the_drain_are_told_why_they_end():
    config = {"fleet": {"drain_seconds": 0.2}, "replicas": [ENGINE]}
    with serve(config) as server, ThreadPoolExecutor() as pool:
        plain = pool.submit(server.call, "/v1/completions", ENDLESS)
        with post(server, ENDLESS | {"stream": True}) as streamed:
            streamed.recv(1)
            wait_for(lambda: load(server)[0] == 2)
            server.process.terminate()
            assert b'"code":"shutdown"' in streamed.makefile("rb").read()
        status, reply = plain.result()
        assert (status, reply["error"]["code"]) == (503, "shutdown")
        assert server.process.wait(20) == 0 and "Traceback" not in server.log


def test_an_engine_of_another_model_is_one_error_line():
    with serve({"replicas": [fake_engines("--model", "gpt2", "--vocab", 50_257)]}, wait=False) as server:
        server.wait_for_log("error: replica command-0 cannot start: it serves gpt2|(Ready at)")
        assert "Ready at" not in server.log and server.process.wait(20) == 2


def test_health_is_503_while_starting_and_ctrl_c_then_leaves_no_process():
    with serve({"replicas": [fake_engines("--start-delay", 600)]}, wait=False) as server:
        assert server.call("/health")[0] == 503
        assert server.call("/v1/completions", ENDLESS)[0] == 503
        [child] = children_of(server.process.pid)
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(20) == 0
        assert not is_running(child) and "Traceback" not in server.log
