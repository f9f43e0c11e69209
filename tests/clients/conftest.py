"""Other people's clients against a real `logitline serve`. `make test-clients` runs this folder.

A client keeps its defaults, but for the URL, the key, the model's name, temperature 0 and a token limit.
"""

import functools
import os
import sys
from pathlib import Path

import pytest

import tests.support.server
from tests.clients.common import KEY, MODEL, Thermometer

LOGITLINE = Path(__file__).parents[2] / ".venv/bin/logitline"
SERVER_ENVIRONMENT = dict(os.environ)

# The clients read these when they are imported.
STAY_AT_HOME = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",  # the server has downloaded the tokenizer by then
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
os.environ.update(STAY_AT_HOME)


def pytest_addoption(parser):
    parser.addoption("--logitline", default=LOGITLINE, help="The command that serves the model.")
    parser.addoption("--url", help=f"Use this server instead. It serves {MODEL} with the key {KEY}.")


@pytest.fixture(scope="session")
def serve(pytestconfig):
    """Starts a server, which unlike the clients may download its model."""
    tests.support.server.LOGITLINE = [pytestconfig.getoption("--logitline")]
    online = {"HF_HUB_OFFLINE": SERVER_ENVIRONMENT.get("HF_HUB_OFFLINE", "0")}
    return functools.partial(tests.support.server.serve, env=online)


@pytest.fixture(scope="session")
def url(pytestconfig, serve):
    if running := pytestconfig.getoption("--url"):
        yield running
        return
    with serve({"api_key": KEY}, MODEL) as server:
        yield server.url


@pytest.fixture
def thermometer():
    return Thermometer()


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Clients write their logs and reports to the current folder."""
    monkeypatch.chdir(tmp_path)


looked_up = []


def note_lookup(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in (None, "localhost", "127.0.0.1", b"127.0.0.1"):
        looked_up.append(arguments[0])
        raise OSError(f"a client asked for {arguments[0]}")


sys.addaudithook(note_lookup)


@pytest.fixture(autouse=True)
def no_other_host():
    """Clients swallow the errors of their telemetry, so the refusal alone would go unseen."""
    yield
    hosts = looked_up.copy()
    looked_up.clear()
    assert not hosts
