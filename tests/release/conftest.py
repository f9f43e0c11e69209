import pytest

from tests.release.checkpoints import write_checkpoint
from tests.release.replies import ADMIN_KEY, API_KEY
from tests.support.server import serve


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Holds `first`, and `second`, which has its shapes and other bits."""
    folder = tmp_path_factory.mktemp("checkpoints")
    write_checkpoint(folder / "first")
    write_checkpoint(folder / "second", weight_type="F16")
    return folder


@pytest.fixture(scope="session")
def server(checkpoints):
    config = {
        "model": checkpoints / "first",
        "served_model_name": "tiny",
        "api_key": API_KEY,
        "admin_key": ADMIN_KEY,
        "limits": {"max_body_bytes": 100_000, "max_n": 8},
        "processors": {
            "no_repeat": "logitline.processors:NoRepeatNGram",
            "budget": "logitline.processors:ThinkingBudget",
        },
        "replicas": [{"threads": 1, "kv_tokens": 4096}],
    }
    with serve(config) as running:
        yield running
