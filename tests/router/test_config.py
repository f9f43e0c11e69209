import asyncio
import re
from pathlib import Path

import pytest
from msgspec.structs import asdict

from logitline.cli.serve import overridden
from logitline.config import Config, ReplicaGroup, load_config, with_environment
from logitline.config.watching import Edits
from logitline.errors import StartupError

SAMPLE = """\
model = "módel"

[processors]
budget = "thinking:Budget"

[[replicas]]
count = 2
logprobs = "first"

[[replicas]]
dns = "workers:5555"
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "logitline.toml"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_saved_on_windows_reads_like_a_clean_one(path, encoding, newline):
    path.write_text(SAMPLE, encoding, newline=newline)
    assert load_config(path) == Config(
        model="módel",
        processors={"budget": "thinking:Budget"},
        replicas=(ReplicaGroup(count=2, logprobs="first"), ReplicaGroup(dns="workers:5555")),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        ("modle = 'm'", "unknown key 'modle'; the nearest valid key is `model`"),
        ("[[replica]]", "nearest valid key is `replicas`"),
        (
            "[[replicas]]\n[[replicas]]\nthread = 1",
            "'replicas[1].thread'; the nearest valid key is `threads`",
        ),
        ("[limits]\nmax_prompt = 1", "nearest valid key is `max_prompts`"),
        ("[[replicas]]\nport = 1", "it belongs at the top, before any table"),
        ("count = 2", "it belongs under [[replicas]]"),
        ("replicas = 2", "start each with a line [[replicas]]"),
        ("[replicas]\ncount = 2", "start each with a line [[replicas]]"),
        ("port = 70000", "`port`: Expected `int` <= 65535"),
        ("[[replicas]]\ncount = '2'", "`replicas[0].count`: Expected `int`, got `str`"),
        ("[[replicas]]\nlogprobs = 'some'", "cannot be 'some'; choose from all, first, none"),
        ("[[replicas]]\nfeatures = ['beam']", "`replicas[0].features[0]` cannot be 'beam'"),
        ("[fleet]\nlease_seconds = nan", "`fleet.lease_seconds`"),
        ("[[replicas]]\ncount = 0", "at least one replica"),
        ("[[replicas]]\naddress = 'host:5555'", "`address` must be tcp://HOST:PORT"),
        ("[[replicas]]\ndns = 'workers'", "`dns` must be NAME:PORT"),
        ("[[replicas]]\ndns = 'w:1'\ncount = 2", "`count` cannot go with `dns`"),
        ("[[replicas]]\ncommand = ['x']\nthreads = 2", "`threads` is for local workers"),
        ("[[replicas]]\ncommand = ['x']\ndns = 'w:1'", "need a [[replicas]] table each"),
        ("[[replicas]]\ngpus = [0, 0]", "lists a GPU twice"),
        ("[[replicas]]\ngpus = [0, 1, 2]\ntensor_parallel = 2", "must list 2 for each replica"),
        ("model = 'm'\n[lora]\nm = 'folder'", "the adapter 'm' has a name of the model"),
        ("pause_mode = 'freeze'", "choose from abort, hold, keep, wait"),
        ("[processors]\n'a b' = 'm:C'", "the processor name 'a b'"),
        ('model = "C:\\models"', "is not valid TOML"),
    ],
)
def test_what_is_wrong_is_named(path, text, message):
    path.write_text(text)
    with pytest.raises(StartupError) as error:
        load_config(path)
    assert message in str(error.value) and str(path) in str(error.value)


def test_a_missing_file_and_utf16_are_named(path):
    with pytest.raises(StartupError, match="No such file"):
        load_config(path)
    path.write_text(SAMPLE, "utf-16")
    with pytest.raises(StartupError, match="save it as UTF-8"):
        load_config(path)


def test_keys_come_from_the_environment_unless_given_and_are_never_shown(monkeypatch):
    for name, value in {"API": "ignored", "ADMIN": "", "WORKER": "secret-2"}.items():
        monkeypatch.setenv(f"LOGITLINE_{name}_KEY", value)
    config = with_environment(Config(api_key="secret-1"))
    assert (config.api_key, config.admin_key, config.worker_key) == ("secret-1", None, "secret-2")
    assert "secret" not in repr(config)


def test_flags_override_the_file_and_keep_the_rest(path):
    path.write_text(SAMPLE)
    config = overridden(load_config(path), {"port": 1}, {"count": 3}, {"other": "m:C"})
    assert (config.model, config.port, list(config.processors)) == ("módel", 1, ["budget", "other"])
    assert config.replicas == (ReplicaGroup(count=3, logprobs="first"), ReplicaGroup(dns="workers:5555"))


def test_the_manual_has_every_key_and_true_defaults_and_examples(path):
    manual = (Path(__file__).parents[2] / "docs" / "config.md").read_text()
    config = Config()
    for key in {*config.__struct_fields__, *ReplicaGroup.__struct_fields__}:
        assert re.search(rf"[`\[]{key}\b", manual), key
    for key, default in (asdict(config.limits) | asdict(config.fleet)).items():
        assert f"| `{key}` | {f'`{default}`' if isinstance(default, str) else int(default)} |" in manual
    for example in re.findall(r"```toml\n(.*?)```", manual, re.DOTALL):
        path.write_text(example)
        assert load_config(path) != config


async def test_an_edit_is_announced_once_and_force_needs_no_edit(path):
    path.write_text("port = 1")
    edits = Edits(path)
    announcements = aiter(edits)
    edits.force()
    await asyncio.wait_for(anext(announcements), 30)
    path.write_text("port = 2")
    await asyncio.wait_for(anext(announcements), 30)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(announcements), 0.6)
