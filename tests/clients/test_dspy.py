import dspy
import pytest

from tests.clients.common import KEY, MODEL


@pytest.fixture(autouse=True)
def model(url):
    # A reply from the cache of an earlier run would not test the server.
    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=False)
    lm = dspy.LM(f"openai/{MODEL}", api_base=f"{url}/v1", api_key=KEY, temperature=0, max_tokens=128)
    with dspy.context(lm=lm):
        yield


def test_predict():
    person = dspy.Predict("sentence -> name, age: int")(sentence="Maria is 31 years old.")
    assert (person.name, person.age) == ("Maria", 31)


def test_a_program_is_optimized_and_evaluated():
    people = [("Omar", 44), ("Lena", 19), ("Maria", 31), ("Chen", 58)]
    examples = [
        dspy.Example(sentence=f"{name} is {age} years old.", age=age).with_inputs("sentence")
        for name, age in people
    ]

    def is_right(example, prediction, trace=None):
        return prediction.age == example.age

    program = dspy.BootstrapFewShot(is_right).compile(
        dspy.Predict("sentence -> age: int"), trainset=examples[:2]
    )
    assert any(demo.get("augmented") for demo in program.demos)  # the model's own answer
    assert dspy.Evaluate(devset=examples[2:], metric=is_right)(program).score == 100
