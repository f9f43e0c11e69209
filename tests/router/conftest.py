import pytest

from logitline_protocol.fake import FakeModel
from tests.support.agent import running_agent
from tests.support.api import running_api
from tests.support.server import fake_engines
from tests.support.training import training_api, write_adapter


@pytest.fixture(scope="session")
def api():
    """SmolLM2's tokenizer before a fake engine whose vocabulary is larger, as that of many models is."""
    engine = fake_engines("--ctx", 512, "--vocab", 49_200, "--processors", "budget")
    with running_api(engine, processors={"budget": "logitline.processors:ThinkingBudget"}) as api:
        yield api


@pytest.fixture(scope="session")
def slow_api():
    """Its replies take minutes, so they are still running when a test acts on them."""
    with running_api(fake_engines("--step-delay", 0.02, "--slots", 4, "--step-tokens", 16)) as api:
        yield api


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """A mixture of experts with two adapters, whose weights stay as they are."""
    folder = tmp_path_factory.mktemp("adapters")
    with training_api(
        served_model_name="base", lora={n: write_adapter(folder / n, n) for n in ("a", "b:1")}
    ) as api:
        yield api


@pytest.fixture(scope="session")
def trained():
    """The same model, for tests that update it."""
    with training_api(served_model_name="base") as api:
        yield api


@pytest.fixture(scope="session")
def fake():
    return FakeModel(vocab=49_200)


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    with running_agent(tmp_path_factory.mktemp("agent"), template_date="2001-02-03") as agent:
        yield agent
