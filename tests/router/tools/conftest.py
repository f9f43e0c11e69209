import sys

import pytest

from logitline.cli import main
from tests.support.scoring import Job
from tests.support.server import fake_engines, serve


@pytest.fixture(scope="session")
def tools_server():
    with serve({"replicas": [fake_engines("--ctx", 512, "--step-delay", 0.001, count=2)]}) as server:
        yield server


@pytest.fixture
def logitline(monkeypatch, capsys):
    """Runs the command in this process, and gives its exit code, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["logitline", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def job(tmp_path, logitline, tools_server):
    return Job(tmp_path, logitline, tools_server.url)
