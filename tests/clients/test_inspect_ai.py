import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolDef

from tests.clients.common import KEY, MAX_TOKENS, MODEL, QUESTION, READING, TOOL


def test_an_eval_with_a_tool(url, thermometer, monkeypatch):
    async def execute(city: str) -> str:
        return thermometer.get_temperature(city)

    samples = [Sample(QUESTION, target=READING), Sample("What is the temperature in Cairo?", target=READING)]
    tool = ToolDef(execute, **TOOL, parameters={"city": "The city's name."})
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    (log,) = inspect_ai.eval(
        inspect_ai.Task(samples, solver=[use_tools(tool), generate()], scorer=includes(), message_limit=6),
        model=f"openai/{MODEL}",
        model_base_url=f"{url}/v1",
        temperature=0,
        max_tokens=MAX_TOKENS,
    )
    assert log.status == "success", log.error
    assert sorted(thermometer.cities) == ["Cairo", "Paris"]
    assert log.results.completed_samples == 2
    assert log.results.scores[0].metrics["accuracy"].value == 1
    assert log.stats.model_usage[f"openai/{MODEL}"].output_tokens > 0
