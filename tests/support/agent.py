"""A model with reasoning and tools in its template, whose replies a test dictates."""

import contextlib
import json

from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer

from logitline.config.schema import DEFAULT_MODEL
from tests.support.api import CHAT, Api, running_api
from tests.support.server import fake_engines

MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
END = "<|im_end|>"
TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Write <tool_call>{"name": ..., "arguments": ...}</tool_call>.<|im_end|>
{% endif %}
{%- if reasoning_effort %}[effort {{ reasoning_effort }}]{% endif %}
{%- if dated %}[{{ strftime_now("%d %b %Y") }}]{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}{% if m.name %} {{ m.name }}{% endif %}{{ "\\n" }}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

CITY = {"type": "object", "properties": {"city": {"type": "string", "default": None}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
ASK = [{"role": "user", "content": "Is it warm in Oslo?"}]


def call(city, name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def write_agent_model(folder, template=TEMPLATE, model_type="smollm3", special=(), **settings):
    tokenizer = Tokenizer.from_file(hf_hub_download(DEFAULT_MODEL, "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in MARKUP])
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "vocab_size": 49_200}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END} | settings))
    (folder / "chat_template.jinja").write_text(template)
    return str(folder)


class Agent(Api):
    def __init__(self, api, script):
        super().__init__(api.url, api.service)
        self._script = script

    def says(self, text, after_result=None):
        """The next replies, and those to a tool's result. No token spans a |."""
        entries = [{"after": self.ids("<|im_start|>"), "reply": self._reply(text)}]
        if after_result:
            entries.append({"after": self.ids("<|im_start|>tool"), "reply": self._reply(after_result)})
        self._script.write_text(json.dumps(entries))
        return entries[0]["reply"]

    def _reply(self, text):
        return [token for piece in text.split("|") for token in self.ids(piece)] + self.ids(END)

    def choice(self, **body):
        return self.ok(CHAT, {"messages": ASK, "tools": TOOLS} | body)["choices"][0]

    def prompt(self, **body):
        ids = self.ok("/tokenize", {"messages": ASK} | body)["tokens"]
        return self.ok("/detokenize", {"tokens": ids})["prompt"]

    def events(self, path, body):
        response = self.send(path, body | {"stream": True})
        assert response.status == 200, response.text
        frames = [frame.split("\n") for frame in response.text.removesuffix("\n\n").split("\n\n")]
        events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
        assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
        return events


@contextlib.contextmanager
def running_agent(folder, *flags, count=1, **config):
    script = folder / "script.json"
    engines = fake_engines("--ctx", 1024, "--vocab", 49_200, "--script", script, *flags, count=count)
    with running_api(engines, model=write_agent_model(folder), **config) as api:
        yield Agent(api, script)
