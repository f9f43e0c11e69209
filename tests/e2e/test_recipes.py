"""The policy-gradient example and the Python of docs/recipes.md, on a tiny model with a real worker."""

import re
from pathlib import Path

import pytest

from examples import policy_gradient
from logitline import Engine
from tests.support.server import serve
from tests.support.tiny_model import write_tiny_model

RECIPES = Path(__file__).parents[2] / "docs/recipes.md"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("model")))


def test_the_policy_gradient_loop_learns_on_policy(model, capsys):
    policy_gradient.main(model, steps=12, learning_rate=1e-2)
    steps = re.findall(r"reward (\S+)  largest gap (\S+)", capsys.readouterr().out)
    rewards, gaps = ([float(value) for value in column] for column in zip(*steps, strict=True))
    assert len(steps) == 12
    assert max(gaps) < 1e-3
    assert rewards[0] < 0.2 and rewards[-1] > 0.5


def test_the_policy_gradient_loop_stops_on_stale_weights(model, monkeypatch):
    monkeypatch.setattr(Engine, "update_weights_from_disk", lambda *_, **__: None)
    with pytest.raises(SystemExit, match="off-policy"):
        policy_gradient.main(model, steps=2, learning_rate=1e-2)


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK marks /v1/completions so.
def test_the_manuals_python_runs(model, capsys):
    with serve({"model": model}) as server:
        text = RECIPES.read_text().replace("http://localhost:8000", server.url)
        text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model)
        for program in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(program, {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert "equal: True" in printed
    assert re.search("city='(Lyon|Paris|Rome)'", printed)
    assert "KL 0.0000" in printed
