import pytest

from tests.support.tiny_model import write_tiny_model
from tests.support.worker import make_worker


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def worker(tiny):
    return make_worker(tiny)
