"""Today's engines, given the lines that a released router sends."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.pins import Pins
from tests.support.server import LOGITLINE

PINS = Pins("old_router")

PROCESSOR = "no_repeat=logitline.processors:NoRepeatNGram"
ENGINES = {
    "worker": [
        *LOGITLINE,
        "worker",
        "first",
        "--threads",
        "1",
        "--kv-tokens",
        "1024",
        "--processor",
        PROCESSOR,
    ],
    "fake": [*LOGITLINE, "fake-engine", "--vocab", "301", "--context", "512", "--processors", "no_repeat"],
    "python": [sys.executable, "-P", str(Path(__file__).with_name("python_engine.py"))],
}
SAMPLING = (
    "seed=-3 choice=1 temperature=0.7 top_k=50 top_p=0.9 min_p=1e-05 repetition_penalty=1.1"
    " frequency_penalty=0.5 presence_penalty=-0.5 bias=66:2.5,67:-1.0"
)
COMMANDS = [
    "PING 1",
    "HELLO 1",
    "BGEN 1 2 5,6,7",
    f"\n  BGEN  2 2 {SAMPLING} salt=a%20b%2Cc+ 5,6,7\r",
    f"BGEN 3 2 {SAMPLING} logprobs=2 mode=processed ids=9,66 5,6,7",
    "BGEN 4 0 temperature=2 prompt_logprobs=1 prompt_mode=scaled prompt_start=2 5,6,7,8",
    "BGEN 5 9 allowed=0,66 stop_ids=0 min_tokens=2 logprobs=0 5",
    "BGEN 6 4 resume=2 frequency_penalty=1 5,6,7",
    "BGEN 7 2 beams=2 length_penalty=0.5 beam_stops=a%2C,%40 beam_specials=spell logprobs=0 5,6",
    "BGEN 8 4 grammar_kind=regex grammar=%40%5Ba-z%5D%20 stop_ids=0 5,6",
    "BGEN 9 3 temperature=0 processor=no_repeat processor_params=%7B%22ngram_size%22%3A1%7D 5,6",
    "BGEN 10 1 colour=1 5",
    "BGEN 11 1 top_p=2 5",
    "BGEN 12 1 301",
    "BGEN 13 600 5",
    "BGEN 14 1 fingerprint=other 5",
    "STOP 1\nFLUSH 2",
    "LOAD 3 model=second weight_version=a%20b",
    "BGEN 15 2 logprobs=0 5,6,7",
    "PING 4",
    "NONSENSE",
]
LAST_VERBS = {"PONG", "DONE", "ERR", "OK", "FAIL", "BYE"}
# These depend on timing, or on what ran before.
COUNTS = {"cached", "compiled", "steps", "running", "waiting", "pages_used", "pages_total", "preemptions"}


def lasting(line):
    """A reply may gain keys and features, which a released router ignores, and reword its errors."""
    fields = line.split()
    match fields[0]:
        case "ERR" | "FAIL" | "BYE" as verb:
            return " ".join(fields[: {"ERR": 3, "FAIL": 2, "BYE": 1}[verb]])
        case "READY" | "DONE" | "PONG" | "LP" | "PLP":
            keys = dict(field.split("=") for field in fields if "=" in field)
            if "features" in keys:
                keys["features"] = dict.fromkeys(keys["features"].split(","))
            kept = {key: value for key, value in keys.items() if key not in COUNTS}
            return {"": " ".join(field for field in fields if "=" not in field)} | kept
    return line.removesuffix("\n")


@pytest.mark.parametrize("name", ENGINES)
def test_released_lines_get_the_released_answers(checkpoints, name):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(ENGINES[name], cwd=checkpoints, **pipes) as engine:

        def answers(command):
            print(command, file=engine.stdin, flush=True)
            for line in engine.stdout:
                yield lasting(line)
                if line.split()[0] in LAST_VERBS or command == "HELLO 1":
                    return

        try:
            conversation = {command: list(answers(command)) for command in COMMANDS}
        finally:
            engine.kill()
    PINS.hold(name, conversation)
