"""The commands, configs and probes in deploy/, run as processes with workers on addresses behind one name.

Only what a container would isolate is rewritten: 0.0.0.0 and 127.0.0.1 become the process's own loopback
address, the ports become free ones, and /etc/logitline becomes a temporary folder.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.support.server import LOGITLINE, Router, wait_for
from tests.support.tiny_model import write_tiny_model

DEPLOY = Path(__file__).parents[2] / "deploy"
ROUTER, *WORKERS = "127.0.0.1", "127.0.0.2", "127.0.0.3"
KEYS = {f"LOGITLINE_{name}_KEY": f"{name}-key" for name in ("API", "ADMIN", "WORKER")}
NAME_SERVER = """\
import socket
real = socket.getaddrinfo
socket.getaddrinfo = lambda host, *rest: [
    record for address in ({addresses!r} if host == {name!r} else [host]) for record in real(address, *rest)
]
"""


@dataclass
class Deployment:
    workers_name: str
    config: str
    router: list[str]
    worker: list[str]
    worker_probe: list[str]
    environment: dict[str, str]


def manifests():
    folder = DEPLOY / "kubernetes"
    files = yaml.safe_load((folder / "kustomization.yaml").read_text())["resources"]
    documents = [each for file in files for each in yaml.safe_load_all((folder / file).read_text())]
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


def compose():
    file = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
    router, worker = file["services"]["router"], file["services"]["worker"]
    config = (DEPLOY / file["configs"]["router"]["file"]).read_text()
    return Deployment(
        "worker", config, router["command"], worker["command"], worker["healthcheck"]["test"][1:], {}
    )


def kubernetes():
    found = manifests()
    router, worker = (
        found["Deployment", f"logitline-{role}"]["spec"]["template"]["spec"]["containers"][0]
        for role in ("router", "worker")
    )
    [headless] = [
        name for (_, name), each in found.items() if each.get("spec", {}).get("clusterIP") == "None"
    ]
    config = found["ConfigMap", "logitline"]["data"]["logitline.toml"]
    probe = worker["startupProbe"]["exec"]["command"]
    return Deployment(headless, config, router["args"], worker["args"], probe, KEYS)


def free_port():
    with socket.create_server((ROUTER, 0)) as listener:
        return str(listener.getsockname()[1])


@pytest.mark.parametrize("describe", [compose, kubernetes])
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, loopback has only 127.0.0.1")
def test_the_commands_serve_a_model_and_survive_a_workers_sigterm(describe, tmp_path):
    deployment, model = describe(), tmp_path / "model"
    write_tiny_model(model)
    ports, variables = {"5555": free_port(), "8000": free_port()}, {"MODEL": str(model), "CORES": "1"}

    def local(text, address=ROUTER):
        text = re.sub(r"0\.0\.0\.0|127\.0\.0\.1", address, text)
        text = re.sub("5555|8000", lambda port: ports[port[0]], text).replace("/etc/logitline", str(tmp_path))
        return re.sub(r"\$[({](\w+)(?::-(.*))?[)}]", lambda found: variables.get(found[1], found[2]), text)

    def start(arguments, address):
        command = [*LOGITLINE, *(local(argument, address) for argument in arguments)]
        process = stack.enter_context(subprocess.Popen(command, env=environment))
        stack.callback(process.kill)
        return process

    def passes(probe, address):
        assert probe[0] == "logitline"
        return start(probe[1:], address).wait() == 0

    (tmp_path / "logitline.toml").write_text(local(deployment.config))
    (tmp_path / "sitecustomize.py").write_text(
        NAME_SERVER.format(name=deployment.workers_name, addresses=WORKERS)
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | deployment.environment | {"PYTHONPATH": path}
    with contextlib.ExitStack() as stack:
        workers = [start(deployment.worker, address) for address in WORKERS]
        start(deployment.router, ROUTER)
        for worker, address in zip(workers, WORKERS, strict=True):
            while not passes(deployment.worker_probe, address):
                assert worker.poll() is None
        router = Router(local("http://127.0.0.1:8000"), environment.get("LOGITLINE_API_KEY"))
        health_check = json.loads(
            re.search(r"HEALTHCHECK .* CMD (.*)", (DEPLOY / "Dockerfile").read_text())[1]
        )
        wait_for(lambda: passes([*health_check, "http://127.0.0.1:8000"], ROUTER))
        wait_for(lambda: len(router.serving()) == 2)

        body = {"prompt": "Hello", "max_tokens": 4, "logprobs": 1, "seed": 1}
        before = router.call("/v1/completions", body)[1]["choices"]
        [used] = [index for index, replica in enumerate(router.serving()) if replica["served"]]
        workers[used].terminate()
        assert router.call("/v1/completions", body)[1]["choices"] == before
        assert workers[used].wait(60) == 0


def test_the_manifests_fit_the_kubernetes_schemas():
    patch = yaml.safe_load((DEPLOY / "kubernetes-gpu" / "workers.yaml").read_text())
    for manifest in [*manifests().values(), patch]:
        kubernetes_validate.validate(manifest, "1.33", strict=True)


def rendered(folder):
    documents = yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", folder]))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


@pytest.mark.skipif(not shutil.which("kubectl"), reason="kubectl is not installed")
@pytest.mark.parametrize(("folder", "scales"), [("kubernetes", True), ("kubernetes-gpu", False)])
def test_a_new_model_replaces_the_pods_and_only_cpu_workers_scale_on_cpu_use(tmp_path, folder, scales):
    deploy = shutil.copytree(DEPLOY, tmp_path / "deploy")
    before, config = rendered(deploy / folder), deploy / "kubernetes" / "config.yaml"
    config.write_text(re.sub("model: .*", "model: other", config.read_text()))
    after = rendered(deploy / folder)
    for key in ("Deployment", "logitline-router"), ("Deployment", "logitline-worker"):
        assert after[key]["spec"]["template"] != before[key]["spec"]["template"]
        kubernetes_validate.validate(after[key], "1.33", strict=True)
    assert (("HorizontalPodAutoscaler", "logitline-worker") in after) == scales


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not installed")
def test_compose_accepts_its_files_and_gives_the_gpu_worker_an_image_of_its_own():
    command = ["docker-compose", "-f", "compose.yaml"]
    cpu, gpu = (
        set(subprocess.check_output([*command, *more, "config", "--images"], cwd=DEPLOY).split())
        for more in ([], ["-f", "compose.gpu.yaml"])
    )
    assert gpu - cpu == {b"logitline:cuda"}
