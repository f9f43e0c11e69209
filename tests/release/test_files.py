"""Files that users have stored: configs, and the outputs of `logitline score`."""

import subprocess
from pathlib import Path

import msgspec
import pytest

from logitline.config import load_config
from tests.release.pins import RECORDED, RECORDING, Pins
from tests.release.replies import API_KEY
from tests.support.server import LOGITLINE

PINS = Pins("files")

ROWS = """\
\ufeff{"id": 1.50, "text": "the café", "weight": NaN}\r
{"prompt": "the c", "continuation": "at"}

not JSON
{"id": 4}
{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "no"}]}
{"messages": [{"role": "user", "content": "b"}]}
{"text": "\\u00e9 🙂"}
"""
OPTIONS = {"default": [], "options": ["--top-k", "1", "--temperature", "0.7", "--field", "teacher"]}


def loaded(path):
    return msgspec.to_builtins(load_config(path), order="deterministic")


def test_a_config_with_every_key_loads_to_the_same_values():
    PINS.hold("every key", loaded(Path(__file__).with_name("every_key.toml")))


def test_the_keys_that_a_config_leaves_out_keep_their_defaults(tmp_path):
    (tmp_path / "bare.toml").write_bytes(b"\xef\xbb\xbfport = 1\r\n")
    PINS.hold("defaults", loaded(tmp_path / "bare.toml"))


@pytest.mark.parametrize("name", OPTIONS)
def test_a_half_written_score_output_resumes_to_the_released_bytes(server, tmp_path, name):
    def score(output):
        command = [*LOGITLINE, "score", source, output, "--url", server.url, "--api-key", API_KEY]
        run = subprocess.run([*command, *OPTIONS[name]], capture_output=True, text=True)
        assert run.returncode == 1, run.stderr  # complete, with bad rows

    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(ROWS.encode())
    released = RECORDED / f"scored-{name}.jsonl"
    if RECORDING and not released.exists():
        score(released)
    whole = released.read_bytes()
    lines = whole.splitlines(keepends=True)
    # One case writes every row anew, and the other has to accept good and bad rows as finished.
    kept = 0 if name == "default" else len(lines) - 2
    output.write_bytes(b"".join(lines[:kept]) + lines[kept][:40])
    Path(f"{output}.meta.json").write_bytes(Path(f"{released}.meta.json").read_bytes())
    score(output)
    assert output.read_bytes() == whole
