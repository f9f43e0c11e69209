"""`logitline serve` as a real process on a free port.

with serve({"replicas": [fake_engines(count=2)]}) as server:
    status, reply = server.call("/v1/completions", {"prompt": [1, 2, 3]})
"""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil

LOGITLINE = [sys.executable, "-m", "logitline"]
FAKE_ENGINE = [sys.executable, "-P", str(Path(__file__).with_name("fake_engine.py"))]
CALL_SECONDS = 120


def fake_engines(*flags, **keys):
    """A [[replicas]] table of fake engines that are started with these flags."""
    return {"command": [*FAKE_ENGINE, "--exit-with-stdin", *map(str, flags)], **keys}


def wait_for(condition, seconds=60):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def children_of(pid):
    """Zombies included, since those are left over too."""
    return [each.pid for each in psutil.process_iter(["ppid"]) if each.info["ppid"] == pid]


def libraries_of(pid):
    """The files that it has mapped, as one text."""
    if sys.platform == "darwin":
        return subprocess.check_output(["lsof", "-Fn", "-p", str(pid)], text=True)
    return "\n".join(each.path for each in psutil.Process(pid).memory_maps())


def ranks_of(leader):
    """A worker's processes on this machine, in the order of their ranks."""
    ranks = {}
    for pid in filter(is_running, children_of(leader)):
        if found := re.search(r"--rank=(\d+)", " ".join(psutil.Process(pid).cmdline())):
            ranks[int(found[1])] = pid
    return [leader, *(ranks[rank] for rank in sorted(ranks))]


def to_toml(config):
    def pairs(table):
        return [f"{key} = {json.dumps(value, default=str)}" for key, value in table.items()]

    tables = {key: value for key, value in config.items() if isinstance(value, dict)}
    lines = pairs({key: value for key, value in config.items() if key not in tables and key != "replicas"})
    for name, table in tables.items():
        lines += [f"[{name}]", *pairs(table)]
    for group in config.get("replicas", []):
        lines += ["[[replicas]]", *pairs(group)]
    return "\n".join(["# Written by a test", *lines, ""])


class Router:
    """A client of any running router."""

    def __init__(self, url, key=None, timeout=CALL_SECONDS):
        self.url, self.key, self.timeout = url, key, timeout

    def call(self, path, body=None, key=None):
        """GET, or POST if there is a body. Gives the status and the reply, decoded if it is JSON."""
        key = key or self.key
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        data = None if body is None else json.dumps(body).encode()
        try:
            response = urllib.request.urlopen(
                urllib.request.Request(self.url + path, data, headers), timeout=self.timeout
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.headers["Content-Type"] else text

    def status(self):
        return self.call("/status")[1]

    def serving(self):
        """The statuses of the replicas that take requests."""
        return [replica for replica in self.status()["replicas"] if replica["state"] == "serving"]


class Server(Router):
    def __init__(self, folder, config, flags, env):
        self.config_path = Path(folder, "logitline.toml")
        self.write_config(config)
        self.key, self.timeout = config.get("api_key"), CALL_SECONDS
        self._log = Path(folder, "log")
        command = [*LOGITLINE, "serve", "--config", self.config_path, "--port", "0", *flags]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text()

    @functools.cached_property
    def url(self):
        return self.wait_for_log(r"Starting .* on (http://\S+)")[1]

    def write_config(self, config):
        self.config_path.write_text(to_toml(config))

    def wait_for_log(self, pattern, seconds=60):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, f"the server has exited:\n{self.log}"
            return match

        return wait_for(found, seconds)

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.process.kill()
            self.process.wait()


@contextlib.contextmanager
def serve(config, *flags, env=None, wait=True):
    """`config` is the config file as a dict. Without a `model`, the tokenizer is SmolLM2's."""
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, config, flags, env)
        try:
            if wait:
                server.wait_for_log("Ready at", seconds=600)  # the first start of a worker compiles kernels
            yield server
        finally:
            server.stop()
