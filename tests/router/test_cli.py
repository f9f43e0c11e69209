import socket
import subprocess
import sys

import pytest

from tests.support.fleets import remote_engine
from tests.support.server import LOGITLINE


def run(*arguments, **options):
    return subprocess.run([*LOGITLINE, *arguments], capture_output=True, text=True, timeout=120, **options)


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["serve", "--help"]])
def test_help_and_version_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "logitline", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "logitline" in result.stdout and "typer" in imported
    assert not imported & {"torch", "numba", "numpy", "transformers", "aiohttp"}


def test_a_busy_port_is_one_line_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("serve", "no-such/model", "--port", str(port))
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert line.startswith(f"error: cannot listen on 127.0.0.1:{port}: Address already in use")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "--config", "missing.toml"], "cannot read missing.toml"),
        (["serve", "--processor", "budget"], "--processor takes NAME="),
        (["serve", "--gpus", "0,1", "--device", "cpu"], "`gpus` cannot go with"),
        (["status", "http://"], "cannot reach"),
    ],
)
def test_a_bad_flag_is_one_line(arguments, message):
    result = run(*arguments)
    [line] = result.stderr.splitlines()
    assert result.returncode == 2 and line.startswith("error: ") and message in line


def test_fake_engine_can_be_typed_at():
    lines = run("fake-engine", input="HELLO 1\nBGEN 7 1 1,2\n").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["READY", "T", "DONE"]


def test_status_of_a_worker_is_its_ready_line():
    with remote_engine("--slots", 3) as worker:
        result = run("status", worker.address)
    assert result.returncode == 0 and result.stdout.startswith("READY 1 slots=3 ")
