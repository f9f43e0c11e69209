"""The two jobs that every client is given: use a tool, and fill in a schema."""

import re
import subprocess
import sys

from pydantic import BaseModel

MODEL = "ibm-granite/granite-4.0-350m"
KEY = "key-of-the-clients"
MAX_TOKENS = 64

QUESTION = "What is the temperature in Paris?"
READING = "37"
TOOL = {"name": "get_temperature", "description": "Get the current temperature in a city."}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

SENTENCE = "Extract the person: Maria is 31 years old."


class Person(BaseModel):
    name: str
    age: int


MARIA = Person(name="Maria", age=31)


class Thermometer:
    """A tool that remembers its calls. Its reading is in no prompt, so an answer that has it has used it."""

    def __init__(self):
        self.cities = []

        def get_temperature(city: str) -> str:
            """Get the current temperature in a city."""
            self.cities.append(city)
            return f"{READING} degrees"

        self.get_temperature = get_temperature

    def check(self, answer):
        assert self.cities == ["Paris"]
        assert READING in answer


def metric(server, name):
    return float(re.search(rf"^logitline_{name} (\S+)", server.call("/metrics")[1], re.MULTILINE)[1])


def run_module(module, *arguments):
    """Run a client's command line. pytest shows its output if the test fails."""
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], check=True, timeout=900)
