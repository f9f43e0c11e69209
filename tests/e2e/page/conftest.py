import contextlib
import json

import pytest

from tests.support.agent import Agent, running_agent
from tests.support.api import running_api
from tests.support.browser import Tab, chromium
from tests.support.server import fake_engines
from tests.support.training import write_adapter


class Stage(Agent):
    def says_ids(self, ids, after):
        self._script.write_text(json.dumps([{"after": self.ids(after), "reply": ids}]))

    def says_anything(self):
        self._script.write_text("[]")

    @contextlib.contextmanager
    def paused(self):
        self.ok("/pause_generation", {})
        try:
            yield
        finally:
            self.ok("/continue_generation", {})


@pytest.fixture(scope="package")
def window():
    with chromium() as browser:
        yield Tab(browser)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """It has reasoning, tools and an adapter. The page must show raw logprobs whatever its default is."""
    folder = tmp_path_factory.mktemp("page")
    config = {
        "served_model_name": ["owner/base", "alias"],
        "lora": {"poet": write_adapter(folder / "poet", "poet")},
    }
    with running_agent(folder, "--ctx", 8192, logprobs_mode="processed", **config) as agent:
        yield Stage(agent, folder / "script.json")


@pytest.fixture(scope="package")
def slow():
    """Its long replies take minutes, so they are still running when a test acts on them."""
    engines = fake_engines("--step-delay", 0.05, "--slots", 4, "--features", "prompt,ids", count=2)
    with running_api(engines) as slow:
        yield slow


@pytest.fixture(scope="package")
def gpt2():
    engines = fake_engines("--vocab", 50_257, "--step-delay", 0.02)
    with running_api(engines, model="openai-community/gpt2") as gpt2:
        yield gpt2


@pytest.fixture
def tab(window, server):
    """Not yet open."""
    server.says_anything()
    yield window
    problems = window.problems
    window.forget()
    assert problems == []
